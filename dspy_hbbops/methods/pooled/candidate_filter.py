"""Which candidates a growing search may still evaluate or return."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.space import SearchSpace

# A candidate is excluded once it has this many errors and no score.
MIN_ERRORS_TO_EXCLUDE = 4
# A lower rate of context overflows is attributed to a few long inputs, and not to the demos.
MIN_OVERFLOW_FRACTION = 0.1
OVERFLOW_ERROR_NAME = "ContextWindowExceeded"


def is_context_overflow(outcome: Outcome) -> bool:
    return outcome.failure is not None and OVERFLOW_ERROR_NAME in outcome.failure.reason


class CandidateFilter:
    """Excludes candidates that only fail, that overflow the context window, or that belong to the retrieval phase."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._outcome_counts: Counter[Candidate] = Counter()
        self._scored_candidates: set[Candidate] = set()
        self._overflow_columns: defaultdict[Candidate, set[int]] = defaultdict(set)
        self._demo_lengths: dict[Candidate, list[int]] = {}

    def add_outcome(self, candidate: Candidate, column: int, outcome: Outcome) -> None:
        self._outcome_counts[candidate] += 1
        if outcome.failure is None:
            self._scored_candidates.add(candidate)
        elif is_context_overflow(outcome):
            self._overflow_columns[candidate].add(column)

    def has_score(self, candidate: Candidate) -> bool:
        return candidate in self._scored_candidates

    def uses_retrieval(self, candidate: Candidate) -> bool:
        if not any(choices.retrieval_counts for choices in self._space.predictors):
            return False
        return any(prompt.retrieval_count for prompt in self._space.get_prompts(candidate).values())

    def compute_allowed_mask(self, candidates: Sequence[Candidate]) -> np.ndarray:
        is_allowed = np.array([self._is_viable(candidate) for candidate in candidates])
        for overflowing in self._list_overflowing_candidates():
            lengths = np.array([self.get_demo_lengths(candidate) for candidate in candidates])
            is_allowed &= (lengths < self.get_demo_lengths(overflowing)).any(axis=1)
        return is_allowed

    def get_demo_lengths(self, candidate: Candidate) -> list[int]:
        """Return the number of characters in the demos of each predictor."""
        if candidate not in self._demo_lengths:
            pairs = zip(self._space.predictors, candidate.prompt_indices, strict=True)
            demo_sets = [choices.demo_sets[indices.demo_set_index] for choices, indices in pairs]
            self._demo_lengths[candidate] = [sum(len(demo.text) for demo in demos) for demos in demo_sets]
        return self._demo_lengths[candidate]

    def _is_viable(self, candidate: Candidate) -> bool:
        has_only_errors = not self.has_score(candidate) and self._outcome_counts[candidate] >= MIN_ERRORS_TO_EXCLUDE
        return not has_only_errors and not self.uses_retrieval(candidate)

    def _list_overflowing_candidates(self) -> list[Candidate]:
        """An overflow counts only against a candidate with demos, on an example where the original has none."""
        original = self._space.original
        long_columns = set() if original is None else self._overflow_columns.get(original, set())
        return [
            candidate
            for candidate, columns in self._overflow_columns.items()
            if any(self.get_demo_lengths(candidate))
            and len(columns - long_columns) >= MIN_OVERFLOW_FRACTION * self._outcome_counts[candidate]
        ]
