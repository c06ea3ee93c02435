"""The search state of the schedulers that evaluate candidates on prefixes of the shuffled examples."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.methods.base import Problem, Search

# A scheduler is a generator of batches. An empty batch waits for the oldest pending one.
Batches = Generator[list[Trial], None, None]

# Means that differ by no more than this fraction of the scores' magnitude differ only by rounding.
TIE_TOLERANCE = 1e-14


class OutOfBudget(Exception):
    """The remaining calls do not cover the next trial."""


class PrefixSearch(Search):
    """Runs a scheduler, and chooses the best mean at the highest fidelity reached.

    Attributes:
        requested_levels: The highest level that was requested for each candidate, whether or not it has finished.
        completed_candidates: By level, the candidates that have finished it, in order.
        incumbent: Set by a scheduler that has a better choice than the best mean.
    """

    def __init__(self, problem: Problem, generate_batches: Callable[["PrefixSearch"], Batches]) -> None:
        self.problem = problem
        self.requested_levels: dict[Candidate, int] = {}
        self.completed_candidates: dict[int, list[Candidate]] = {}
        self.incumbent: Candidate | None = None
        self._pending_levels: deque[int] = deque()
        self._batches = generate_batches(self)

    @cached_property
    def all_candidates(self) -> list[Candidate]:
        """The whole pool. Only for small spaces."""
        return self.problem.space.sample(self.problem.space.size, self.problem.rng)

    def ask(self) -> list[Trial]:
        try:
            return next(self._batches, [])
        except OutOfBudget:
            return []

    def tell(self, trials: Sequence[Trial]) -> None:
        level = self._pending_levels.popleft()
        self.completed_candidates.setdefault(level, []).extend(trial.candidate for trial in trials)

    def choice(self) -> Choice | None:
        if not self.completed_candidates:
            return None
        level = max(self.completed_candidates)
        return Choice(self.incumbent or self.rank_candidates(self.completed_candidates[level], level)[0])

    def get_requested_level(self, candidate: Candidate) -> int:
        return self.requested_levels.get(candidate, 0)

    def get_means(self, candidates: Sequence[Candidate], level: int) -> list[float]:
        """Return the means on the first `level` examples. Ties are exact, whatever the offset of the scores."""
        history = self.problem.history
        means = [history.get_rank_value(candidate, level) for candidate in candidates]
        tied_means: dict[float, float] = {}
        representative = -math.inf
        for mean in sorted(means):
            if not math.isclose(mean, representative, rel_tol=TIE_TOLERANCE, abs_tol=TIE_TOLERANCE * history.span):
                representative = mean
            tied_means[mean] = representative
        return [tied_means[mean] for mean in means]

    def rank_candidates(self, candidates: Sequence[Candidate], level: int) -> list[Candidate]:
        """Return the distinct candidates, best first. Ties go to the original, then to the earlier candidate."""
        means = dict(zip(candidates, self.get_means(candidates, level), strict=True))
        return sorted(means, key=lambda candidate: (-means[candidate], candidate != self.problem.space.original))

    def evaluate_prefix(self, candidates: Sequence[Candidate], level: int) -> Batches:
        """Request `level` for the candidates as one batch, without waiting. Ends the search if the budget runs out."""
        trials = []
        remaining_calls = self.problem.calls_left()
        for candidate in candidates:
            outcomes = self.problem.history.evaluations.get(candidate, {})
            requested_level = self.get_requested_level(candidate)
            missing_examples = [index for index in range(requested_level, level) if index not in outcomes]
            remaining_calls -= len(missing_examples)
            if remaining_calls < 0:
                break
            trials.append(Trial(candidate, missing_examples, level))
            self.requested_levels[candidate] = max(level, requested_level)
        if trials:
            self._pending_levels.append(level)
            yield trials
        if remaining_calls < 0:
            raise OutOfBudget

    def wait_for_batches(self, min_level: int = 0) -> Iterator[list[Trial]]:
        """Wait until no batch is pending at `min_level` or above."""
        while any(level >= min_level for level in self._pending_levels):
            yield []
