"""A job as it travels to an executor, and its result as it travels back."""

import contextvars
import time
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from dspy_hbbops.core.errors import HbBoPsError, InputError, ServiceError
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.core.secrets import get_environment_secrets, redact_text
from dspy_hbbops.runtime.attempt import Attempt, JobCancelled, current_attempt
from dspy_hbbops.runtime.failures import ServiceFailure, create_service_failure, format_error
from dspy_hbbops.runtime.job import Execution
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind


class RemoteLimits(NamedTuple):
    """What remained of max_cost and max_seconds when the job was submitted."""

    cost: float
    seconds: float


class RemoteResult(NamedTuple):
    """`outcome` is None if a limit cancelled the job."""

    outcome: Outcome | None
    symptom: Symptom | None
    usage: Usage
    lm_call_count: int


@dataclass(repr=False, eq=False)
class RemoteCall:
    """It is opaque, because Dask would run a tuple that starts with a function, and logs the arguments of a task."""

    function: Callable[..., Outcome]
    arguments: tuple[Any, ...]
    attempt: Attempt
    limits: RemoteLimits

    def __call__(self) -> RemoteResult:
        attempt = self.attempt
        context = contextvars.copy_context()
        context.run(current_attempt.set, attempt)
        outcome = None
        try:
            outcome = context.run(self.function, *self.arguments)
        except ServiceFailure as failure:
            # A worker would log a raised exception with its cause, and providers quote keys in their messages.
            outcome = failure.outcome
            attempt.symptom = failure.symptom
        except JobCancelled:
            pass
        if attempt.was_interrupted:
            outcome = None
        return RemoteResult(outcome, attempt.symptom, attempt.usage, attempt.started_lm_calls)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            # A process pool's own pickle cannot send lambdas, closures or classes from a notebook.
            pickled_job = cloudpickle.dumps((self.function, self.arguments))
        except Exception as error:
            reason = format_error(error, get_environment_secrets())
            raise InputError(f"Cannot pickle a call for the executor: {reason}. Set executor=None.") from None
        return _unpickle_call, (pickled_job, self.attempt.bypasses_cache, self.limits)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # Otherwise Dask would answer a retry with the first attempt's result.


def run_on_executor(executor: Executor, execution: Execution, limits: RemoteLimits) -> Outcome:
    """Run a job, and leave its attempt as a local execution would.

    Raises:
        InputError: The job cannot be pickled.
        ServiceError: The executor accepts no more jobs.
        ServiceFailure: The executor returned an error in place of the job's result.
        JobCancelled: The job reached a limit.
    """
    job = execution.job
    attempt = execution.attempt
    try:
        execution.future = executor.submit(RemoteCall(job.function, job.arguments, attempt, limits))
        result = execution.future.result()
    except (Exception, CancelledError) as error:
        # Jobs turn their own exceptions into outcomes, so this one is the executor's.
        _raise_executor_error(error, was_submitted=execution.future is not None)
    attempt.usage = result.usage
    attempt.started_lm_calls = result.lm_call_count
    attempt.finished_lm_calls = result.lm_call_count
    if result.outcome is None:
        raise JobCancelled
    if result.symptom is None:
        return result.outcome
    # Workers are not sent the credentials in the caller's environment.
    secrets = get_environment_secrets()
    attempt.symptom = result.symptom._replace(message=redact_text(result.symptom.message, secrets))
    if (failure := result.outcome.failure) is None:
        return result.outcome
    return replace(result.outcome, failure=failure._replace(message=redact_text(failure.message, secrets)))


def _raise_executor_error(error: BaseException, was_submitted: bool) -> NoReturn:
    """Executors report a lost job with exceptions of any type, so retries decide about every job that was accepted."""
    for link in (error, error.__cause__):  # Dask wraps what pickling raises.
        if isinstance(link, HbBoPsError):
            raise link from None
    if isinstance(error, BrokenExecutor):
        raise ServiceError("The executor lost a worker and accepts no more calls. Create a new one.", error) from None
    if isinstance(error, CancelledError | OSError):
        kind = SymptomKind.TRANSIENT_ERROR
    else:
        kind = SymptomKind.REQUEST_ERROR if was_submitted else SymptomKind.FATAL_ERROR
    message = f"the executor raised {format_error(error, get_environment_secrets())}"
    raise create_service_failure(Symptom(kind, message), type(error).__name__) from error


def _unpickle_call(pickled_job: bytes, bypasses_cache: bool, limits: RemoteLimits) -> RemoteCall:
    function, arguments = cloudpickle.loads(pickled_job)
    deadline = time.monotonic() + limits.seconds

    def may_spend() -> bool:
        return attempt.usage.cost < limits.cost and time.monotonic() < deadline

    attempt = Attempt(bypasses_cache, may_spend)
    return RemoteCall(function, arguments, attempt, limits)
