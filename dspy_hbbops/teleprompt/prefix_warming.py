"""Sending the first request with a new prompt prefix ahead of the others.

A provider caches a prefix only once it has processed a request, so concurrent first requests would all pay in full.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dspy_hbbops.core.prompt import CHARACTERS_PER_TOKEN

# The limits of OpenAI's and Anthropic's caches.
MIN_PREFIX_TOKENS = 1_024
CACHE_LIFETIME_SECONDS = 300.0
# A provider has read the prefix by then, even if it is still writing the reply.
MAX_WAIT_SECONDS = 10.0
# The wait counts toward `call_timeout`.
MAX_TIMEOUT_FRACTION = 0.1


@dataclass
class CachedPrefix:
    start_time: float
    last_use_time: float
    is_warm: threading.Event = field(default_factory=threading.Event)


# By the hash of the model and the prefix, least recently used first.
_prefixes: dict[int, CachedPrefix] = {}
_lock = threading.Lock()


def get_max_wait(call_timeout: float | None) -> float:
    return MAX_WAIT_SECONDS if call_timeout is None else min(MAX_WAIT_SECONDS, MAX_TIMEOUT_FRACTION * call_timeout)


@contextmanager
def warm_prefix(model: str, texts: Sequence[str], max_wait_seconds: float) -> Iterator[Callable[[], object] | None]:
    """Wrap a request whose prefix has `texts`. If the first such request is in flight, yield a function to wait for it.

    The first request releases the others also if it fails, so that an outage does not serialize them.
    """
    if sum(map(len, texts)) < CHARACTERS_PER_TOKEN * MIN_PREFIX_TOKENS:
        yield None
        return
    prefix, is_first = _register_use(hash((model, *texts)))
    if is_first:
        try:
            yield None
        finally:
            prefix.is_warm.set()
    elif prefix.is_warm.is_set():
        yield None
    else:
        yield functools.partial(prefix.is_warm.wait, prefix.start_time + max_wait_seconds - time.monotonic())


def _register_use(key: int) -> tuple[CachedPrefix, bool]:
    """Return the prefix, and whether it is new or had expired."""
    now = time.monotonic()
    with _lock:
        expired_keys = itertools.takewhile(
            lambda item: now - _prefixes[item].last_use_time > CACHE_LIFETIME_SECONDS, _prefixes
        )
        for expired_key in list(expired_keys):
            del _prefixes[expired_key]
        known_prefix = _prefixes.pop(key, None)
        prefix = _prefixes[key] = known_prefix or CachedPrefix(start_time=now, last_use_time=now)
        prefix.last_use_time = now
    return prefix, known_prefix is None
