"""Dispatching jobs: return journaled outcomes, enforce max_metric_calls, and store new outcomes."""

import functools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Self

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.errors import InputError, JournalError
from dspy_hbbops.core.events import Callback, Event, Spent
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import NO_USAGE, Outcome, Usage
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.failure_monitor import FailureMonitor
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.spending import SpendingLimits
from dspy_hbbops.runtime.worker_pool import WorkerPool
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata

POLL_INTERVAL_SECONDS = 0.1


class SearchStopped(Exception):
    """A limit or a callback ended the phase."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason)
        self.reason = reason


class JobDispatcher:
    """Every paid call goes through this class. After its `with` block, no job starts an LM call."""

    def __init__(
        self, budget: Budget, journal: Journal, concurrency: Concurrency, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.budget = budget
        self.journal = journal
        self.concurrency = concurrency
        self.failure_monitor = FailureMonitor()
        self.limits = SpendingLimits(budget)
        self._callbacks = callbacks
        self._metadata = RunMetadata(journal)
        uses_calling_thread = concurrency.uses_calling_thread(has_deadline=budget.max_seconds is not None)
        self._pool = WorkerPool(concurrency, self.limits, self, uses_calling_thread)
        self._pending_keys: set[JobKey] = set()
        self._has_search_ended = False
        self._next_event_time = 0.0
        self._restore_spending()
        # The budgeted calls that are finished, running or queued.
        self._committed_calls = budget.calls

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(JournalError):  # It would replace the exception that ended the run.
            self._pool.stop()
            if error_type is not None:
                self.discard_outcomes(self._pool.confirmation.startup_failures.unconfirmed_keys)
            self.journal.commit()

    def emit(self, event: Event) -> None:
        for callback in self._callbacks:
            if callback(event) is True and not self._has_search_ended:
                self._pool.is_stop_requested = True

    def submit(self, jobs: Iterable[Job], first: bool = False) -> None:
        """Start the jobs that are neither journaled nor pending. With `first`, they precede the queued jobs."""
        new_jobs = []
        with self._pool.condition:
            for job in jobs:
                if job.key in self.journal.calls:
                    self.add_control_job(job)
                    continue
                if job.key in self._pending_keys:
                    continue
                if job.key.kind.is_budgeted:
                    if self._committed_calls >= self.budget.max_calls:
                        continue
                    self._committed_calls += 1
                self._pending_keys.add(job.key)
                new_jobs.append(job)
            self._pool.submit(new_jobs, first)

    def collect(self, keys: Sequence[JobKey]) -> list[Outcome]:
        """Wait for the outcomes of submitted jobs. Raises SearchStopped if a limit prevents one of them."""
        calls = self.journal.calls
        for key in reversed(keys):  # The last job tends to finish last.
            self._wait_until(functools.partial(calls.__contains__, key))
        with self._pool.condition:
            if self._pool.error is not None:
                raise self._pool.error
            return [calls[key] for key in keys]

    def run_jobs(self, jobs: Sequence[Job]) -> list[Outcome]:
        self.submit(jobs)
        return self.collect([job.key for job in jobs])

    def wait_for_any_score(self, jobs: Sequence[Job]) -> bool:
        """Return whether one of these submitted jobs gives a score, as soon as one does."""
        calls = self.journal.calls

        def has_score() -> bool:
            return any((outcome := calls.get(job.key)) and outcome.failure is None for job in jobs)

        self._wait_until(lambda: has_score() or all(job.key in calls for job in jobs))
        return has_score()

    def add_control_job(self, job: Job) -> None:
        """Offer a journaled job for control calls, which a resumed run could not make before its first success."""
        if self.journal.calls[job.key].failure is None:
            with self._pool.condition:
                self._pool.confirmation.add_control_job(job)

    def check_last_calls(self) -> None:
        """Call at the end of a phase. Raises ServiceError if the run's first failures prove to be an outage."""
        with suppress(SearchStopped):
            self._wait_until(lambda: not self._pool.confirmation.startup_failures.recheck_jobs)
        self.collect([])

    def end_search(self) -> None:
        """Drop the jobs that the search left waiting, and ignore callbacks' requests to stop from now on."""
        with self._pool.condition:
            for job in self._pool.discard_waiting_jobs():
                self._pending_keys.remove(job.key)
                if job.key.kind.is_budgeted:
                    self._committed_calls -= 1
            self._has_search_ended = True
            self._pool.is_stop_requested = False

    def accept_outcome(self, job: Job, outcome: Outcome) -> None:
        """Record a success or a confirmed failure. The pool calls this with its lock held."""
        self._pending_keys.discard(job.key)
        self._add_usage(outcome.usage)
        self._count_call(job.key, outcome)
        self.journal.stage_call(job.key, outcome)
        if job.key.kind.is_scored and (error := self.failure_monitor.add_outcome(job.key, outcome)):
            self.discard_outcomes(self.failure_monitor.consecutive_failure_keys)
            raise error
        if self.budget.max_cost is not None and outcome.usage.unpriced_calls:
            raise InputError(
                f"Cannot enforce max_cost={self.budget.max_cost}: the price of a call is unknown. "
                "Set max_cost=None and use max_metric_calls."
            )

    def add_failed_usage(self, usage: Usage) -> None:
        """Count the usage of an attempt that yields no outcome."""
        self._add_usage(usage)
        self._store_failed_usage(usage)

    def discard_outcomes(self, keys: Collection[JobKey]) -> None:
        """Delete outcomes that were not the candidates' doing, so that a resumed run repeats their jobs."""
        with self._pool.condition:
            stored_keys = [key for key in keys if key in self.journal.calls]
            usages = (self.journal.calls[key].usage for key in stored_keys)
            self._store_failed_usage(functools.reduce(Usage.add, usages, NO_USAGE))
            self.journal.delete_calls(stored_keys)

    def commit_outcomes(self) -> None:
        self.journal.commit()

    def _restore_spending(self) -> None:
        calls = self.journal.calls
        if all(outcome.failure for outcome in calls.values()):
            self.discard_outcomes(list(calls))  # Without a success, no failure was confirmed.
        usages = [self._metadata.failed_usage or NO_USAGE, *(outcome.usage for outcome in calls.values())]
        self.budget.usage = Usage(*map(sum, zip(*usages, strict=True)))
        for key, outcome in calls.items():
            self._count_call(key, outcome)
            self._pool.confirmation.statistics.add_stored_outcome(key, outcome)
            if key.kind.is_scored:
                self.failure_monitor.add_outcome(key, outcome)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        pool = self._pool
        while pool.error is None and not is_ready():
            if not pool.advance(is_ready, POLL_INTERVAL_SECONDS):
                raise SearchStopped(pool.get_stop_reason() or StopReason.MAX_METRIC_CALLS)
            if self._callbacks and (now := time.monotonic()) >= self._next_event_time:
                self._next_event_time = now + POLL_INTERVAL_SECONDS
                self.emit(Spent(self.budget.calls, self.budget.usage))

    def _count_call(self, key: JobKey, outcome: Outcome) -> None:
        if key.kind.is_budgeted:
            self.budget.calls += 1
        self.limits.add_job_usage(key.kind, outcome.usage)

    def _add_usage(self, usage: Usage) -> None:
        if usage is not NO_USAGE:
            self.budget.usage = self.budget.usage.add(usage)

    def _store_failed_usage(self, usage: Usage) -> None:
        if usage != NO_USAGE:
            self._metadata.failed_usage = usage.add(self._metadata.failed_usage or NO_USAGE)
