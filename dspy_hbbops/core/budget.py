"""Limits on calls, cost and time, and what has been spent against them."""

import time
from dataclasses import dataclass, field

from dspy_hbbops.core.inputs import validate_integer, validate_positive
from dspy_hbbops.core.outcome import NO_USAGE, Usage
from dspy_hbbops.core.search_state import StopReason

MAX_METRIC_CALLS = 1_000_000
MAX_EXAMPLES = 100_000
# On fewer, the standard error of an accuracy exceeds six points.
MIN_FINAL_EXAMPLES = 60


def get_baseline_size(n_examples: int, max_calls: int) -> int:
    """Return the number of random examples on which the original is measured before the search."""
    return min(n_examples, max_calls // 4 or 1, max(10, min(max_calls // 16, 300)))


def get_final_sample_size(n_examples: int, max_calls: int) -> int:
    """Return the minimum number of random examples on which the winner is measured."""
    return max(get_baseline_size(n_examples, max_calls), min(n_examples, max_calls // 4, MIN_FINAL_EXAMPLES))


@dataclass
class Budget:
    """`calls` and `usage` accumulate over resumes. Time counts from `start_time`."""

    max_calls: int
    max_cost: float | None = None
    max_seconds: float | None = None
    calls: int = 0
    usage: Usage = NO_USAGE
    start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.max_calls = validate_integer("max_metric_calls", self.max_calls, minimum=1, maximum=MAX_METRIC_CALLS)
        self.max_cost = validate_positive("max_cost", self.max_cost)
        self.max_seconds = validate_positive("max_seconds", self.max_seconds)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_exceeded_limit(self) -> StopReason | None:
        """Return the limit that forbids a new call, if any. `max_calls` is enforced when jobs are submitted."""
        if self.max_cost is not None and self.usage.cost >= self.max_cost:
            return StopReason.MAX_COST
        if self.max_seconds is not None and self.seconds >= self.max_seconds:
            return StopReason.MAX_SECONDS
        return None
