"""Where calls run, how many run at once, and how long they are waited for."""

from concurrent.futures import Executor
from dataclasses import dataclass

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import validate_integer, validate_positive

MAX_THREADS = 1_024
DEFAULT_CALL_TIMEOUT = 600.0
DEFAULT_OUTAGE_SECONDS = 60.0
# The number of concurrent calls for an executor that does not report its worker count.
DEFAULT_EXECUTOR_CALLS = 64


@dataclass(frozen=True)
class Concurrency:
    """`threads=None` runs every job in the calling thread. `outage_seconds=None` waits for any outage to end."""

    threads: int | None = None
    executor: Executor | None = None
    call_timeout: float | None = DEFAULT_CALL_TIMEOUT
    outage_seconds: float | None = DEFAULT_OUTAGE_SECONDS

    @classmethod
    def from_arguments(
        cls,
        num_threads: int | None,
        executor: Executor | None,
        call_timeout: float | None,
        outage_seconds: float | None,
    ) -> "Concurrency":
        if executor is not None and not hasattr(executor, "submit"):
            raise InputError(f"executor must be a concurrent.futures.Executor, got {executor!r}.")
        if executor is not None and num_threads is None:
            # Time in the executor's queue counts toward call_timeout, so that queue is kept short.
            worker_count = getattr(executor, "_max_workers", 0)
            num_threads = min(2 * worker_count or DEFAULT_EXECUTOR_CALLS, MAX_THREADS)
        call_timeout = validate_positive("call_timeout", call_timeout)
        outage_seconds = validate_positive("outage_seconds", outage_seconds)
        if num_threads is not None:
            num_threads = validate_integer("num_threads", num_threads, minimum=1, maximum=MAX_THREADS)
        return cls(num_threads, executor, call_timeout, outage_seconds)

    def uses_calling_thread(self, has_deadline: bool) -> bool:
        """A call in the calling thread cannot be abandoned, so an explicit time limit needs a worker thread."""
        if self.threads is None:
            return True
        has_time_limit = has_deadline or self.call_timeout not in (None, DEFAULT_CALL_TIMEOUT)
        return self.threads == 1 and self.executor is None and not has_time_limit
