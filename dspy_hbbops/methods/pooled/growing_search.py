"""The search over a pool that grows: generations of rewrites, then a race that ends with the winner's measurement.

The challenger is the best option other than the original whose measurement the remaining calls can pay for. The race
leaves enough calls to complete the challenger's prefix, and the original's unless that is clearly behind.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from dspy_hbbops.core.budget import MIN_FINAL_EXAMPLES
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.core.search_state import Choice, StopReason
from dspy_hbbops.methods.base import Action, Problem, Search
from dspy_hbbops.methods.growth import AwaitRewrite, PoolGrower
from dspy_hbbops.methods.pooled.batch_selection import BatchSelector
from dspy_hbbops.methods.pooled.demo_set_growth import DemoSetGrowth
from dspy_hbbops.methods.pooled.evaluation_table import EvaluationTable
from dspy_hbbops.methods.pooled.pool_posterior import PoolPosterior
from dspy_hbbops.methods.pooled.rewrite_planner import TARGET_FAILURE_COUNT, Generation, RewritePlanner
from dspy_hbbops.methods.pooled.schedule import get_generation_count
from dspy_hbbops.surrogates.blas_threads import limit_blas_threads

# Of the calls beyond the final measurement and MIN_RACE_CALLS, this fraction is spent while rewrites are written.
GROWTH_FRACTION = 0.7
MIN_RACE_CALLS = 100
# A batch is this fraction of the budget. A very large budget has more batches, so that it can try more candidates.
BATCH_FRACTION = 1 / 24
MAX_BATCH_SIZE_PER_SQRT_CALL = 5
MIN_BATCH_SIZE = 4
# Batches are chosen while earlier ones are pending, so that workers do not wait for a fit or for one slow call. The
# overlap follows the batch size, never the timing or the thread count, on which the winner must not depend.
MAX_PENDING_BATCHES = 3
BATCH_SIZE_PER_OVERLAP = 24
# Each growth step adds one demo set for each predictor, plus one for this many evaluations in a batch.
BATCH_SIZE_PER_DEMO_SET = 32
MAX_DEMO_SETS_PER_STEP = 6
# The original's measurement is skipped above this probability of a gain. The best of many options looks better than it
# is, so at a lower one the original would often win after all, with too few examples.
SKIP_ORIGINAL_PROBABILITY = 0.98
# The winner's probability of a gain, under a prior that expects none, must reach a threshold that rises between these
# budgets. A smaller one can seldom show a real gain that clearly.
THRESHOLD_BUDGETS = (240, 360)
MIN_GAIN_PROBABILITIES = (0.0, 0.8)
# This many of the candidates from an earlier run are evaluated first, each on one batch at most.
MAX_INITIAL_CANDIDATES = 3
# A search that is stopped from outside returns only a candidate with this many validation examples.
MIN_PROVISIONAL_EXAMPLES = 8


class GrowingSearch(Search):
    """Its state is built at the first `ask`, when the history holds the original's first measurement."""

    def __init__(self, problem: Problem, grower: PoolGrower, *, margin: float, risk: float) -> None:
        self._problem = problem
        self._grower = grower
        self._margin = margin
        self._risk = risk
        self._sample_size = problem.final_sample_size
        max_batch_size = MAX_BATCH_SIZE_PER_SQRT_CALL * math.sqrt(problem.max_calls)
        self._batch_size = max(MIN_BATCH_SIZE, int(min(BATCH_FRACTION * problem.max_calls, max_batch_size)))
        self._max_pending_batches = min(MAX_PENDING_BATCHES, 2 + self._batch_size // BATCH_SIZE_PER_OVERLAP)
        self._demo_set_growth = DemoSetGrowth(problem, grower)
        self._pending_batch_count = 0
        self._is_fitted = False
        self._is_converged = False
        self._challenger: Candidate | None = None
        self._choice: Choice | None = None
        self._actions = self._generate_actions()

    @limit_blas_threads()
    def ask(self) -> Action:
        action = next(self._actions, [])
        if isinstance(action, list) and action:
            self._pending_batch_count += 1
        return action

    @limit_blas_threads()
    def tell(self, trials: Sequence[Trial]) -> None:
        self._pending_batch_count -= 1
        for trial in trials:
            self._table.record_outcomes(trial)
        if self._is_fitted:
            self._posterior.refit()
            self._update_choice(is_final=False)

    def tell_rewrite(self, child: Candidate | None) -> None:
        if child is not None:
            self._planner.add_lineage(child)

    def choice(self) -> Choice | None:
        return self._choice

    def _generate_actions(self) -> Iterator[Action]:
        problem = self._problem
        reference = problem.space.original or Candidate(0 for _ in problem.space.shape)
        self._table = EvaluationTable(problem, self._grower.n_training_examples)
        if batch := self._create_initial_batch(reference):
            yield batch
            yield []
        if not self._table.candidate_indices:
            return
        self._posterior = PoolPosterior(problem, self._table, reference)
        self._planner = RewritePlanner(problem, self._table, self._posterior)
        self._selector = BatchSelector(problem, self._table, self._posterior)
        self._is_fitted = True
        generation_count = get_generation_count(problem.max_calls, self._grower.remaining_rewrites)
        for generation in range(generation_count):
            # Under max_cost or max_seconds, the remaining calls are a projection that changes.
            spent_calls = self._table.requested_count
            spare_calls = problem.calls_left() + spent_calls - self._sample_size - MIN_RACE_CALLS
            growth_calls = max(0, GROWTH_FRACTION * spare_calls - spent_calls)
            remaining_generations = generation_count - generation
            yield from self._generate_generation(
                call_count=int(growth_calls / remaining_generations),
                max_children=max(1, self._grower.remaining_rewrites // remaining_generations),
            )
        yield from self._generate_race()
        yield from self._generate_measurement()
        if self._is_converged and problem.calls_left() > 0:
            self.stop_reason = StopReason.CONVERGED
        self._update_choice(is_final=True)

    def _create_initial_batch(self, reference: Candidate) -> list[Trial]:
        """Evaluate the candidates from an earlier run, and the reference if it has no first measurement."""
        problem = self._problem
        candidates = dict.fromkeys([reference, *problem.initial_candidates[:MAX_INITIAL_CANDIDATES]])
        length = min(self._sample_size, self._batch_size, problem.calls_left() // (2 * len(candidates)))
        trials = []
        for candidate in candidates:
            if candidate not in self._table.requested_candidates:
                trials += self._table.create_trials(candidate, range(length))
        return trials

    def _generate_generation(self, call_count: int, max_children: int) -> Iterator[Action]:
        """Find the parents' failures and request their rewrites. The rest of `call_count` races the pool meanwhile."""
        free_calls = self._count_free_calls()
        can_rewrite = self._grower.remaining_rewrites > 0 and free_calls >= 2 * TARGET_FAILURE_COUNT
        generation = self._planner.plan_generation(max_children) if can_rewrite else Generation([], child_count=0)
        failure_trials = self._planner.create_failure_trials(generation, max_calls=free_calls // 2)
        if failure_trials:
            yield failure_trials
        call_count = max(0, call_count - sum(len(trial.examples) for trial in failure_trials))
        batch_count = math.ceil(call_count / self._batch_size)
        batch_size = call_count // max(1, batch_count)
        # The first batch keeps the workers busy while the failures are found.
        if first_batch := self._selector.create_batch(batch_size):
            yield first_batch
        yield from self._wait_for_batches(max_pending=1 if first_batch else 0)
        requests = self._planner.create_requests(generation)
        yield from requests
        for _ in range(batch_count - 1):
            yield from self._wait_for_batches(max_pending=self._max_pending_batches - 1)
            if batch := self._selector.create_batch(batch_size):
                yield batch
        # Where three batches may overlap, the last one keeps the workers busy while the next generation is planned.
        yield from self._wait_for_batches(max_pending=self._max_pending_batches - 2)
        for _ in requests:
            yield AwaitRewrite()
        self._add_demo_sets()

    def _generate_race(self) -> Iterator[Action]:
        """Race while any option could still be measured, so that none wins only because it has part of its prefix."""
        while True:
            yield from self._wait_for_batches(max_pending=self._max_pending_batches - 1)
            free_calls = self._count_free_calls()
            # A probable outlier matters more than the original's measurement, which it would make unnecessary.
            if free_calls <= 0 and self._selector.has_probable_outlier():
                free_calls = self._problem.calls_left() - self._sample_size
            batch = self._create_race_batch(free_calls)
            if not batch:
                return
            yield batch

    def _generate_measurement(self) -> Iterator[Action]:
        """Measure the challenger in parts, so that calls remain for another if it falls behind. Then the original."""
        while True:
            yield from self._wait_for_batches(max_pending=0)
            self._update_challenger()
            remaining_calls = self._problem.calls_left()
            missing_examples = self._get_missing_prefix(self._challenger) if self._challenger else []
            if self._challenger and missing_examples:
                # Each part waits for its slowest call, so the last one takes up to two batches.
                is_last_part = len(missing_examples) <= 2 * self._batch_size
                count = min(remaining_calls, len(missing_examples) // (1 if is_last_part else 2))
                batch = self._table.create_trials(self._challenger, missing_examples[:count])
            elif original_examples := self._list_original_examples():
                batch = self._table.create_trials(self._posterior.reference, original_examples[:remaining_calls])
            else:
                batch = self._create_race_batch(remaining_calls)
            if not batch:
                return
            yield batch
            # Less than a batch cannot measure another challenger, so waiting for this one would decide nothing.
            remaining_calls = self._problem.calls_left()
            is_measured = self._challenger and not self._get_missing_prefix(self._challenger)
            is_last = is_measured and remaining_calls < self._batch_size and not self._list_original_examples()
            if is_last and (batch := self._create_race_batch(remaining_calls)):
                yield batch

    def _create_race_batch(self, free_calls: int) -> list[Trial]:
        if free_calls <= 0:
            return []
        has_converged = self._posterior.compute_overtake_probability(self._margin) < self._risk
        batch = [] if has_converged else self._selector.create_batch(min(self._batch_size, free_calls))
        self._is_converged = not batch
        return batch

    def _count_free_calls(self) -> int:
        return self._problem.calls_left() - self._sample_size - self._count_original_reserve()

    def _count_original_reserve(self) -> int:
        """A budget too small for one full measurement reserves nothing for a second."""
        if self._sample_size < min(MIN_FINAL_EXAMPLES, self._problem.n_examples):
            return 0
        return len(self._list_original_examples())

    def _list_original_examples(self) -> list[int]:
        """Return the examples that would complete the original's measurement, unless it is clearly not the winner."""
        original = self._problem.space.original
        if original is None or self._posterior.has_clear_gain(SKIP_ORIGINAL_PROBABILITY):
            return []
        return self._get_missing_prefix(original)

    def _update_challenger(self) -> None:
        """Select the option whose measurement promises the most, among those whose measurement can be paid for.

        The previous challenger stays eligible, in case a limit on cost or time has reduced the remaining calls.
        """
        posterior = self._posterior
        improvements = posterior.compute_expected_improvements()
        indices = [index for index in np.argsort(-improvements, kind="stable") if posterior.is_allowed[index]]
        options = [
            posterior.options[index] for index in indices if posterior.options[index] != self._problem.space.original
        ]
        remaining_calls = self._problem.calls_left() - self._count_original_reserve()
        eligible_options = (
            option
            for option in options
            if option == self._challenger or len(self._get_missing_prefix(option)) <= remaining_calls
        )
        self._challenger = next(eligible_options, options[0] if options else None)

    def _update_choice(self, is_final: bool) -> None:
        posterior = self._posterior
        original = self._problem.space.original
        ranked = (posterior.options[index] for index in np.argsort(-posterior.compute_guarded_utility(), kind="stable"))
        winner = next((candidate for candidate in ranked if self._can_win(candidate, is_final)), None)
        if winner is None:
            return
        index = posterior.option_indices[winner]
        gain_probability = None if original in (None, winner) else posterior.compute_gain_probability(index)
        self._choice = Choice(winner, posterior.estimate_score(index), gain_probability)

    def _can_win(self, candidate: Candidate, is_final: bool) -> bool:
        example_count = len(self._problem.history.evaluations.get(candidate, ()))
        if example_count == 0 or not self._table.candidate_filter.has_score(candidate):
            return False
        if candidate == self._problem.space.original:
            return True
        if is_final:
            is_measured = candidate == self._challenger or not self._get_missing_prefix(candidate)
            is_eligible = is_measured and self._has_probable_gain(candidate)
        else:
            is_eligible = example_count >= min(MIN_PROVISIONAL_EXAMPLES, self._sample_size)
        return is_eligible and self._table.outscores_original(candidate)

    def _has_probable_gain(self, candidate: Candidate) -> bool:
        original = self._problem.space.original
        if original is None or not self._table.candidate_filter.has_score(original):
            return True
        threshold = np.interp(self._problem.max_calls, THRESHOLD_BUDGETS, MIN_GAIN_PROBABILITIES)
        return self._posterior.compute_gain_probability(self._posterior.option_indices[candidate]) >= float(threshold)

    def _add_demo_sets(self) -> None:
        count = min(MAX_DEMO_SETS_PER_STEP, 1 + self._batch_size // BATCH_SIZE_PER_DEMO_SET)
        self._demo_set_growth.add_variants(self._posterior.incumbent, count)
        self._posterior.update_options()

    def _get_missing_prefix(self, candidate: Candidate) -> list[int]:
        return self._table.get_missing_prefix(candidate, self._sample_size)

    def _wait_for_batches(self, max_pending: int) -> Iterator[Action]:
        while self._pending_batch_count > max_pending:
            yield []
