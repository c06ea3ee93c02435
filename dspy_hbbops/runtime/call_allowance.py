"""Converting the limits on calls, cost and time into a number of evaluations that a method may still ask for."""

import math

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.runtime.failure_statistics import get_confirmation_reserve

# Projections are approximate, so they aim below max_cost and max_seconds, which leaves room for the last measurement.
LIMIT_FRACTION = 0.95
# Later phases get at most this fraction of the calls that max_cost or max_seconds allows.
MAX_RESERVED_FRACTION = 0.5


class CallAllowance:
    """Counts calls in the order in which the method sees them, so that only `max_seconds` depends on timing.

    Attributes:
        reserved_calls: Metric calls that are withheld for a later phase.
        test_calls: Calls that are withheld from `max_cost` and `max_seconds` only.
    """

    def __init__(self, budget: Budget, reserved_calls: int = 0, test_calls: int = 0) -> None:
        self.reserved_calls = reserved_calls
        self.test_calls = test_calls
        self.requested_count = 0
        self.completed_count = 0
        self._budget = budget
        self._metric_failure_count = 0
        self._evaluation_cost = 0.0
        self._generation_cost = 0.0
        self._start_seconds = budget.seconds
        self._start_calls = budget.calls

    @property
    def max_calls(self) -> int:
        return self._budget.max_calls - self.reserved_calls

    def add_outcome(self, kind: JobKind, outcome: Outcome) -> None:
        if outcome.failure is not None and outcome.failure.kind == "metric":
            self._metric_failure_count += 1
        if kind.is_budgeted:
            self.completed_count += 1
            self._evaluation_cost += outcome.usage.cost
        else:
            self._generation_cost += outcome.usage.cost

    def get_remaining_calls(self) -> int:
        return max(0, math.floor(min(self._project_remaining_calls().values())))

    def get_binding_limit(self) -> StopReason:
        projections = self._project_remaining_calls()
        return min(projections, key=projections.__getitem__)

    def _project_remaining_calls(self) -> dict[StopReason, float]:
        budget = self._budget
        unrequested_calls = self.max_calls - self.requested_count
        confirmation_calls = get_confirmation_reserve(self._metric_failure_count, budget.max_calls)
        projections: dict[StopReason, float] = {StopReason.BUDGET_SPENT: unrequested_calls - confirmation_calls}
        if budget.max_cost is not None and self._evaluation_cost > 0:
            available_cost = LIMIT_FRACTION * budget.max_cost - self._generation_cost
            affordable_calls = available_cost * self.completed_count / self._evaluation_cost
            projections[StopReason.MAX_COST] = self._subtract_reserves(affordable_calls) - self.requested_count
        elapsed_seconds = budget.seconds - self._start_seconds
        call_count = budget.calls - self._start_calls
        # The first calls wait for imports and model loading, so they say little about the rate.
        if budget.max_seconds is not None and call_count and elapsed_seconds > budget.max_seconds / 4:
            remaining_seconds = LIMIT_FRACTION * budget.max_seconds - budget.seconds
            affordable_calls = call_count + remaining_seconds * call_count / elapsed_seconds
            in_flight_count = max(0, self.requested_count - budget.calls)
            remaining_calls = self._subtract_reserves(affordable_calls) - call_count - in_flight_count
            projections[StopReason.MAX_SECONDS] = remaining_calls
        return projections

    def _subtract_reserves(self, affordable_calls: float) -> float:
        return affordable_calls - min(self.reserved_calls + self.test_calls, MAX_RESERVED_FRACTION * affordable_calls)
