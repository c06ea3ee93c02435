"""Stopping a run in which the program or the metric never gives a score."""

from dspy_hbbops.core.errors import ScoringError
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Failure, Outcome

# Exceptions in users' code indicate a bug, while a weak prompt may give unparsable answers for a long time.
MAX_STARTUP_EXCEPTIONS = 20
MAX_STARTUP_FAILURES = 400
# A few prompts that never work say nothing about the others.
MIN_FAILED_PROMPTS = 5


class FailureMonitor:
    """Counts the failures that precede the student's first score."""

    def __init__(self) -> None:
        self.consecutive_failure_keys: list[JobKey] = []
        self.has_score = False
        self.pool_size = MIN_FAILED_PROMPTS
        self._exception_count = 0

    def add_outcome(self, key: JobKey, outcome: Outcome) -> ScoringError | None:
        """Return the error to stop with, if any. The `consecutive_failure_keys` must then be discarded."""
        if self.has_score:
            return None
        failure = outcome.failure
        if failure is None:
            # A teacher that works says nothing about the student.
            self.has_score = key.kind is not JobKind.BOOTSTRAP
            self.consecutive_failure_keys = []
            self._exception_count = 0
            return None
        self.consecutive_failure_keys.append(key)
        if failure.kind != "answer":
            self._exception_count += 1
        if not self._exceeds_startup_failure_limit():
            return None
        return create_scoring_error(failure, len(self.consecutive_failure_keys))

    def _exceeds_startup_failure_limit(self) -> bool:
        keys = self.consecutive_failure_keys
        if self._exception_count < MAX_STARTUP_EXCEPTIONS and len(keys) < MAX_STARTUP_FAILURES:
            return False
        return len({key.prompt_id for key in keys}) >= min(MIN_FAILED_PROMPTS, self.pool_size)


def create_scoring_error(failure: Failure, call_count: int) -> ScoringError:
    stage = "metric" if failure.kind == "metric" else "program"
    return ScoringError(
        f"None of the first {call_count} calls gave a score. "
        f"The {stage} failed on the example {failure.example}: {failure.message}"
    )
