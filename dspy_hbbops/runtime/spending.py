"""Enforcing max_cost and max_seconds before each job and each LM call."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.core.outcome import NO_USAGE, Usage
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.runtime.job import Execution


class SpendingLimits:
    """Projects the cost of a job from the costs of the paid jobs of its kind."""

    def __init__(self, budget: Budget) -> None:
        self.is_active = budget.max_cost is not None or budget.max_seconds is not None
        self._budget = budget
        self._paid_job_counts: Counter[JobKind] = Counter()
        self._paid_job_costs: defaultdict[JobKind, float] = defaultdict(float)
        self._max_job_costs: defaultdict[JobKind, float] = defaultdict(float)

    def add_job_usage(self, kind: JobKind, usage: Usage) -> None:
        if usage.lm_calls:
            self._paid_job_counts[kind] += 1
            self._paid_job_costs[kind] += usage.cost
            self._max_job_costs[kind] = max(self._max_job_costs[kind], usage.cost)

    def get_remaining_cost(self) -> float:
        """Return the remaining dollars, without the usage of jobs that have no outcome yet."""
        budget = self._budget
        if budget.max_cost is None:
            return math.inf
        return budget.max_cost - budget.usage.cost

    def get_remaining_seconds(self) -> float:
        budget = self._budget
        if budget.max_seconds is None:
            return math.inf
        return budget.max_seconds - budget.seconds

    def get_exceeded_limit(self, pending_cost: float) -> StopReason | None:
        """`pending_cost` is what the jobs without an outcome have spent so far."""
        if pending_cost >= self.get_remaining_cost():
            return StopReason.MAX_COST
        return StopReason.MAX_SECONDS if self.get_remaining_seconds() <= 0 else None

    def can_afford_job(self, kind: JobKind, running: Collection[Execution]) -> bool:
        """Return whether one more job is likely to fit max_cost after the running jobs have finished."""
        remaining_cost = self.get_remaining_cost()
        if math.isinf(remaining_cost):
            return True
        running_kinds = [execution.job.key.kind for execution in running]
        if not self._paid_job_counts[kind]:
            # The first job shows the price, or that the price is unknown.
            return not running or (bool(self._paid_job_counts) and kind not in running_kinds)
        # Expensive jobs tend to be slow, so the running ones are no sample of the mean.
        running_cost = sum(self._max_job_costs[running_kind] for running_kind in running_kinds)
        return self._get_mean_job_cost(kind) + running_cost <= remaining_cost

    def estimate_usage(self, lm_call_count: int) -> Usage:
        """Return the usage to count for LM calls whose replies will not be awaited. They get the mean price."""
        usage = self._budget.usage
        if lm_call_count <= 0:
            return NO_USAGE
        if usage.unpriced_calls or not usage.lm_calls:
            return Usage(lm_calls=lm_call_count, unpriced_calls=lm_call_count)
        return Usage(lm_calls=lm_call_count, cost=lm_call_count * usage.cost / usage.lm_calls)

    def _get_mean_job_cost(self, kind: JobKind) -> float:
        return self._paid_job_costs[kind] / max(1, self._paid_job_counts[kind])
