"""How a search adds candidates to its pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.prompt import Demo


@dataclass(frozen=True)
class RewriteRequest:
    """Starts a reflection call, which rewrites one of `parent`'s instructions while evaluations go on.

    Attributes:
        parent: The candidate to improve.
        training_indices: The failures to show, most useful first. Each is in `Problem.training_history` for `parent`,
            or else for another candidate with the same instructions. The request may have room for only the first.
    """

    parent: Candidate
    training_indices: tuple[int, ...]


@dataclass(frozen=True)
class AwaitRewrite:
    """Waits for the oldest pending rewrite, which is then passed to `Search.tell_rewrite`."""


class PoolGrower(Protocol):
    """Appends to the search space. It makes no LM call, and its answers depend only on its arguments and the space."""

    @property
    def n_training_examples(self) -> int:
        """The number of examples that a training trial may index. None of them is a validation example."""

    @property
    def remaining_rewrites(self) -> int:
        """The number of rewrites that may still be requested: 0 if the instructions are fixed."""

    def get_max_demo_count(self, predictor_index: int) -> int:
        """Return the size of the largest set that `add_demo_set` can make: 0 if the predictor's sets are fixed."""

    def add_demo_set(
        self,
        parent: Candidate,
        predictor_index: int,
        demo_count: int,
        retained_demos: Sequence[Demo],
        rng: np.random.Generator,
    ) -> Candidate | None:
        """Return `parent` with a new set of up to `demo_count` demos, or None if no new set can be made.

        The set starts from `retained_demos`, and is filled so that it covers the classes within the token limit.
        """
