"""The search loop: ask the method, run the missing evaluations, tell the method."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dspy_hbbops.core.budget import get_baseline_size, get_final_sample_size
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import JournalError
from dspy_hbbops.core.events import PhaseStarted, RungScored, SearchStarted, Step
from dspy_hbbops.core.history import History, Trial
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.search_state import Choice, SearchState, StopReason
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.finalist_race import SampleScorer
from dspy_hbbops.methods.growth import AwaitRewrite, RewriteRequest
from dspy_hbbops.runtime.call_allowance import CallAllowance
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.failure_monitor import create_scoring_error
from dspy_hbbops.runtime.final_round import FinalRound
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.pool_growth import CandidateFactory, PoolGrowth, ReplayDiverged
from dspy_hbbops.runtime.resume_policy import can_replay, find_finished_search, get_limits, start_segment
from dspy_hbbops.storage.metadata import FinishedSearch, RunMetadata, Segment
from dspy_hbbops.surrogates.encoders import Encoder

# Creates the job for a key, a candidate and an example index. The key's kind says which examples are indexed.
EvaluationJobFactory = Callable[[JobKey, Candidate, int], Job]

# A search that ends for one of these reasons may go on when it is resumed under the same limits.
RESUMABLE_STOP_REASONS = (StopReason.CALLBACK, StopReason.MAX_SECONDS)


@dataclass(frozen=True)
class SearchOptions:
    """How to search.

    Attributes:
        candidate_factory: Lets the pool grow. None keeps it fixed.
        reserved_calls: Metric calls that the search leaves for a later phase.
        test_calls: Calls outside max_metric_calls for which the search leaves cost and time.
        dataset_scorer: Chooses among the finalists, in place of the method.
        initial_candidates: Candidates that did well in an earlier run, best first.
        reused_evaluations: Outcomes of an earlier run that are still valid, each with its validation index.
    """

    method: Method
    seed: int
    encoder: Encoder | None = None
    candidate_factory: CandidateFactory | None = None
    reserved_calls: int = 0
    test_calls: int = 0
    dataset_scorer: SampleScorer | None = None
    initial_candidates: Sequence[Candidate] = ()
    reused_evaluations: Sequence[tuple[Candidate, int, Outcome]] = ()


class Evaluation(NamedTuple):
    key: JobKey
    candidate: Candidate
    example_index: int


class PendingBatch(NamedTuple):
    trials: list[Trial]
    evaluations: list[Evaluation]


def list_evaluations(trial: Trial) -> list[Evaluation]:
    kind = JobKind.TRAINING if trial.is_training else JobKind.EVALUATION
    subject = JobKey.for_candidate(kind, trial.candidate, "").subject
    return [Evaluation(JobKey(kind, subject, str(index)), trial.candidate, index) for index in trial.examples]


def create_baseline_trial(original: Candidate, n_examples: int, max_calls: int) -> Trial:
    """Return the original's first measurement, which every result is compared with."""
    return Trial(original, range(get_baseline_size(n_examples, max_calls)))


