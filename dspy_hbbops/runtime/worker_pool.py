"""Running jobs concurrently, with timeouts, limits, and a concurrency that falls when a service is overloaded."""

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from dspy_hbbops.core.outcome import NO_USAGE, Outcome
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.runtime.attempt import Attempt, JobCancelled, current_attempt
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.confirmation import FailureConfirmation, OutcomeListener
from dspy_hbbops.runtime.failures import ServiceFailure, create_service_failure
from dspy_hbbops.runtime.job import Execution, Job, Purpose
from dspy_hbbops.runtime.remote import RemoteLimits, run_on_executor
from dspy_hbbops.runtime.spending import SpendingLimits
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind

WORKER_THREAD_NAME = "dspy-hbbops-worker"
# When a run ends, running jobs may start LM calls for the first period, and replies are awaited for the second.
JOB_GRACE_SECONDS = 2.0
REPLY_GRACE_SECONDS = 3.0
# The two periods end at most this long after max_seconds.
DEADLINE_GRACE_SECONDS = 0.5


class PoolListener(OutcomeListener, Protocol):
    def commit_outcomes(self) -> None:
        """Store the accepted outcomes. It is the only method that is called without the pool's lock."""


class _Result(NamedTuple):
    """`outcome` is None if the job was cancelled, or raised `error`, which ends the run."""

    outcome: Outcome | None = None
    error: BaseException | None = None
    cause: BaseException | None = None


