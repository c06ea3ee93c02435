"""Schedulers, which decide on how many examples each candidate is evaluated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.field_validation import normalize_integer_fields, validate_function, validate_instance
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.baselines.prefix_search import Batches, PrefixSearch
from dspy_hbbops.methods.baselines.proposers import Proposer, RandomProposer, pick_first, propose_and_evaluate


class Rung(NamedTuple):
    """`candidate_count` candidates are evaluated on the first `level` examples."""

    candidate_count: int
    level: int


def compute_brackets(n_examples: int, b_min: int, eta: int) -> list[list[Rung]]:
    """Return Hyperband's brackets, for s = s_max down to 0."""
    # A floating-point logarithm can round down at an exact power of eta.
    s_max = 0
    while b_min * eta ** (s_max + 1) <= n_examples:
        s_max += 1
    brackets = []
    for s in range(s_max, -1, -1):
        initial_count = math.ceil((s_max + 1) * eta**s / (s + 1))
        brackets.append([Rung(max(1, initial_count // eta**i), n_examples // eta ** (s - i)) for i in range(s + 1)])
    return brackets


def compute_halving_rungs(n_examples: int, max_calls: int, pool_size: int) -> list[Rung]:
    """Return one rung for each round of successive halving. Calls that a round cannot spend go to the later ones."""
    candidate_count = min(pool_size, max(2, max_calls))
    while candidate_count > 2 and candidate_count * _count_halving_rounds(candidate_count) > max_calls:
        candidate_count -= 1
    rungs = []
    level = 0
    remaining_calls = max_calls
    for remaining_rounds in range(_count_halving_rounds(candidate_count), 0, -1):
        added_examples = min(max(1, remaining_calls // remaining_rounds // candidate_count), n_examples - level)
        level += added_examples
        remaining_calls -= added_examples * candidate_count
        rungs.append(Rung(candidate_count, level))
        candidate_count = math.ceil(candidate_count / 2)
    return rungs


def _count_halving_rounds(candidate_count: int) -> int:
    return max(1, math.ceil(math.log2(candidate_count)))


@dataclass(frozen=True)
class Hyperband(Method):
    """Brackets of successive halving, repeated until the budget is spent.

    Args:
        proposer: Selects the candidates of each bracket's first rung.
        b_min: The minimum number of examples on a rung.
        eta: Each rung keeps 1/eta of the candidates and has eta times as many examples.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    proposer: Proposer = field(default_factory=RandomProposer)
    b_min: int = 10
    eta: int = 2

    def __post_init__(self) -> None:
        validate_instance("proposer", self.proposer, Proposer, example="parts.ModelProposer()")
        normalize_integer_fields(self, b_min=1, eta=2)

    @property
    def needs_encoder(self) -> bool:
        return self.proposer.needs_encoder

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return [rung.level for rung in compute_brackets(n_examples, self.b_min, self.eta)[0]]

    def start(self, problem: Problem) -> Search:
        return PrefixSearch(problem, self._generate_batches)

    def _generate_batches(self, search: PrefixSearch) -> Batches:
        select = self.proposer.start(search.problem)
        brackets = compute_brackets(search.problem.n_examples, self.b_min, self.eta)
        while True:
            for first_rung, *later_rungs in brackets:
                level = first_rung.level
                survivors = yield from propose_and_evaluate(search, select, first_rung.candidate_count, level)
                if not survivors and not later_rungs:
                    search.stop_reason = StopReason.POOL_EXHAUSTED
                    return
                for rung in later_rungs:
                    yield from search.wait_for_batches()
                    survivors = search.rank_candidates(survivors, level)[: rung.candidate_count]
                    level = rung.level
                    yield from search.evaluate_prefix(survivors, level)


@dataclass(frozen=True)
class FullFidelity(Method):
    """Evaluates each candidate on every example.

    Args:
        proposer: Selects the candidates after the initial ones.
        initial: The number of random candidates that come first.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    proposer: Proposer = field(default_factory=RandomProposer)
    initial: int = 10

    def __post_init__(self) -> None:
        validate_instance("proposer", self.proposer, Proposer, example="parts.ModelProposer()")
        normalize_integer_fields(self, initial=0)

    @property
    def needs_encoder(self) -> bool:
        return self.proposer.needs_encoder

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return [n_examples]

    def start(self, problem: Problem) -> Search:
        return PrefixSearch(problem, self._generate_batches)

    def _generate_batches(self, search: PrefixSearch) -> Batches:
        problem = search.problem
        # Sampled before the proposer uses the generator, so that all methods start from the same candidates.
        yield from propose_and_evaluate(search, pick_first, count=self.initial, level=problem.n_examples)
        select = self.proposer.start(problem)
        yield from propose_and_evaluate(search, select, count=problem.space.size, level=problem.n_examples)
        search.stop_reason = StopReason.POOL_EXHAUSTED


class Ranker(Protocol):
    def __call__(self, problem: Problem, candidates: Sequence[Candidate], means: Sequence[float]) -> Sequence[float]:
        """Score the candidates of one round.

        Args:
            problem: The pool, the encoder and the random generator.
            candidates: The candidates in the round.
            means: Their mean scores in it.

        Returns:
            One value for each candidate. The half with the highest values is promoted.
        """


@dataclass(frozen=True)
class SuccessiveHalving(Method):
    """One bracket over the whole pool, with the budget split evenly over ceil(log2(pool size)) rounds.

    If a round cannot give every candidate one example, the bracket starts with a random subset of the pool.

    Args:
        ranker: Replaces the means when candidates are promoted. It loads the encoder.

    Raises:
        InputError: `ranker` is not a function.
    """

    ranker: Ranker | None = None

    def __post_init__(self) -> None:
        if self.ranker is not None:
            validate_function("ranker", self.ranker, example="parts.regression_ranker")

    @property
    def needs_encoder(self) -> bool:
        return self.ranker is not None

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return sorted({rung.level for rung in compute_halving_rungs(n_examples, max_calls, pool_size)})

    def get_remaining_levels(
        self, n_examples: int, max_calls: int, spent_calls: int, pool_size: int, is_growing: bool = False
    ) -> list[int]:
        remaining_calls = max_calls - spent_calls if spent_calls < max_calls else max_calls
        return self.levels(n_examples, remaining_calls, pool_size)

    def start(self, problem: Problem) -> Search:
        return PrefixSearch(problem, self._generate_batches)

    def _generate_batches(self, search: PrefixSearch) -> Batches:
        problem = search.problem
        space = problem.space
        rungs = compute_halving_rungs(problem.n_examples, problem.calls_left() or problem.max_calls, space.size)
        survivors = space.sample(rungs[0].candidate_count, problem.rng)
        if space.original is not None:
            survivors = list(dict.fromkeys([space.original, *survivors]))
        for candidate_count, level in rungs:
            survivors = survivors[:candidate_count]
            incomplete = [candidate for candidate in survivors if search.get_requested_level(candidate) < level]
            yield from search.evaluate_prefix(incomplete, level)
            yield from search.wait_for_batches()
            survivors = self._rank_survivors(search, survivors, level)
        search.stop_reason = StopReason.LAST_ROUND_DONE

    def _rank_survivors(self, search: PrefixSearch, survivors: list[Candidate], level: int) -> list[Candidate]:
        if self.ranker is None:
            return search.rank_candidates(survivors, level)
        predictions = self.ranker(search.problem, survivors, search.get_means(survivors, level))
        values = dict(zip(survivors, predictions, strict=True))
        return sorted(survivors, key=lambda candidate: -values[candidate])
