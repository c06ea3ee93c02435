"""What a search has found so far, and why it ended."""

from dataclasses import dataclass, field
from enum import StrEnum

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import RungScored, Step
from dspy_hbbops.core.history import History
from dspy_hbbops.core.space import SearchSpace


class StopReason(StrEnum):
    """The values are the text of `Result.stop_reason`."""

    BUDGET_SPENT = "the budget is spent"
    CONVERGED = "stopped early: more calls are very unlikely to change the answer by a margin that matters"
    POOL_EXHAUSTED = "every prompt has been scored on every example"
    LAST_ROUND_DONE = "the last round is done"
    TABLE_COMPLETE = "the table is complete"
    MAX_METRIC_CALLS = "stopped by max_metric_calls"
    MAX_COST = "stopped by max_cost"
    MAX_SECONDS = "stopped by max_seconds"
    CALLBACK = "stopped by a callback"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Choice:
    """The winner if the search ended now.

    Attributes:
        candidate: The winner.
        estimate: A model's estimate of its score, never a measurement.
        gain_probability: A model's probability that it is better than the original.
    """

    candidate: Candidate
    estimate: float | None = None
    gain_probability: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "candidate", Candidate(self.candidate))


@dataclass
class SearchState:
    """It is valid at every moment, so an interrupted run has one too.

    Attributes:
        n_examples: The number of validation examples that the search may use.
        history: The evaluations on validation examples.
        training_history: The evaluations on training examples, which only a growing search makes.
        stop_detail: Text that follows `stop_reason` in a report.
    """

    space: SearchSpace
    n_examples: int
    history: History = field(default_factory=History)
    training_history: History = field(default_factory=History)
    steps: list[Step] = field(default_factory=list)
    rungs: list[RungScored] = field(default_factory=list)
    choice: Choice | None = None
    stop_reason: StopReason = StopReason.BUDGET_SPENT
    stop_detail: str = ""

    @property
    def winner(self) -> Candidate:
        """The method's choice, or before it has one the original or the first candidate."""
        if self.choice is not None:
            return self.choice.candidate
        if self.space.original is not None:
            return self.space.original
        return self.space.allowed[0] if self.space.allowed else Candidate(0 for _ in self.space.shape)
