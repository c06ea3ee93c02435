"""Deciding by evidence whether an error belongs to a candidate or to a service. This is the only retry loop.

suspect: A job whose last attempt met an error. Its outcome is withheld from the method and the journal.
witness: A success that began after a suspect failed, which shows that the service worked in between.
control call: A repeat of a job that has succeeded. It supplies a witness when no other job does.

A suspect is retried after each witness. A success replaces its outcome, and enough failures confirm it.
A success needs no evidence, so a retry that is likely to succeed is made in place of a control call.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dspy_hbbops.core.errors import ServiceError
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.runtime.failure_statistics import MAX_RETRY_COUNT, FailureStatistics
from dspy_hbbops.runtime.job import Execution, Job, Purpose
from dspy_hbbops.runtime.service_health import ServiceHealth
from dspy_hbbops.runtime.startup_failures import MIN_FAILED_ATTEMPTS, StartupFailures
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind

# Each of these kinds may use its own LM. All other kinds run the student.
SEPARATE_SERVICE_KINDS = (JobKind.BOOTSTRAP, JobKind.PROPOSAL, JobKind.REWRITE)
MAX_CONCURRENT_RETRIES = 2
FIRST_RETRY_DELAY_SECONDS = 0.125
MAX_RETRY_DELAY_SECONDS = 4.0
# Before any success there is no evidence to wait for, so this many suspects are accepted and rechecked later.
MAX_STARTUP_SUSPECTS = 20


class OutcomeListener(Protocol):
    def accept_outcome(self, job: Job, outcome: Outcome) -> None: ...

    def add_failed_usage(self, usage: Usage) -> None:
        """Count the usage of an attempt that yields no outcome."""


class ScheduledJob(NamedTuple):
    job: Job
    purpose: Purpose
    bypasses_cache: bool = False


@dataclass(eq=False)
class _Suspect:
    job: Job
    outcome: Outcome
    symptom: Symptom
    first_start_time: float
    failure_time: float = 0.0
    retry_time: float = 0.0
    failed_attempt_count: int = 0
    witnessed_retry_count: int = 0
    is_running: bool = False
    is_retry_witnessed: bool = False


class FailureConfirmation:
    """Chooses the next job to run and judges each result. The worker pool calls it with its lock held."""

    def __init__(self, listener: OutcomeListener, outage_seconds: float | None) -> None:
        self.statistics = FailureStatistics()
        self._listener = listener
        self._outage_seconds = math.inf if outage_seconds is None else outage_seconds
        student_service = ServiceHealth(self._outage_seconds)
        self._services = dict.fromkeys(JobKind, student_service)
        self._services |= {kind: ServiceHealth(self._outage_seconds) for kind in SEPARATE_SERVICE_KINDS}
        self._suspects: dict[JobKey, _Suspect] = {}
        self.startup_failures = StartupFailures()
        self.has_success = False

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def withheld_cost(self) -> float:
        return sum(suspect.outcome.usage.cost for suspect in list(self._suspects.values()))

    def add_control_job(self, job: Job) -> None:
        """Register a job that is known to have succeeded."""
        self._services[job.key.kind].control_jobs.append(job)
        self.has_success = True

    def discard_suspects(self) -> list[Job]:
        """Drop the suspects that are not running, count their usage, and return their jobs."""
        suspects = self._get_waiting_suspects()
        for suspect in suspects:
            del self._suspects[suspect.job.key]
            self._listener.add_failed_usage(suspect.outcome.usage)
        return [suspect.job for suspect in suspects]

    def choose_job(
        self, queue: deque[Job], running: Collection[Execution], is_awaited: Callable[[], bool]
    ) -> ScheduledJob | None:
        """Return the job to start now, if any. `is_awaited` says whether the caller is blocked on a result."""
        recheck_jobs = self.startup_failures.recheck_jobs
        if recheck_jobs and not any(execution.purpose is Purpose.RECHECK for execution in running):
            return ScheduledJob(recheck_jobs[0], Purpose.RECHECK, bypasses_cache=True)
        if not self._suspects:
            return ScheduledJob(queue.popleft(), Purpose.FIRST_ATTEMPT) if queue else None
        suspects = self._get_waiting_suspects()
        for suspect in suspects:
            if self._is_retry_due(suspect):
                return self._schedule_retry(suspect, is_witnessed=True)
        outage_suspects = [suspect for suspect in self._suspects.values() if self._get_service(suspect).is_down]
        if queue and not outage_suspects:
            return ScheduledJob(queue.popleft(), Purpose.FIRST_ATTEMPT)
        # Until the caller blocks, it may submit jobs that serve as witnesses at no extra cost.
        if not is_awaited():
            return None
        for suspect in outage_suspects or suspects:
            if self._is_routine(suspect):
                continue
            if self._needs_witness(suspect, running) and (job := self._choose_witness_job(suspect, queue, running)):
                return job
        return None

    def accept_without_witness(self, running: Collection[Execution]) -> None:
        """Accept the suspects that do not justify a control call. Call it when the caller is blocked."""
        if not self.has_success and not running and not self._needs_startup_retry():
            self._accept_startup_failures()
        for suspect in self._get_waiting_suspects():
            if self._is_routine(suspect) and self._needs_witness(suspect, running):
                self._accept_failure(suspect)

    def get_wait_seconds(self) -> float:
        """Return the time until the next delayed call."""
        now = time.perf_counter()
        suspects = self._suspects.values()
        due_times = [suspect.retry_time for suspect in suspects]
        due_times += [self._get_service(suspect).next_call_time for suspect in suspects]
        return min((due_time - now for due_time in due_times if due_time > now), default=math.inf)

    def add_success(self, execution: Execution, outcome: Outcome) -> None:
        job = execution.job
        self._record_service_success(execution, outcome)
        if execution.purpose in (Purpose.CONTROL, Purpose.RECHECK):
            self._listener.add_failed_usage(outcome.usage)
            if execution.purpose is Purpose.RECHECK:
                self.startup_failures.add_recheck_success()
        else:
            if suspect := self._suspects.pop(job.key, None):
                self._record_recovery(suspect)
            self.statistics.add_success(job.key)
            self.add_control_job(job)
            self._listener.accept_outcome(job, outcome)
            self.startup_failures.add_success(execution.start_time)
        self._accept_predicted_failures()

    def add_failure(
        self, execution: Execution, outcome: Outcome, symptom: Symptom, cause: BaseException | None
    ) -> None:
        """Raises ServiceError if the error is fatal or the outage has lasted too long."""
        job = execution.job
        if symptom.kind is SymptomKind.FATAL_ERROR:
            self.add_cancellation(execution, outcome.usage)
            raise ServiceError(f"The service refused a call: {symptom.message}", cause)
        if execution.purpose is Purpose.RECHECK:
            self._listener.add_failed_usage(outcome.usage)
            self.startup_failures.add_recheck_failure()
        elif execution.purpose is Purpose.CONTROL:
            self._listener.add_failed_usage(outcome.usage)
            self._services[job.key.kind].add_outage_failure(symptom, cause)
        elif self._is_conclusive(job.key, symptom):
            if suspect := self._suspects.pop(job.key, None):
                self._listener.add_failed_usage(suspect.outcome.usage)
            self.statistics.add_failure(job.key, symptom.signature)
            self._listener.accept_outcome(job, outcome)
        else:
            self._review_suspect(self._update_suspect(execution, outcome, symptom), execution, cause)

    def add_cancellation(self, execution: Execution, usage: Usage) -> None:
        """Record an execution that gave no evidence."""
        self._listener.add_failed_usage(usage)
        if execution.purpose is Purpose.RETRY:
            self._suspects[execution.job.key].is_running = False
        elif execution.purpose is Purpose.RECHECK:
            self.startup_failures.recheck_jobs.clear()

    def _get_waiting_suspects(self) -> list[_Suspect]:
        return [suspect for suspect in self._suspects.values() if not suspect.is_running]

    def _get_service(self, suspect: _Suspect) -> ServiceHealth:
        """Return the service whose successes are witnesses for `suspect`."""
        service = self._services[suspect.job.key.kind]
        if service.control_jobs or suspect.symptom.kind.suggests_service:
            return service
        # A weak student may never work, and weaker evidence is better than none.
        return next((other for other in self._services.values() if other.control_jobs), service)

    def _is_conclusive(self, key: JobKey, symptom: Symptom) -> bool:
        if symptom.kind is SymptomKind.CONTEXT_OVERFLOW:
            return True
        # The reflection LM has replied, and a retry would exceed max_reflection_calls.
        if key.kind is JobKind.REWRITE and not symptom.kind.suggests_service:
            return True
        return self.has_success and self.statistics.is_expected(key, symptom)

    def _overlaps_outage(self, suspect: _Suspect) -> bool:
        return self._get_service(suspect).overlaps_outage(suspect.first_start_time)

    def _is_routine(self, suspect: _Suspect) -> bool:
        return self.statistics.is_common(suspect.symptom) and not self._overlaps_outage(suspect)

    def _has_witness(self, suspect: _Suspect) -> bool:
        service = self._get_service(suspect)
        return not service.is_down and service.witness_start_time > suspect.failure_time

    def _needs_witness(self, suspect: _Suspect, running: Collection[Execution]) -> bool:
        """Return whether `suspect` has no witness, and no running job can become one."""
        service = self._get_service(suspect)
        return not self._has_witness(suspect) and not any(
            self._services[execution.job.key.kind] is service and execution.start_time > suspect.failure_time
            for execution in running
        )

    def _is_likely_to_recover(self, suspect: _Suspect) -> bool:
        """A timeout is excluded, because its retry can take call_timeout again and a control call is quick."""
        kind = suspect.symptom.kind
        is_first_service_error = suspect.failed_attempt_count == 1 and kind.suggests_service
        return (
            is_first_service_error and kind is not SymptomKind.CALL_TIMEOUT and not self._get_service(suspect).is_down
        )

    def _needs_startup_retry(self) -> bool:
        if self.has_success or self.startup_failures.has_unchecked_jobs:
            return False
        return sum(suspect.failed_attempt_count for suspect in self._suspects.values()) < MIN_FAILED_ATTEMPTS

    def _is_retry_due(self, suspect: _Suspect) -> bool:
        if time.perf_counter() < suspect.retry_time or not self._has_witness(suspect):
            return False
        symptom = suspect.symptom
        if symptom.kind.suggests_service or self.statistics.has_recovered(symptom):
            return True
        # The first retries may make the others unnecessary.
        running_suspects = [other for other in self._suspects.values() if other.is_running]
        return len(running_suspects) < MAX_CONCURRENT_RETRIES

    def _schedule_retry(self, suspect: _Suspect, is_witnessed: bool) -> ScheduledJob:
        suspect.is_running = True
        suspect.is_retry_witnessed = is_witnessed
        # For other errors the cached reply is valid, makes the retry free, and excludes sampling as the difference.
        is_bad_reply = suspect.symptom.kind in (SymptomKind.UNPARSABLE_REPLY, SymptomKind.EMPTY_REPLY)
        return ScheduledJob(suspect.job, Purpose.RETRY, bypasses_cache=is_bad_reply)

    def _choose_witness_job(
        self, suspect: _Suspect, queue: deque[Job], running: Collection[Execution]
    ) -> ScheduledJob | None:
        service = self._get_service(suspect)
        if time.perf_counter() < service.next_call_time:
            return None
        if service.control_jobs:
            if self._is_likely_to_recover(suspect):
                is_due = time.perf_counter() >= suspect.retry_time
                return self._schedule_retry(suspect, is_witnessed=False) if is_due else None
            if control_job := service.choose_control_job():
                return ScheduledJob(control_job, Purpose.CONTROL, bypasses_cache=True)
        # Nothing is known to work. A new job is the best test, because the suspects may all be bad.
        for job in queue:
            if self._services[job.key.kind] is service:
                queue.remove(job)
                return ScheduledJob(job, Purpose.FIRST_ATTEMPT)
        suspects = [other for other in self._suspects.values() if self._get_service(other) is service]
        needs_retry = suspect.symptom.kind.suggests_service or (not running and self._needs_startup_retry())
        if not needs_retry or any(other.is_running for other in suspects):
            return None
        return self._schedule_retry(min(suspects, key=lambda other: other.failure_time), is_witnessed=False)

    def _update_suspect(self, execution: Execution, outcome: Outcome, symptom: Symptom) -> _Suspect:
        job = execution.job
        now = time.perf_counter()
        if suspect := self._suspects.get(job.key):
            self._listener.add_failed_usage(suspect.outcome.usage)
            # Another kind of error does not confirm the last one. The bound ends the retries of a job that alternates.
            if symptom.kind is not suspect.symptom.kind and suspect.failed_attempt_count < MAX_RETRY_COUNT:
                suspect.is_retry_witnessed = False
            suspect.outcome = outcome
            suspect.symptom = symptom
        else:
            suspect = _Suspect(job, outcome, symptom, first_start_time=execution.start_time)
            self._suspects[job.key] = suspect
        suspect.is_running = False
        suspect.failure_time = now
        suspect.failed_attempt_count += 1
        delay = 0.0
        if symptom.kind.suggests_service:
            delay = FIRST_RETRY_DELAY_SECONDS * 2**suspect.witnessed_retry_count
            delay = min(delay, MAX_RETRY_DELAY_SECONDS, self._outage_seconds / 8)
        suspect.retry_time = now + max(delay, symptom.retry_after)
        return suspect

    def _review_suspect(self, suspect: _Suspect, execution: Execution, cause: BaseException | None) -> None:
        symptom = suspect.symptom
        service = self._get_service(suspect)
        if suspect.is_retry_witnessed:
            suspect.witnessed_retry_count += 1
            if suspect.witnessed_retry_count >= self.statistics.get_required_retries(symptom):
                if self.statistics.is_common(symptom) and self._overlaps_outage(suspect):
                    service.false_alarm_count += 1
                self.statistics.add_confirmation(symptom.signature)
                self._accept_failure(suspect)
                self._accept_predicted_failures()
        elif not service.control_jobs and not symptom.kind.suggests_service:
            if self.startup_failures.has_unchecked_jobs or len(self._suspects) >= MAX_STARTUP_SUSPECTS:
                self._accept_startup_failures()
        elif not service.control_jobs and (execution.purpose is Purpose.RETRY or service.is_down):
            service.add_outage_failure(symptom, cause)
        else:
            service.add_failure(symptom, self.statistics.get_outage_streak_length())

    def _record_service_success(self, execution: Execution, outcome: Outcome) -> None:
        attempt = execution.attempt
        has_cache_hit = attempt.started_lm_calls > outcome.usage.lm_calls and not attempt.bypasses_cache
        if has_cache_hit and any(suspect.symptom.kind.suggests_service for suspect in self._suspects.values()):
            return  # The service was not reached.
        self._services[execution.job.key.kind].add_success(execution.start_time)

    def _record_recovery(self, suspect: _Suspect) -> None:
        symptom = suspect.symptom
        self._listener.add_failed_usage(suspect.outcome.usage)
        depends_on_reply = symptom.kind <= SymptomKind.DATA_ERROR and suspect.outcome.usage.lm_calls > 0
        if depends_on_reply and not self._overlaps_outage(suspect):
            # An LM that samples fails at random. Retrying every such failure would hide a weak prompt.
            self.statistics.add_random_failure(symptom.signature, suspect.first_start_time)
        else:
            self._get_service(suspect).false_alarm_count = 0
            self.statistics.add_recovery(symptom, suspect.failed_attempt_count)

    def _accept_failure(self, suspect: _Suspect) -> None:
        del self._suspects[suspect.job.key]
        self.statistics.add_failure(suspect.job.key, suspect.symptom.signature)
        self._listener.accept_outcome(suspect.job, suspect.outcome)

    def _accept_predicted_failures(self) -> None:
        for suspect in self._get_waiting_suspects():
            has_streak_ended = self._get_service(suspect).success_time > suspect.failure_time
            is_expected = self.statistics.is_expected(suspect.job.key, suspect.symptom)
            if is_expected or (has_streak_ended and self._is_routine(suspect)):
                self._accept_failure(suspect)

    def _accept_startup_failures(self) -> None:
        """Accept failures without evidence, because the method must go on to find a prompt that works."""
        suspects = self._get_waiting_suspects()
        if any(suspect.symptom.kind.suggests_service for suspect in suspects):
            return
        for suspect in suspects:
            del self._suspects[suspect.job.key]
            self.startup_failures.add_failure(suspect.job, suspect.symptom, suspect.failure_time)
            self._listener.accept_outcome(suspect.job, suspect.outcome)
