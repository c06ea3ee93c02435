"""Changing a process-wide setting for the length of a block, in any number of threads."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


def share_setting(apply_setting: Callable[[], AbstractContextManager[Any]]) -> Callable[[], Any]:
    """Decorate a context manager so that the first of several overlapping blocks enters it and the last exits it.

    Otherwise a block that ends last would restore the value that another block had set.
    """
    lock = threading.Lock()
    stack = ExitStack()
    block_count = 0

    @contextmanager
    @functools.wraps(apply_setting)
    def hold_setting() -> Iterator[None]:
        nonlocal block_count
        with lock:
            if block_count == 0:
                stack.enter_context(apply_setting())
            block_count += 1
        try:
            yield
        finally:
            with lock:
                block_count -= 1
                if block_count == 0:
                    stack.close()

    return hold_setting
