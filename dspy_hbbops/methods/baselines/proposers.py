"""Proposers, which select the next candidate to evaluate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.baselines.prefix_search import PrefixSearch

# The paper trains its model on the highest fidelity that has this many observations.
MIN_OBSERVATIONS = 4
# A larger space is represented by a sample and by the neighbors of the best candidate.
MAX_ENUMERATED_CANDIDATES = 10_000
CANDIDATE_SAMPLE_SIZE = 1_000


@dataclass(frozen=True)
class Observations:
    """The training data of a proposer.

    Attributes:
        candidates: The candidates that were evaluated at one fidelity.
        values: Their mean scores.
    """

    candidates: tuple[Candidate, ...]
    values: tuple[float, ...]

    @property
    def best(self) -> Candidate:
        """The first candidate with the highest mean."""
        return self.candidates[self.values.index(max(self.values))]


Selector = Callable[[Observations | None, Sequence[Candidate]], Candidate]


class Proposer(ABC):
    """A proposer's settings. It holds no state, so one instance can serve many runs."""

    @property
    def needs_encoder(self) -> bool:
        """Whether `Problem.encoder` must be loaded."""
        return False

    @abstractmethod
    def start(self, problem: Problem) -> Selector:
        """Start a run.

        Args:
            problem: The pool, the encoder and the random generator.

        Returns:
            A function `select(observations, options)` that returns one of `options`, which are in random order.
            `observations` is None until some fidelity has four of them.
        """


@dataclass(frozen=True)
class RandomProposer(Proposer):
    """Proposes a uniformly random candidate."""

    def start(self, problem: Problem) -> Selector:
        return pick_first


def pick_first(observations: Observations | None, options: Sequence[Candidate]) -> Candidate:
    return options[0]


def propose_and_evaluate(
    search: PrefixSearch, select: Selector, count: int, level: int
) -> Generator[list[Trial], None, list[Candidate]]:
    """Propose up to `count` candidates, one at a time, and request `level` for each. The original goes first.

    A candidate may be proposed again, but only at a higher level than it has reached.
    """
    original = search.problem.space.original
    proposals: list[Candidate] = []
    while len(proposals) < count:
        observations = None
        if select is not pick_first:
            # Scores below the training fidelity cannot change the model, so there is no need to wait for them.
            yield from search.wait_for_batches(min_level=_get_training_level(search) or 0)
            observations = _get_observations(search)
        if original is not None and original not in search.requested_levels:
            proposal = original
        else:
            candidates = list_candidates(search, best=None if observations is None else observations.best)
            options = [candidate for candidate in candidates if search.get_requested_level(candidate) < level]
            if not options:
                break
            proposal = select(observations, options)
        proposals.append(proposal)
        yield from search.evaluate_prefix([proposal], level)
    return proposals


def list_candidates(search: PrefixSearch, best: Candidate | None) -> list[Candidate]:
    """Return a small pool in random order. Of a large pool, return a sample and the neighbors of `best`."""
    space = search.problem.space
    rng = search.problem.rng
    if space.size <= MAX_ENUMERATED_CANDIDATES:
        return [search.all_candidates[index] for index in rng.permutation(space.size).tolist()]
    neighbors = [] if best is None else list(space.iter_neighbors(best))
    return list(dict.fromkeys(space.sample(CANDIDATE_SAMPLE_SIZE, rng) + neighbors))


def _get_training_level(search: PrefixSearch) -> int | None:
    completed = search.completed_candidates
    return max((level for level in completed if len(set(completed[level])) >= MIN_OBSERVATIONS), default=None)


def _get_observations(search: PrefixSearch) -> Observations | None:
    level = _get_training_level(search)
    if level is None:
        return None
    candidates = tuple(dict.fromkeys(search.completed_candidates[level]))
    return Observations(candidates, tuple(search.get_means(candidates, level)))