class WorkerPool:
    """Threads that take jobs from one queue, so that calls go on while the calling thread fits a model.

    They are daemons, unlike a ThreadPoolExecutor's, because a hung call must not keep the interpreter from exiting.
    A thread without a job waits for one until `stop`, because starting a thread blocks the search while others hold the
    GIL. `condition` guards all state.
    """

    def __init__(
        self, concurrency: Concurrency, limits: SpendingLimits, listener: PoolListener, uses_calling_thread: bool
    ) -> None:
        self.condition = threading.Condition()
        self.error: BaseException | None = None
        self.confirmation = FailureConfirmation(listener, concurrency.outage_seconds)
        self.is_stop_requested = False
        self._concurrency = concurrency
        self._limits = limits
        self._listener = listener
        self._uses_calling_thread = uses_calling_thread
        self._queue: deque[Job] = deque()
        self._running: set[Execution] = set()
        self._abandoned: set[Execution] = set()
        self._max_running = float(concurrency.threads or 1)
        self._slowdown_time = 0.0
        self._is_stopping = False
        self._idle_count = 0
        self._assignments: queue.SimpleQueue[Execution | None] = queue.SimpleQueue()
        self._context = contextvars.copy_context()
        self._is_ready: Callable[[], bool] | None = None

    def submit(self, jobs: list[Job], first: bool) -> None:
        with self.condition:
            if first:
                self._queue.extendleft(reversed(jobs))
            else:
                self._queue.extend(jobs)
            self._start_threads()

    def discard_waiting_jobs(self) -> list[Job]:
        """Remove and return the jobs that wait for a first attempt or a retry."""
        with self.condition:
            jobs = [*self._queue, *self.confirmation.discard_suspects()]
            self._queue.clear()
            return jobs

    def get_stop_reason(self) -> StopReason | None:
        """Return the reason why no job may start, if any."""
        if self.is_stop_requested:
            return StopReason.CALLBACK
        with self.condition:
            if self._queue and not self._limits.can_afford_job(self._queue[0].key.kind, running=()):
                return StopReason.MAX_COST
            return self._get_exceeded_limit()

    def advance(self, is_ready: Callable[[], bool], timeout: float) -> bool:
        """Run one job in this thread, or wait up to `timeout` for `is_ready`. Return False if it can never hold."""
        execution = None
        with self.condition:
            # Only the awaited outcome wakes the caller, which saves a thread switch for each call.
            self._is_ready = is_ready
            try:
                self._abandon_timed_out_executions()
                self._accept_without_witness()
                if self._uses_calling_thread:
                    execution = None if is_ready() else self._start_execution()
                else:
                    self._start_threads()
                if execution is None and self.error is None and not is_ready():
                    if not self._can_progress():
                        return False
                    wait_seconds = min(self.confirmation.get_wait_seconds(), self._limits.get_remaining_seconds())
                    self.condition.wait(min(timeout, wait_seconds))
            finally:
                self._is_ready = None
        if execution is not None:
            result = self._run_job(execution)
            with self.condition:
                self._finish_execution(execution, result)
        self._commit_outcomes()
        return True

    def stop(self) -> None:
        """Start no more jobs, wait briefly for the calls that are already paid for, and count the others."""
        with self.condition:
            self._is_stopping = True
            while self._idle_count:
                self._assign_idle_thread(None)
            try:
                for execution in self._running:
                    if execution.future is not None:
                        execution.future.cancel()
                for grace_seconds in (JOB_GRACE_SECONDS, REPLY_GRACE_SECONDS):
                    timeout = min(grace_seconds, self._limits.get_remaining_seconds() + DEADLINE_GRACE_SECONDS)
                    self.condition.wait_for(lambda: self._uses_calling_thread or not self._running, timeout)
                    for execution in self._running:
                        execution.attempt.is_cancelled = True
            finally:
                self._count_unfinished_jobs()

    def _count_unfinished_jobs(self) -> None:
        executions = list(self._running)
        for execution in executions:
            self._abandon_execution(execution)
        unfinished_attempts = [execution.attempt for execution in self._abandoned]
        self._abandoned.clear()
        for execution in executions:
            self.confirmation.add_cancellation(execution, NO_USAGE)
        self.confirmation.discard_suspects()
        for attempt in unfinished_attempts:
            pending_usage = self._limits.estimate_usage(attempt.started_lm_calls - attempt.finished_lm_calls)
            self._listener.add_failed_usage(attempt.usage.add(pending_usage))

    def _get_exceeded_limit(self) -> StopReason | None:
        if not self._limits.is_active:
            return None
        with self.condition:
            running_cost = sum(execution.attempt.usage.cost for execution in (*self._running, *self._abandoned))
            return self._limits.get_exceeded_limit(running_cost + self.confirmation.withheld_cost)

    def _may_spend(self) -> bool:
        return self._get_exceeded_limit() is None

    def _is_awaited(self) -> bool:
        return self._is_ready is not None and not self._is_ready()

    def _can_progress(self) -> bool:
        if self._limits.get_remaining_seconds() <= 0:
            return False  # A slow call must not hold the caller past max_seconds.
        has_waiting_jobs = bool(self._queue) or self.confirmation.has_suspects
        return bool(self._running) or (has_waiting_jobs and self.get_stop_reason() is None)

    def _accept_without_witness(self) -> None:
        if not self.confirmation.has_suspects or self._is_stopping or not self._is_awaited():
            return
        if not self._queue or self.get_stop_reason() is not None:
            try:
                self.confirmation.accept_without_witness(self._running)
            except Exception as error:
                self._set_error(error)

    def _start_execution(self) -> Execution | None:
        if self._is_stopping or len(self._running) + 1 > self._max_running or self.get_stop_reason() is not None:
            return None
        if self._queue and not self._limits.can_afford_job(self._queue[0].key.kind, self._running):
            return None
        scheduled = self.confirmation.choose_job(self._queue, self._running, self._is_awaited)
        if scheduled is None:
            return None
        execution = Execution(scheduled.job, scheduled.purpose, Attempt(scheduled.bypasses_cache, self._may_spend))
        self._running.add(execution)
        return execution

    def _start_threads(self) -> None:
        while not self._uses_calling_thread and (execution := self._start_execution()):
            if self._idle_count:
                self._assign_idle_thread(execution)
            else:
                thread = threading.Thread(
                    target=self._run_worker, args=(execution,), name=WORKER_THREAD_NAME, daemon=True
                )
                thread.start()

    def _assign_idle_thread(self, execution: Execution | None) -> None:
        """None ends the thread."""
        self._idle_count -= 1
        self._assignments.put(execution)

    def _run_worker(self, execution: Execution | None) -> None:
        while execution is not None:
            result = _Result() if self._is_stopping else self._run_job(execution)
            with self.condition:
                self._finish_execution(execution, result)
                execution = self._start_execution()
                self._start_threads()
                if execution is None or not self._is_awaited():
                    self.condition.notify_all()
                if is_idle := execution is None and not self._is_stopping:
                    self._idle_count += 1
            # Before the next call, so that a kill loses at most one call for each thread.
            self._commit_outcomes()
            if is_idle:
                execution = self._assignments.get()

    def _commit_outcomes(self) -> None:
        try:
            self._listener.commit_outcomes()
        except Exception as error:
            with self.condition:
                self._set_error(error)

    def _run_job(self, execution: Execution) -> _Result:
        job = execution.job
        context = self._context.copy()
        context.run(current_attempt.set, execution.attempt)
        try:
            if (executor := self._concurrency.executor) is None:
                return _Result(context.run(job.function, *job.arguments))
            limits = RemoteLimits(self._limits.get_remaining_cost(), self._limits.get_remaining_seconds())
            return _Result(context.run(run_on_executor, executor, execution, limits))
        except ServiceFailure as failure:
            execution.attempt.symptom = failure.symptom
            return _Result(failure.outcome, cause=failure.__cause__)
        except JobCancelled:
            return _Result()
        except BaseException as error:
            return _Result(error=error)

    def _finish_execution(self, execution: Execution, result: _Result) -> None:
        attempt = execution.attempt
        attempt.is_cancelled = True  # Threads that the program leaves behind must not spend more.
        self._running.discard(execution)
        try:
            if execution in self._abandoned:
                self._abandoned.remove(execution)
                self._listener.add_failed_usage(result.outcome.usage if result.outcome else attempt.usage)
            elif not execution.is_abandoned:
                self._judge_result(execution, result)
        except Exception as error:
            self._set_error(error)  # Before the lock is released, so that the caller does not act on this outcome.

    def _judge_result(self, execution: Execution, result: _Result) -> None:
        attempt = execution.attempt
        outcome = result.outcome
        if result.error is not None:
            self._set_error(result.error)
        if outcome is None or attempt.was_interrupted:
            self.confirmation.add_cancellation(execution, attempt.usage)
            if execution.purpose is Purpose.FIRST_ATTEMPT:
                self._queue.appendleft(execution.job)
            return
        symptom = attempt.symptom
        if symptom is None and outcome.failure is not None and execution.job.key.kind.is_scored:
            symptom = Symptom(SymptomKind.UNRECOGNIZED_ERROR, outcome.failure.message)
        if symptom is None:
            self.confirmation.add_success(execution, outcome)
            self._max_running = min(self._max_running + 1 / self._max_running, self._concurrency.threads or 1)
        elif self._is_stopping:
            # Whatever ended the run may have caused this failure too.
            self.confirmation.add_cancellation(execution, outcome.usage)
        else:
            self._adapt_to_failure(execution, symptom)
            self.confirmation.add_failure(execution, outcome, symptom, result.cause)

    def _adapt_to_failure(self, execution: Execution, symptom: Symptom) -> None:
        if execution.purpose is not Purpose.FIRST_ATTEMPT:
            return
        # Calls that began before the last slowdown say nothing about the present rate.
        if symptom.kind is SymptomKind.TRANSIENT_ERROR and execution.start_time > self._slowdown_time:
            self._max_running = max(1.0, self._max_running / 2)
            self._slowdown_time = time.perf_counter()
        if not self.confirmation.has_success:
            # Other prompts go first, which soon shows whether this one is at fault or nothing works.
            prompt_id = execution.job.key.prompt_id
            self._queue = deque(sorted(self._queue, key=lambda job: job.key.prompt_id == prompt_id))

    def _abandon_timed_out_executions(self) -> None:
        if (timeout := self._concurrency.call_timeout) is None:
            return
        min_start_time = time.perf_counter() - timeout
        for execution in [execution for execution in self._running if execution.start_time < min_start_time]:
            self._abandon_execution(execution)
            symptom = Symptom(SymptomKind.CALL_TIMEOUT, f"A call got no reply within call_timeout={timeout:g} s.")
            try:
                self.confirmation.add_failure(
                    execution, create_service_failure(symptom, "timeout").outcome, symptom, None
                )
            except Exception as error:
                self._set_error(error)

    def _abandon_execution(self, execution: Execution) -> None:
        execution.is_abandoned = True
        execution.attempt.is_cancelled = True
        self._running.remove(execution)
        self._abandoned.add(execution)
        if execution.future is not None:
            execution.future.cancel()

    def _set_error(self, error: BaseException) -> None:
        self.error = self.error or error
        self._is_stopping = True
        self.condition.notify_all()
