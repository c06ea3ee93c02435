"""Whether a service works, judged from the recent results of the jobs that depend on it."""

import math
import time
from collections import deque

from dspy_hbbops.core.errors import ServiceError
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind

CONTROL_JOB_COUNT = 3
# During an outage, the delay before the next call is this fraction of the outage's duration, within these bounds.
OUTAGE_DELAY_FRACTION = 0.2
MIN_OUTAGE_DELAY_SECONDS = 0.02
MAX_OUTAGE_DELAY_SECONDS = 8.0
MAX_OUTAGE_TIMEOUTS = 2
# A service that has never worked and reports no transient error is more likely misconfigured than down.
MAX_STARTUP_OUTAGE_SECONDS = 5.0
# After this many failures of streaks have recurred in a row, an outage needs a failed test call as evidence.
MAX_FALSE_ALARMS = 4


class ServiceHealth:
    """All times are on the clock of `time.perf_counter`.

    Attributes:
        control_jobs: The latest jobs that succeeded.
        witness_start_time: The latest start of a job that succeeded.
        success_time: The latest end of a job that succeeded.
        false_alarm_count: The failures in a row that were retried only because of a streak, and recurred.
        next_call_time: No call that tests the service may start earlier.
    """

    def __init__(self, outage_seconds: float) -> None:
        self.control_jobs: deque[Job] = deque(maxlen=CONTROL_JOB_COUNT)
        self.is_down = False
        self.witness_start_time = -math.inf
        self.success_time = -math.inf
        self.false_alarm_count = 0
        self.next_call_time = 0.0
        self._outage_seconds = outage_seconds
        self._choice_count = 0
        self._streak_length = 0
        self._streak_start_time = 0.0
        self._timeout_count = 0
        self._has_failed_test = False
        self._streak_end_time = -math.inf
        self._outage_end_time = -math.inf

    def choose_control_job(self) -> Job | None:
        """Return None if a new job should test the service instead.

        The control jobs of a resumed run come from the journal, and may have met errors that the program caught.
        """
        self._choice_count += 1
        if self.success_time == -math.inf and self._choice_count % (CONTROL_JOB_COUNT + 1) == 0:
            return None
        self.control_jobs.rotate()
        return self.control_jobs[0]

    def overlaps_outage(self, start_time: float) -> bool:
        """Return whether an outage may have ended after `start_time`, or may still last."""
        end_time = self._streak_end_time if self.false_alarm_count < MAX_FALSE_ALARMS else self._outage_end_time
        return self.is_down or start_time < end_time

    def add_success(self, start_time: float) -> None:
        self.witness_start_time = max(self.witness_start_time, start_time)
        self.success_time = time.perf_counter()
        if self.is_down:
            self._streak_end_time = self.success_time
        if self._has_failed_test:
            self._outage_end_time = self.success_time
        self._has_failed_test = False
        self.is_down = False
        self.next_call_time = 0.0
        self._streak_length = 0
        self._timeout_count = 0

    def add_failure(self, symptom: Symptom, outage_streak_length: int) -> None:
        """Record a failure that may be the candidate's. `outage_streak_length` of them in a row are an outage."""
        now = time.perf_counter()
        if not self._streak_length:
            self._streak_start_time = now
        self._streak_length += 1
        if self._streak_length >= outage_streak_length:
            self.is_down = True
        self.next_call_time = max(self.next_call_time, now + symptom.retry_after)

    def add_outage_failure(self, symptom: Symptom, cause: BaseException | None) -> None:
        """Record the failure of a call that tested the service. Raises ServiceError if the outage is too long."""
        was_down = self.is_down
        self.add_failure(symptom, outage_streak_length=1)
        self._has_failed_test = True
        if symptom.kind is SymptomKind.CALL_TIMEOUT:
            self._timeout_count += 1
        now = time.perf_counter()
        duration = now - self._streak_start_time
        max_duration = self._outage_seconds
        if not self.control_jobs and symptom.kind < SymptomKind.CALL_TIMEOUT and math.isfinite(max_duration):
            max_duration = min(max_duration, MAX_STARTUP_OUTAGE_SECONDS)
        is_hanging = self._timeout_count >= MAX_OUTAGE_TIMEOUTS and math.isfinite(max_duration)
        if is_hanging or (was_down and duration > max_duration):
            evidence = "a call that had worked before fails too" if self.control_jobs else "no call has worked"
            raise ServiceError(
                f"The service keeps failing: after {duration:.3g} s (outage_seconds={self._outage_seconds:g}), "
                f"{evidence}. No failed call was scored. The last error: {symptom.message}",
                cause,
            )
        delay = max(OUTAGE_DELAY_FRACTION * duration, MIN_OUTAGE_DELAY_SECONDS)
        delay = min(delay, MAX_OUTAGE_DELAY_SECONDS, max_duration / 4)
        self.next_call_time = max(self.next_call_time, now + delay)
