"""The evaluations that a method has been told about. An evaluation is one candidate on one example."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.outcome import Outcome

# How far below the lowest score a failure ranks, as a fraction of the range of the scores.
FAILURE_GAP = 0.05


@dataclass(frozen=True)
class Trial:
    """A request to evaluate one candidate on some examples.

    Attributes:
        candidate: The candidate to evaluate.
        examples: Indices into one shuffled order of the examples, so `range(k)` is a random sample.
        level: The fidelity level that the candidate reaches, or None if the trial only serves the report.
        is_training: Whether `examples` index the training examples rather than the validation examples.
    """

    candidate: Candidate
    examples: Sequence[int]
    level: int | None = None
    is_training: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "candidate", Candidate(self.candidate))


@dataclass(frozen=True)
class Measurement:
    """A mean of measured scores, and the number of examples that it rests on."""

    mean: float
    examples: int


class History:
    """`evaluations` maps a candidate and an example index to the outcome."""

    def __init__(self) -> None:
        self.evaluations: dict[Candidate, dict[int, Outcome]] = {}
        self._min_score = math.inf
        self._max_score = -math.inf

    def add_outcome(self, candidate: Candidate, example_index: int, outcome: Outcome) -> None:
        if candidate not in self.evaluations:
            self.evaluations[Candidate(candidate)] = {}
        self.evaluations[candidate][example_index] = outcome
        if outcome.score is not None:
            self._min_score = min(self._min_score, outcome.score)
            self._max_score = max(self._max_score, outcome.score)

    @property
    def floor(self) -> float:
        """The value of a failure in a reported mean: zero, or the lowest score if that is lower."""
        return min(0.0, self._min_score)

    @property
    def span(self) -> float:
        """The range of the scores, or 1 while they are all equal."""
        return self._max_score - self._min_score if self._max_score > self._min_score else 1.0

    @property
    def failure_rank(self) -> float:
        """The value of a failure when candidates are ranked: below every score, and shifting with the scores."""
        min_score = self._min_score if math.isfinite(self._min_score) else 0.0
        # The second term keeps the gap from being rounded away next to scores that are far from zero.
        return min_score - max(FAILURE_GAP * self.span, 1e-12 * abs(min_score), sys.float_info.min)

    def get_scores(self, candidate: Candidate, examples: Iterable[int], failure_value: float) -> list[float]:
        outcomes = self.evaluations[candidate]
        scores = (outcomes[index].score for index in examples)
        return [failure_value if score is None else score for score in scores]

    def get_rank_value(self, candidate: Candidate, level: int) -> float:
        """Return the mean on the first `level` examples, for comparing candidates."""
        return math.fsum(self.get_scores(candidate, range(level), self.failure_rank)) / level

    def get_mean(self, candidate: Candidate, examples: Sequence[int]) -> Measurement:
        total = math.fsum(self.get_scores(candidate, examples, self.floor))
        return Measurement(total / len(examples), len(examples))

    def get_prefix_length(self, candidate: Candidate) -> int:
        """Return the length of the gapless prefix, a random sample. A method may have selected the later examples."""
        outcomes = self.evaluations.get(candidate, {})
        return next(length for length in range(len(outcomes) + 1) if length not in outcomes)

    def get_prefix_mean(self, candidate: Candidate) -> Measurement | None:
        length = self.get_prefix_length(candidate)
        return self.get_mean(candidate, range(length)) if length else None

    def to_matrix(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return rank values of shape [candidates, examples up to the last one evaluated], NaN where missing."""
        rows = [self.evaluations[candidate] for candidate in candidates]
        values = np.full((len(rows), 1 + max(map(max, rows))), np.nan)
        failure_rank = self.failure_rank
        for row_index, (candidate, row) in enumerate(zip(candidates, rows, strict=True)):
            values[row_index, list(row)] = self.get_scores(candidate, row, failure_rank)
        return values
