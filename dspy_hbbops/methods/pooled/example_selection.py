"""Selecting the examples on which a contender of a fixed pool is evaluated."""

from collections.abc import Sequence

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import History
from dspy_hbbops.methods.pooled.bracket_schedule import interpolate_by_budget

# A new example is given to this many candidates to estimate its variance. Until then it ranks as if it had twice the
# average variance, because a high-variance example is useful for every later candidate. A small budget has few later
# candidates, and gains more from comparing all of them on the same examples.
PROBE_CANDIDATE_COUNT = 4
NEW_EXAMPLE_PRIORITIES = (0.6, 2.0)
# This fraction of each candidate's examples comes from the front of the shuffled order, whatever others scored there.
# It gives every candidate an unbiased measurement, and a chance to show that it solves what all others fail.
RANDOM_SAMPLE_FRACTION = 0.15


class ExampleSelector:
    """`requested` maps each candidate to a mask of the examples that it was requested on, finished or not."""

    def __init__(self, history: History, n_examples: int, *, max_calls: int, prefer_high_variance: bool) -> None:
        self.requested: dict[Candidate, np.ndarray] = {}
        self._n_examples = n_examples
        self._prefer_high_variance = prefer_high_variance
        self._new_example_priority = interpolate_by_budget(NEW_EXAMPLE_PRIORITIES, max_calls)
        self._empty_mask = np.zeros(n_examples, dtype=bool)
        self._requested_counts = np.zeros(n_examples, dtype=int)
        self._completed_counts = np.zeros(n_examples, dtype=int)
        for candidate, outcomes in history.evaluations.items():
            examples = [example for example in outcomes if example < n_examples]
            self.mark_requested(candidate, examples)
            self.mark_completed(examples)

    def get_requested_mask(self, candidate: Candidate) -> np.ndarray:
        return self.requested.get(candidate, self._empty_mask)

    def count_requested(self, candidate: Candidate) -> int:
        return int(np.count_nonzero(self.get_requested_mask(candidate)))

    def mark_requested(self, candidate: Candidate, examples: list[int]) -> None:
        self.requested.setdefault(candidate, self._empty_mask.copy())[examples] = True
        self._requested_counts[examples] += 1

    def mark_completed(self, examples: Sequence[int]) -> None:
        self._completed_counts[list(examples)] += 1

    def get_missing_examples(self, candidate: Candidate, prefix_length: int) -> list[int]:
        return np.flatnonzero(~self.get_requested_mask(candidate)[:prefix_length]).tolist()

    def select_examples(self, candidate: Candidate, count: int, variance_ratio: np.ndarray) -> list[int]:
        """Return the `count` most informative examples that `candidate` lacks. They count as requested."""
        is_requested = self.get_requested_mask(candidate)
        random_count = round(RANDOM_SAMPLE_FRACTION * (self.count_requested(candidate) + count))
        order = self._sort_examples(variance_ratio)
        order = np.concatenate([np.arange(random_count), order[order >= random_count]])
        examples = order[~is_requested[order]][:count].tolist()
        self.mark_requested(candidate, examples)
        return examples

    def _sort_examples(self, variance_ratio: np.ndarray) -> np.ndarray:
        if not self._prefer_high_variance:
            return np.arange(self._n_examples)
        requested = self._requested_counts
        completed = self._completed_counts
        # The small term finishes probing one new example before it starts the next.
        new_priority = self._new_example_priority + 1e-3 * requested
        probe_priority = np.maximum(new_priority, np.where(completed > 1, variance_ratio, 0))
        # An example ranks lower while most of its evaluations are pending.
        known_priority = variance_ratio * np.where(requested >= 2 * completed + PROBE_CANDIDATE_COUNT, 0.5, 1.0)
        priority = np.where(requested < PROBE_CANDIDATE_COUNT, probe_priority, known_priority)
        return np.argsort(-priority.round(9), kind="stable")
