"""Running the coroutines of async programs and metrics from worker threads."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# DSPy's async calls use `asyncio.to_thread`, whose default pool would limit their concurrency to a few per core.
MAX_BLOCKING_THREADS = 512

_loops_by_process: dict[int, asyncio.AbstractEventLoop] = {}


def wait_for_result(awaitable: Awaitable[Any]) -> Any:
    """Await `awaitable` in the caller's context and return its result. The caller may be running another loop."""
    future = asyncio.run_coroutine_threadsafe(_capture_result(awaitable), _get_event_loop())
    try:
        result, error = future.result()
    finally:
        future.cancel()  # Ends the task if the caller was interrupted.
    if isinstance(error, asyncio.CancelledError):
        # The user's code cancelled one of its own tasks. As a BaseException, this would end the run.
        raise RuntimeError("a task of the coroutine was cancelled") from error
    if error is not None:
        raise error
    return result


async def _capture_result(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit or KeyboardInterrupt in a task would stop the loop.
        return None, error


def _get_event_loop() -> asyncio.AbstractEventLoop:
    """All jobs share one loop, because async clients, locks and semaphores work only on the first loop they meet."""
    process_id = os.getpid()  # A forked worker inherits the loop but not its thread.
    if process_id not in _loops_by_process:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(ThreadPoolExecutor(MAX_BLOCKING_THREADS))
        if _loops_by_process.setdefault(process_id, loop) is loop:
            threading.Thread(target=loop.run_forever, name="dspy-hbbops-event-loop", daemon=True).start()
        else:
            loop.close()
    return _loops_by_process[process_id]
