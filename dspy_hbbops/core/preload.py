"""The one background thread that runs slow imports while the first LM calls are in flight."""

import functools
import importlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_pending_tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
_lock = threading.Lock()


def submit_preload(task: Callable[[], T]) -> Future[T]:
    """Run `task` after those submitted before. Concurrent imports of packages with import cycles can fail."""
    future: Future[T] = Future()
    with _lock:
        _pending_tasks.append((task, future))
        if len(_pending_tasks) == 1:
            # Not a daemon: an extension module can abort the process if the interpreter exits during its import.
            threading.Thread(target=_run_tasks, name="dspy-hbbops-preload", daemon=False).start()
    return future


def preload_module(name: str) -> None:
    """Start importing a module. If that fails, the error is raised again where the module is needed."""
    if name not in sys.modules:
        submit_preload(functools.partial(importlib.import_module, name))


def _run_tasks() -> None:
    while True:
        task, future = _pending_tasks[0]
        if threading.main_thread().is_alive():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        else:
            future.cancel()
        with _lock:
            _pending_tasks.popleft()
            if not _pending_tasks:
                return


if hasattr(os, "register_at_fork"):
    # The thread does not exist in a forked child.
    os.register_at_fork(after_in_child=_pending_tasks.clear)
