"""The interface between the search loop and a method."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dspy_hbbops.core.budget import MAX_EXAMPLES
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import BudgetError, InputError
from dspy_hbbops.core.history import History, Trial
from dspy_hbbops.core.search_state import Choice, StopReason
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.methods.config import build_config
from dspy_hbbops.methods.growth import AwaitRewrite, PoolGrower, RewriteRequest
from dspy_hbbops.surrogates.encoders import Encoder

Action = list[Trial] | RewriteRequest | AwaitRewrite


@dataclass(frozen=True)
class Problem:
    """What a method searches.

    Attributes:
        space: The pool of candidates.
        history: The evaluations on validation examples. It grows only when a batch is told.
        n_examples: The number of validation examples.
        max_calls: The budget of metric calls, including those spent before the method starts.
        calls_left: Returns the number of evaluations that may still be asked for.
        rng: The method's only source of randomness.
        encoder: Embeds texts, if the method needs an encoder.
        grower: Adds candidates to `space`, or None if the pool is fixed.
        training_history: The evaluations on the grower's training examples.
        initial_candidates: Candidates that did well in an earlier run, best first.
        final_sample_size: The length of the prefix on which the winner should be measured.
    """

    space: SearchSpace
    history: History
    n_examples: int
    max_calls: int
    calls_left: Callable[[], int]
    rng: np.random.Generator
    encoder: Encoder | None
    grower: PoolGrower | None = None
    training_history: History = field(default_factory=History)
    initial_candidates: Sequence[Candidate] = ()
    final_sample_size: int = 0


class ProblemSize(NamedTuple):
    """`overhead_calls` are the metric calls that are spent outside the method."""

    n_examples: int
    pool_size: int
    overhead_calls: int


class Search(ABC):
    """One run of a method. It does no I/O, and its decisions depend only on what it is told, never on timing.

    Attributes:
        stop_reason: Set when the search ends for a reason other than the budget.
    """

    stop_reason: StopReason | None = None

    def adopt(self, trial: Trial) -> bool:
        """Decide how to treat the original's first trial, which is already pending.

        Args:
            trial: The pending trial.

        Returns:
            True to be told of it like any batch. False to have it finish before the first `ask`.
        """
        return False

    @abstractmethod
    def ask(self) -> Action:
        """Decide on the next action.

        Returns:
            A batch of trials to start. An empty batch waits for the oldest pending one, or ends the search if none is
            pending. A search with a `Problem.grower` may also return a `RewriteRequest` or `AwaitRewrite`.
        """

    @abstractmethod
    def tell(self, trials: Sequence[Trial]) -> None:
        """Take note of a finished batch. Batches are told in the order in which they were asked for.

        Args:
            trials: The batch, whose outcomes are now in the problem's history.
        """

    def tell_rewrite(self, child: Candidate | None) -> None:
        """Take note of the oldest pending rewrite, after `ask` returned `AwaitRewrite`.

        Args:
            child: The parent with the new instruction, or None if the rewrite was discarded.
        """
        raise NotImplementedError

    @abstractmethod
    def choice(self) -> Choice | None:
        """Name the winner.

        Returns:
            The winner if the search ended now, or None before there is one.
        """


class Method(ABC):
    """A method's settings. It holds no state, so one instance can serve many runs."""

    @property
    def needs_encoder(self) -> bool:
        """Whether `Problem.encoder` must be loaded."""
        return False

    @property
    def can_grow(self) -> bool:
        """Whether the method uses `Problem.grower`."""
        return False

    def get_config(self) -> dict[str, Any]:
        """Describe the settings. A journal resumes only under the same description.

        Returns:
            JSON data: by default the class name, with the dataclass fields or the public scalar attributes.
        """
        return build_config(self)

    @abstractmethod
    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        """List the fidelity levels.

        Args:
            n_examples: The number of validation examples.
            max_calls: The budget of metric calls.
            pool_size: The number of candidates.

        Returns:
            The number of examples at each level, in ascending order.
        """

    @abstractmethod
    def start(self, problem: Problem) -> Search:
        """Start a run.

        Args:
            problem: The pool, the history and the budget. The history of a resumed run may be non-empty.

        Returns:
            The search, which holds all state of the run.
        """

    def get_remaining_levels(
        self, n_examples: int, max_calls: int, spent_calls: int, pool_size: int, is_growing: bool = False
    ) -> list[int]:
        """Return the levels when `spent_calls` precede the method. Most methods size them by the whole budget."""
        return self.levels(n_examples, max_calls, pool_size)

    def preload(self) -> None:  # noqa: B027
        """Start slow imports while the first calls are in flight."""

    def get_min_calls(self, n_examples: int, max_calls: int, pool_size: int) -> int:
        """Return the number of calls that comparing two candidates takes."""
        return min(2, pool_size) * self.levels(n_examples, max_calls, pool_size)[0]

    def check_budget(self, get_problem_size: Callable[[int], ProblemSize], max_calls: int) -> None:
        """Refuse a problem that the method cannot search.

        Args:
            get_problem_size: Returns the size of the problem under a given budget.
            max_calls: The budget of metric calls.

        Raises:
            InputError: There are too many validation examples.
            BudgetError: `max_calls` is too small to compare two candidates.
        """

        def is_sufficient(calls: int) -> bool:
            size = get_problem_size(calls)
            return calls - size.overhead_calls >= self.get_min_calls(size.n_examples, calls, size.pool_size)

        n_examples = get_problem_size(max_calls).n_examples
        if n_examples > MAX_EXAMPLES:
            raise InputError(f"Expected at most {MAX_EXAMPLES:,} validation examples, got {n_examples:,}.")
        if not is_sufficient(max_calls):
            min_calls = next(filter(is_sufficient, itertools.count(max_calls)))
            raise BudgetError(
                f"max_metric_calls={max_calls} is too small to compare two prompts: at least {min_calls} are needed."
            )
