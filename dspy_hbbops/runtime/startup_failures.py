"""The failures that precede a run's first success. They are accepted without evidence, and rechecked afterward."""

import math
from collections import deque

from dspy_hbbops.core.errors import ServiceError
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.symptom import Symptom

# No failure is accepted before this many attempts have failed, because fewer can be chance.
MIN_FAILED_ATTEMPTS = 4
# An LM that fails at random, at any rate, gives 4 failures and then 4 successes with a probability below 0.004.
RECHECK_COUNT = 4


class StartupFailures:
    """Each of `recheck_jobs` is repeated until it fails. RECHECK_COUNT successes of one job show an outage."""

    def __init__(self) -> None:
        self.recheck_jobs: deque[Job] = deque()
        self._unchecked_jobs: list[Job] = []
        self._rechecked_keys: list[JobKey] = []
        self._first_failure_time = math.inf
        self._success_count = 0
        self._message = ""

    @property
    def unconfirmed_keys(self) -> list[JobKey]:
        return [*self._rechecked_keys, *(job.key for job in self._unchecked_jobs)]

    @property
    def has_unchecked_jobs(self) -> bool:
        return bool(self._unchecked_jobs)

    def add_failure(self, job: Job, symptom: Symptom, failure_time: float) -> None:
        self._unchecked_jobs.append(job)
        self._first_failure_time = min(self._first_failure_time, failure_time)
        self._message = symptom.message

    def add_success(self, start_time: float) -> None:
        """Start the recheck, unless this job began before the failures and so does not show that they have ended."""
        if (jobs := self._unchecked_jobs) and start_time > self._first_failure_time:
            self._unchecked_jobs = []
            self._rechecked_keys += [job.key for job in jobs]
            # Either end of an outage can coincide with a prompt or an example that always fails.
            self.recheck_jobs.extend(dict.fromkeys((jobs[0], jobs[-1])))

    def add_recheck_failure(self) -> None:
        self.recheck_jobs.popleft()
        self._success_count = 0
        if not self.recheck_jobs:
            self._rechecked_keys = []

    def add_recheck_success(self) -> None:
        """Raises ServiceError on an outage: the method has seen its failures, so only a replay can undo them."""
        self._success_count += 1
        if self._success_count >= RECHECK_COUNT:
            raise ServiceError(
                f"The first {len(self._rechecked_keys)} calls failed and now succeed, so a service was down. "
                f"Their outcomes were discarded. The last error: {self._message}"
            )
