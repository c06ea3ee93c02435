"""One execution of a job, as the job's own code sees it."""

import contextvars
import threading
from collections.abc import Callable

from dspy_hbbops.core.outcome import NO_USAGE, Usage
from dspy_hbbops.runtime.symptom import Symptom


class JobCancelled(BaseException):
    """Ends a job that may not spend more. It is not an Exception, so that neither DSPy nor the program catches it."""


class Attempt:
    """The link between a running job and the worker pool. Its methods may be called from any thread.

    Attributes:
        bypasses_cache: Whether LM calls must skip DSPy's cache, which may hold the reply of a failing service.
        usage: What the attempt has spent so far.
        started_lm_calls: The number of LM calls begun, including cache hits.
        finished_lm_calls: The number of LM calls that have returned or raised.
        symptom: The most severe error that the job met, whether or not the program caught it.
        is_cancelled: Whether further LM calls are forbidden.
        was_interrupted: Whether an LM call was refused, which invalidates the outcome.
    """

    def __init__(self, bypasses_cache: bool = False, may_spend: Callable[[], bool] = lambda: True) -> None:
        self.bypasses_cache = bypasses_cache
        self.usage = NO_USAGE
        self.started_lm_calls = 0
        self.finished_lm_calls = 0
        self.symptom: Symptom | None = None
        self.is_cancelled = False
        self.was_interrupted = False
        self._may_spend = may_spend
        self._lock = threading.Lock()

    def start_lm_call(self) -> None:
        """Call before each LM call. Raises JobCancelled if the run has ended or has reached a limit."""
        if self.is_cancelled or not self._may_spend():
            self.was_interrupted = True
            raise JobCancelled
        with self._lock:
            self.started_lm_calls += 1

    def finish_lm_call(self, usage: Usage) -> None:
        """Call after each LM call that was started, with the attempt's total usage so far."""
        with self._lock:
            self.finished_lm_calls += 1
            self.usage = max(self.usage, usage)  # A program's threads may report out of order.


current_attempt: contextvars.ContextVar[Attempt] = contextvars.ContextVar("current_attempt")


def get_current_attempt() -> Attempt:
    """Return the attempt that runs in this context. Outside a worker pool, return one without limits."""
    return current_attempt.get(None) or Attempt()
