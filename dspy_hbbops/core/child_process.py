"""A second interpreter for libraries that take seconds to import.

A thread that imports holds the GIL, so every NumPy call of the search and every step of a worker would wait for it.
`multiprocessing` does not fit: it imports the user's script again, or forks a process that has threads.
"""

import gc
import io
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

PARENT_POLL_SECONDS = 0.1
# With the default of 700, garbage collection takes a quarter of the time of large imports.
GC_THRESHOLD = 200_000
# OpenMP's idle threads would otherwise spin on the cores that the parent needs.
DEFAULT_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}
PACKAGE_NAME = __name__.partition(".")[0]


class ProcessContext(NamedTuple):
    """What a function may read from the process that calls it."""

    working_directory: Path
    environment: dict[str, str]
    arguments: list[str]


class ChildProcess:
    """Thread-safe. The child starts on the first call, runs one call at a time, and ends with this process."""

    def __init__(self) -> None:
        # In a frozen application, or one that embeds Python, `sys.executable` is the application itself.
        self._is_usable = Path(sys.executable or "").name.lower().startswith("python")
        self._reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def call_function(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`. It runs in this process if the child cannot start or has died.

        The function must be importable, and must not depend on earlier calls. Its arguments and result are pickled.
        An exception of another library is raised as a RuntimeError, so that this process does not import the library.
        """
        request = pickle.dumps((function, arguments))
        with self._lock:
            reply = self._exchange_messages(request) if self._is_usable else None
        if reply is None:
            return function(*arguments)
        value, error = reply
        if error is not None:
            raise error
        return value

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def _exchange_messages(self, request: bytes) -> tuple[Any, Exception | None] | None:
        try:
            if self._process is None:
                self._start_process()
            context = ProcessContext(Path.cwd(), DEFAULT_ENVIRONMENT | dict(os.environ), sys.argv)
            _write_message(self._process.stdin, (context, request))
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            logger.debug("The child process failed, so its calls run in this process.", exc_info=True)
            self._is_usable = False
            self._stop_process()
            return None
        except BaseException:
            self._stop_process()  # After Ctrl-C, the next call would read this call's reply.
            raise

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"],
            bufsize=0,  # A forked copy of a buffer would be written twice.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)},
            process_group=0,  # Ctrl-C and a notebook's interrupt are sent to the parent's whole group.
        )
        self._process.stdout = io.BufferedReader(self._process.stdout)

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()


def serve_calls() -> None:
    """The child's main function."""
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    gc.set_threshold(GC_THRESHOLD)
    # What a library prints must not mix with the replies.
    replies = io.FileIO(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    current_context = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            context, request = pickle.load(sys.stdin.buffer)
            if context != current_context:
                _apply_context(context)
                current_context = context
            _write_message(replies, _run_request(request))
    os._exit(0)  # A normal exit would wait for the libraries' threads.


def _exit_with_parent(parent_id: int) -> None:
    """The end of the input is not seen during a call, or while a fork of the parent holds the pipe."""
    while os.getppid() == parent_id:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(0)


def _apply_context(context: ProcessContext) -> None:
    os.chdir(context.working_directory)
    for name in os.environ.keys() - context.environment.keys():
        del os.environ[name]
    os.environ.update(context.environment)
    sys.argv = context.arguments


def _run_request(request: bytes) -> tuple[Any, Exception | None]:
    try:
        function, arguments = pickle.loads(request)
        return function(*arguments), None
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("builtins", PACKAGE_NAME):
            return None, error
        return None, RuntimeError(f"{type(error).__name__}: {error}")


def _write_message(pipe: io.RawIOBase, message: Any) -> None:
    remaining_bytes = memoryview(pickle.dumps(message))
    while remaining_bytes:
        remaining_bytes = remaining_bytes[pipe.write(remaining_bytes) :]
