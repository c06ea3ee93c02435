"""A job, and one execution of it as the worker pool tracks it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.runtime.attempt import Attempt


@dataclass(eq=False, slots=True)
class Job:
    key: JobKey
    function: Callable[..., Outcome]
    arguments: tuple[Any, ...]


class Purpose(Enum):
    FIRST_ATTEMPT = auto()
    RETRY = auto()
    CONTROL = auto()  # Repeats a job that has succeeded, to test the service.
    RECHECK = auto()  # Repeats a job whose failure was accepted before any job had succeeded.


@dataclass(eq=False, slots=True)
class Execution:
    """`start_time` is on the clock of `time.perf_counter`. Nothing waits for an abandoned execution."""

    job: Job
    purpose: Purpose
    attempt: Attempt
    start_time: float = field(default_factory=time.perf_counter)
    future: Future[Any] | None = None
    is_abandoned: bool = False
