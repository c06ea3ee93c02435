"""The search over a fixed pool: a race in which ever fewer contenders get ever more examples."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.core.search_state import Choice, StopReason
from dspy_hbbops.methods.base import Problem, Search
from dspy_hbbops.methods.pooled.bracket_schedule import BracketSchedule
from dspy_hbbops.methods.pooled.example_selection import ExampleSelector
from dspy_hbbops.methods.pooled.initial_design import sort_by_coverage

if TYPE_CHECKING:
    from dspy_hbbops.methods.pooled.ranking import PosteriorRanking

BATCH_COUNT = 24
# Batches are chosen while this fraction of the budget is pending, so that workers never wait for a fit or a slow call.
# It is a constant: if it depended on timing or on the thread count, so would the winner.
MAX_PENDING_FRACTION = 1 / 16
# From this fraction of the budget on, the original is a contender unless the winner beats it with this probability.
ORIGINAL_COMPARISON_FRACTION = 0.7
CLEAR_GAIN_PROBABILITY = 0.9
# A larger pool is represented by the evaluated candidates, the neighbors of the best ones and a sample of this size.
MAX_LISTED_CANDIDATES = 1_000
NEIGHBORHOOD_COUNT = 3
# The model is cubic in the evaluated candidates.
MAX_EVALUATED_CANDIDATES = 1_000
# The weights need several fixed-point steps to fit the evaluations of a resumed run.
RESUME_FIT_STEPS = 10


class BracketSearch(Search):
    """Successive halving with a level that rises in every batch, so that each decision uses the latest scores.

    The first batches need no model, so their calls run while SciPy loads.
    """

    def __init__(
        self, problem: Problem, schedule: BracketSchedule, *, margin: float, risk: float, pick_examples: bool
    ) -> None:
        self._problem = problem
        self._schedule = schedule
        self._margin = margin
        self._risk = risk
        self._pick_examples = pick_examples
        self._sample_size = problem.final_sample_size
        self._batch_size = max(math.ceil(problem.max_calls / BATCH_COUNT), schedule.b_min)
        self._levels = schedule.get_levels(problem.n_examples, problem.max_calls, problem.space.size)
        self._selector = ExampleSelector(
            problem.history, problem.n_examples, max_calls=problem.max_calls, prefer_high_variance=pick_examples
        )
        sampled = sort_by_coverage(problem.space.sample(MAX_LISTED_CANDIDATES, problem.rng))
        self._listed_candidates = list(dict.fromkeys([*problem.initial_candidates, *sampled]))
        self._pending_batch_sizes: deque[int] = deque()
        self._ranking: PosteriorRanking | None = None
        self._has_new_scores = False
        self._batches = self._generate_batches()
        for _ in range(min(RESUME_FIT_STEPS, len(problem.history.evaluations))):
            self._refit()

    def adopt(self, trial: Trial) -> bool:
        self._selector.mark_requested(trial.candidate, list(trial.examples))
        # Record size 0 so that the baseline trial does not count toward MAX_PENDING_FRACTION.
        self._pending_batch_sizes.append(0)
        return True

    def ask(self) -> list[Trial]:
        pending_sizes = self._pending_batch_sizes
        if len(pending_sizes) > 1 and sum(pending_sizes) > MAX_PENDING_FRACTION * self._problem.max_calls:
            return []
        if trials := next(self._batches, []):
            pending_sizes.append(_count_calls(trials))
        return trials

    def tell(self, trials: Sequence[Trial]) -> None:
        self._pending_batch_sizes.popleft()
        self._has_new_scores = True
        for trial in trials:
            self._selector.mark_completed(trial.examples)
        self._refit()

    def choice(self) -> Choice | None:
        is_racing = self.stop_reason is None and self._problem.calls_left() > 0
        # Until a resumed run has new scores, its stored winner stands.
        if self._ranking is None or (is_racing and not self._has_new_scores):
            return None
        finalists = self._list_measured_candidates() if not is_racing and self._has_measured_challenger() else []
        return self._ranking.choose_winner(finalists)

    @property
    def _ranked_candidates(self) -> list[Candidate]:
        return self._ranking.candidates if self._ranking else []

    def _refit(self) -> None:
        from dspy_hbbops.methods.pooled.ranking import PosteriorRanking

        self._ranking = self._ranking or PosteriorRanking(self._problem, weigh_examples=self._pick_examples)
        self._ranking.refit()

    def _generate_batches(self) -> Iterator[list[Trial]]:
        problem = self._problem
        spent_calls = 0
        while True:
            # Under max_cost or max_seconds, the remaining calls are a projection that changes.
            remaining_calls = problem.calls_left()
            if remaining_calls and self._should_stop_early():
                break
            trials = self._create_race_batch(spent_calls, remaining_calls) if remaining_calls else []
            if not trials and not self._pending_batch_sizes:
                break
            spent_calls += _count_calls(trials)
            yield trials
        requested_count = sum(map(self._selector.count_requested, self._selector.requested))
        if self.stop_reason is None and requested_count >= problem.space.size * problem.n_examples:
            self.stop_reason = StopReason.POOL_EXHAUSTED
        while (trials := self._create_measurement_trials(problem.calls_left())) or self._pending_batch_sizes:
            yield trials

    def _create_race_batch(self, spent_calls: int, remaining_calls: int) -> list[Trial]:
        problem = self._problem
        call_count = min(self._batch_size, remaining_calls)
        trials: list[Trial] = []
        if len(self._ranked_candidates) < 2:
            trials = self._create_trials(self._listed_candidates, self._levels[0], call_count)
            if trials or self._pending_batch_sizes:
                return trials
        # The leader is measured a batch before the last moment, so that a successor can often be measured too.
        if remaining_calls - 2 * self._batch_size < sum(map(len, self._get_missing_samples().values())):
            trials = self._create_measurement_trials(remaining_calls)
        call_count -= _count_calls(trials)
        spent_fraction = (spent_calls + self._batch_size / 2) / (spent_calls + remaining_calls)
        level = self._schedule.get_target_level(spent_fraction, problem.max_calls, problem.space.size)
        contenders = self._sort_contenders(spent_fraction)
        trials += self._create_trials(contenders, level, call_count)
        return trials or self._create_trials(contenders, problem.n_examples, call_count)

    def _sort_contenders(self, spent_fraction: float) -> list[Candidate]:
        assert self._ranking is not None
        order = self._ranking.sort_by_ucb(self._list_options())
        original = self._problem.space.original
        if original is not None and spent_fraction >= ORIGINAL_COMPARISON_FRACTION:
            choice = self._ranking.choose_winner(())
            is_gain_unclear = choice.gain_probability is not None and choice.gain_probability < CLEAR_GAIN_PROBABILITY
            if choice.candidate == original or is_gain_unclear:
                order.insert(1, original)
        return order

    def _create_trials(self, candidates: Sequence[Candidate], level: int, call_count: int) -> list[Trial]:
        """Bring `candidates` to `level` in their order, with at most `call_count` calls. None starts below b_min."""
        n_examples = self._problem.n_examples
        variance_ratio = self._ranking.posterior.example_variance_ratio if self._ranking else np.ones(n_examples)
        trials = []
        for candidate in candidates:
            if call_count <= 0:
                break
            requested_count = self._selector.count_requested(candidate)
            count = min(min(level, n_examples) - requested_count, call_count)
            if count > 0 and (requested_count or count >= min(self._schedule.b_min, n_examples)):
                examples = self._selector.select_examples(candidate, count, variance_ratio)
                trials.append(self._create_trial(candidate, examples))
                call_count -= count
        return trials

    def _create_trial(self, candidate: Candidate, examples: list[int]) -> Trial:
        """Label the trial with the highest rung's level that it reaches. `examples` already count as requested."""
        count = self._selector.count_requested(candidate)
        reached_levels = [level for level in self._levels if count - len(examples) < level <= count]
        return Trial(candidate, examples, max(reached_levels, default=None))

    def _get_missing_samples(self) -> dict[Candidate, list[int]]:
        """Return the final sample's examples that the best challenger lacks, and the original too if it leads."""
        ranked = self._ranked_candidates
        leaders = ranked[:2] if self._problem.space.original in ranked[:1] else ranked[:1]
        return {leader: self._selector.get_missing_examples(leader, self._sample_size) for leader in reversed(leaders)}

    def _list_measured_candidates(self) -> list[Candidate]:
        selector = self._selector
        return [item for item in selector.requested if not selector.get_missing_examples(item, self._sample_size)]

    def _has_measured_challenger(self) -> bool:
        return any(candidate != self._problem.space.original for candidate in self._list_measured_candidates())

    def _create_measurement_trials(self, remaining_calls: int) -> list[Trial]:
        """Complete the leaders' random samples. A partial one is paid for only if no challenger has a complete one."""
        trials = []
        for leader, missing_examples in self._get_missing_samples().items():
            examples = missing_examples[:remaining_calls]
            if examples and (examples == missing_examples or not self._has_measured_challenger()):
                self._selector.mark_requested(leader, examples)
                trials.append(self._create_trial(leader, examples))
                remaining_calls -= len(examples)
        return trials

    def _list_options(self) -> list[Candidate]:
        """Any candidate can enter at any rung, because an untried one may pair a good instruction with good demos."""
        space = self._problem.space
        rng = self._problem.rng
        if space.size <= MAX_LISTED_CANDIDATES:
            return self._listed_candidates
        requested = list(self._selector.requested)
        if len(requested) >= MAX_EVALUATED_CANDIDATES:
            return requested
        best_candidates = self._ranked_candidates[:NEIGHBORHOOD_COUNT]
        neighbors = [neighbor for candidate in best_candidates for neighbor in space.iter_neighbors(candidate)]
        shuffled = [neighbors[index] for index in rng.permutation(len(neighbors))[: 2 * MAX_LISTED_CANDIDATES]]
        return list(dict.fromkeys([*requested, *shuffled, *space.sample(MAX_LISTED_CANDIDATES, rng)]))

    def _should_stop_early(self) -> bool:
        if self.stop_reason is None and self._risk > 0 and self._ranking is not None:
            probability = self._ranking.compute_overtake_probability(self._listed_candidates, self._margin)
            if probability < self._risk:
                self.stop_reason = StopReason.CONVERGED
        return self.stop_reason is not None


def _count_calls(trials: Sequence[Trial]) -> int:
    return sum(len(trial.examples) for trial in trials)