class SearchLoop:
    """The method sees outcomes only when it chooses to wait, oldest batch first, so timing cannot affect it.

    The same property makes resuming a replay: the method is asked again, and the journal answers at no cost.
    """

    def __init__(
        self, state: SearchState, dispatcher: JobDispatcher, create_job: EvaluationJobFactory, options: SearchOptions
    ) -> None:
        self._state = state
        self._dispatcher = dispatcher
        self._create_job = create_job
        self._options = options
        self._metadata = RunMetadata(dispatcher.journal)
        self._reset_progress()

    def run(self) -> None:
        """Search until the method or a limit ends it, and leave the findings in the state."""
        budget = self._dispatcher.budget
        self._dispatcher.failure_monitor.pool_size = self._state.space.size
        finished_search = find_finished_search(self._metadata, self._options.method, self._state.n_examples)
        if finished_search is not None and finished_search.limits == get_limits(budget):
            self._reopen_search(finished_search)
            return
        segment = self._metadata.segment
        if segment is None or not can_replay(segment, budget, self._options.method):
            segment = start_segment(self._metadata, budget, finished_search)
        try:
            self._run_segment(segment)
        except ReplayDiverged:
            self._reset_progress()
            self._run_segment(start_segment(self._metadata, budget))
        self._check_failures()
        state = self._state
        if state.stop_reason not in RESUMABLE_STOP_REASONS and self._dispatcher.journal.directory is not None:
            limits = get_limits(budget)
            self._metadata.finished_search = FinishedSearch(limits, state.choice, state.stop_reason, state.rungs)

    def _reset_progress(self) -> None:
        state = self._state
        state.space.remove_additions()
        state.history = History()
        state.training_history = History()
        state.steps = []
        state.rungs = []
        state.choice = None
        self._pending: deque[PendingBatch] = deque()
        for candidate, example_index, outcome in self._options.reused_evaluations:
            state.history.add_outcome(candidate, example_index, outcome)
        self._allowance = CallAllowance(self._dispatcher.budget, self._options.reserved_calls, self._options.test_calls)
        factory = self._options.candidate_factory
        self._growth = None if factory is None else PoolGrowth(factory, state.space, self._dispatcher)

    def _reopen_search(self, finished_search: FinishedSearch) -> None:
        state = self._state
        self._dispatcher.emit(PhaseStarted("search"))
        self._dispatcher.emit(SearchStarted(self._get_search_settings()))
        self._restore_history(known_calls=len(self._dispatcher.journal.calls), known_additions=None)
        state.choice = finished_search.choice
        state.stop_reason = finished_search.stop_reason
        for rung in finished_search.rungs:
            self._add_rung(rung)

    def _run_segment(self, segment: Segment) -> None:
        state = self._state
        allowance = self._allowance
        known_keys = self._restore_history(segment.known_calls, segment.known_additions)
        if self._growth is not None:
            self._growth.add_unused_rewrites(known_keys)
        final_round = FinalRound(segment.previous_winner, self._options.dataset_scorer)
        final_calls = final_round.get_reserved_calls(state, allowance.max_calls, allowance.get_remaining_calls())
        allowance.reserved_calls += final_calls
        self._dispatcher.emit(PhaseStarted("search"))
        try:
            if state.space.original is not None:
                max_calls = self._dispatcher.budget.max_calls
                self._start_batch([create_baseline_trial(state.space.original, state.n_examples, max_calls)])
            self._dispatcher.emit(SearchStarted(self._get_search_settings()))
            search = self._options.method.start(self._create_problem())
            if self._pending and not search.adopt(self._pending[0].trials[0]):
                self._finish_oldest_batch(None)
            self._run_search(search)
            state.stop_reason = search.stop_reason or allowance.get_binding_limit()
            allowance.reserved_calls -= final_calls
            if race := final_round.create_race(self._create_problem(), state.winner):
                self._run_search(race)
        except SearchStopped as stop:
            state.stop_reason = stop.reason
            # No call can start, so the final round decides on the evaluations that exist.
            self._record_partial_batches()
            problem = dataclasses.replace(self._create_problem(), calls_left=lambda: 0)
            if race := final_round.create_race(problem, state.winner):
                self._run_search(race)
        finally:
            self._record_partial_batches()
            if state.choice is not None:
                with suppress(JournalError):
                    self._metadata.leader = state.choice.candidate

    def _run_search(self, search: Search) -> None:
        try:
            while self._run_next_action(search):
                pass
        finally:
            self._update_choice(search)

    def _update_choice(self, search: Search) -> None:
        choice = search.choice()
        current = self._state.choice
        # A final round that confirms the method's choice has no estimates of its own.
        if choice is not None and (current is None or choice != Choice(current.candidate)):
            self._state.choice = choice

    def _run_next_action(self, search: Search) -> bool:
        """Return False when the search has ended."""
        action = search.ask()
        if isinstance(action, RewriteRequest):
            assert self._growth is not None
            self._growth.start_rewrite(action)
        elif isinstance(action, AwaitRewrite):
            assert self._growth is not None
            outcome, child = self._growth.finish_oldest_rewrite()
            self._allowance.add_outcome(JobKind.REWRITE, outcome)
            search.tell_rewrite(child)
        elif action:
            self._start_batch(action)
        elif self._pending:
            self._finish_oldest_batch(search)
        else:
            return False
        return True

    def _create_problem(self) -> Problem:
        return Problem(
            space=self._state.space,
            history=self._state.history,
            n_examples=self._state.n_examples,
            max_calls=self._allowance.max_calls,
            calls_left=self._allowance.get_remaining_calls,
            rng=np.random.default_rng([self._options.seed, 1]),
            encoder=self._options.encoder,
            grower=self._growth,
            training_history=self._state.training_history,
            initial_candidates=self._options.initial_candidates,
            final_sample_size=get_final_sample_size(self._state.n_examples, self._dispatcher.budget.max_calls),
        )

    def _get_search_settings(self) -> dict[str, Any]:
        state = self._state
        levels = self._options.method.get_remaining_levels(
            n_examples=state.n_examples,
            max_calls=self._allowance.max_calls,
            spent_calls=self._allowance.requested_count,
            pool_size=state.space.size,
            is_growing=self._growth is not None,
        )
        return {
            "pool_size": state.space.size,
            "pool_shape": " x ".join(map(str, state.space.shape)),
            "validation_examples": state.n_examples,
            "fidelity_levels": levels,
        }

    def _restore_history(self, known_calls: int, known_additions: int | None) -> list[JobKey]:
        """Restore earlier segments, count what was spent before the method starts, and return the segments' keys."""
        state = self._state
        calls = self._dispatcher.journal.calls.copy()
        known_keys = list(calls)[:known_calls]
        if self._growth is not None:
            self._growth.restore_additions(known_additions, known_keys)
        for index, (key, outcome) in enumerate(calls.items()):
            is_known = index < known_calls
            if is_known and key.kind in (JobKind.EVALUATION, JobKind.TRAINING):
                self._record_outcome(Evaluation(key, key.candidate, key.example_index), outcome)
                if key.kind is JobKind.EVALUATION:
                    # A smaller budget would use fewer examples than have been scored.
                    state.n_examples = max(state.n_examples, key.example_index + 1)
            elif key.kind in (JobKind.BOOTSTRAP, JobKind.PROPOSAL) or (is_known and key.kind is not JobKind.TEST):
                self._allowance.add_outcome(key.kind, outcome)
        self._allowance.requested_count = self._allowance.completed_count
        leader = self._metadata.leader
        if leader is not None and leader in state.history.evaluations:
            state.choice = Choice(leader)
        return known_keys

    def _get_history(self, is_training: bool) -> History:
        return self._state.training_history if is_training else self._state.history

    def _start_batch(self, trials: list[Trial]) -> None:
        evaluations = []
        for trial in trials:
            known_examples = self._get_history(trial.is_training).evaluations.get(trial.candidate, ())
            evaluations += [item for item in list_evaluations(trial) if item.example_index not in known_examples]
        self._allowance.requested_count += len(evaluations)
        self._pending.append(PendingBatch(trials, evaluations))
        # Creating a job binds its prompt, which a replayed evaluation does not need.
        calls = self._dispatcher.journal.calls
        self._dispatcher.submit([self._create_job(*item) for item in evaluations if item.key not in calls])

    def _finish_oldest_batch(self, search: Search | None) -> None:
        state = self._state
        trials, evaluations = self._pending[0]
        outcomes = self._dispatcher.collect([evaluation.key for evaluation in evaluations])
        self._pending.popleft()
        for evaluation, outcome in zip(evaluations, outcomes, strict=True):
            self._record_outcome(evaluation, outcome)
        if search is not None:
            search.tell(trials)
            self._update_choice(search)
        state.choice = state.choice or Choice(trials[0].candidate)
        leader = state.choice.candidate
        rung = RungScored(
            steps=tuple(self._create_step(trial, trial.level) for trial in trials if trial.level),
            metric_calls=self._allowance.completed_count,
            leader=leader,
            measured=state.history.get_prefix_mean(leader),
            estimate=state.choice.estimate,
        )
        self._add_rung(rung)

    def _add_rung(self, rung: RungScored) -> None:
        self._state.steps.extend(rung.steps)
        self._state.rungs.append(rung)
        self._dispatcher.emit(rung)

    def _create_step(self, trial: Trial, level: int) -> Step:
        candidate = trial.candidate
        history = self._state.history
        if history.get_prefix_length(candidate) >= level:
            mean = history.get_mean(candidate, range(level)).mean
        elif self._growth is not None and len(history.evaluations.get(candidate, ())) >= level:
            # One batch can cross several levels, and each has the mean of the examples up to it.
            mean = history.get_mean(candidate, list(history.evaluations[candidate])[:level]).mean
        else:
            parts = [part for part in (history, self._state.training_history) if candidate in part.evaluations]
            measurements = [part.get_mean(candidate, list(part.evaluations[candidate])) for part in parts]
            total = sum(measurement.mean * measurement.examples for measurement in measurements)
            mean = total / sum(measurement.examples for measurement in measurements)
        return Step(candidate, level, mean, self._allowance.completed_count)

    def _record_outcome(self, evaluation: Evaluation, outcome: Outcome) -> None:
        history = self._get_history(evaluation.key.kind is JobKind.TRAINING)
        history.add_outcome(evaluation.candidate, evaluation.example_index, outcome)
        self._allowance.add_outcome(evaluation.key.kind, outcome)

    def _record_partial_batches(self) -> None:
        """The finished evaluations of unfinished batches were paid for, so the report shows them."""
        while self._pending:
            for evaluation in self._pending.popleft().evaluations:
                if (outcome := self._dispatcher.journal.calls.get(evaluation.key)) is not None:
                    self._record_outcome(evaluation, outcome)

    def _check_failures(self) -> None:
        """The budget can run out before the dispatcher has seen enough failures to stop the run itself."""
        self._dispatcher.check_last_calls()
        calls = self._dispatcher.journal.calls
        keys = [key for key in calls.copy() if key.kind in (JobKind.EVALUATION, JobKind.TRAINING)]
        failures = [calls[key].failure for key in keys]
        if failures and all(failures) and (last_failure := failures[-1]):
            self._dispatcher.discard_outcomes(keys)
            raise create_scoring_error(last_failure, len(failures))
