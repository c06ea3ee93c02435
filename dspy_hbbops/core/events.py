"""What a run tells its callbacks. Events arrive in order, in the thread that started the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Usage


@dataclass(frozen=True)
class Step:
    """A candidate reached a fidelity level. `mean` is over `level` examples, which the method may have picked."""

    candidate: Candidate
    level: int
    mean: float
    metric_calls: int


@dataclass(frozen=True)
class PhaseStarted:
    """`name` is "bootstrap", "propose", "search", "retrieval" or "test"."""

    name: str


@dataclass(frozen=True)
class SearchStarted:
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Spent:
    """Sent a few times a second while calls are in flight."""

    metric_calls: int
    usage: Usage


@dataclass(frozen=True)
class RungScored:
    """A batch of trials is complete. `estimate` is a model's view of the leader's score, if the method has one."""

    steps: tuple[Step, ...]
    metric_calls: int
    leader: Candidate
    measured: Measurement | None
    estimate: float | None


Event = PhaseStarted | SearchStarted | Spent | RungScored

# A callback that returns True stops the search.
Callback = Callable[[Event], object]


def validate_callbacks(callbacks: object) -> Sequence[Callback]:
    if callbacks is None:
        return ()
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions of an event, got {callbacks!r}.")
    return callbacks
