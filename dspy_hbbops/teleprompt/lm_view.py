"""An LM as one job uses it: metered from any thread, without DSPy's retries, and with prompt caching."""

import asyncio
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import dspy
from dspy import lm15
from dspy.clients.backend_selection import select_backend
from dspy.clients.execution import IGNORED_CACHE_KEYS, prepare
from dspy.utils.exceptions import LMUnsupportedFeatureError

from dspy_hbbops.teleprompt.prefix_warming import warm_prefix

# The DSPy setting that holds, during a predictor's call, the number of demos that its other calls share.
SHARED_DEMO_COUNT_SETTING = "hbbops_shared_demo_count"
# The DSPy setting that holds how long a call may wait for the first call with its prefix. Without it, none waits.
PREFIX_WAIT_SETTING = "hbbops_prefix_wait_seconds"
# These models cache only a marked prefix. Other providers cache prefixes without being asked.
EXPLICIT_CACHE_MODELS = re.compile(r"anthropic|claude", re.IGNORECASE)
MESSAGES_PER_DEMO = 2


class CallObserver(Protocol):
    """What a view needs from its job."""

    bypasses_cache: bool

    def enter_context(self) -> AbstractContextManager[Any]: ...

    def start_call(self, lm: dspy.BaseLM) -> None: ...

    def finish_call(self, lm: dspy.BaseLM, result: Any, error: BaseException | None) -> None: ...


class LMView:
    """Mixed into an LM's class. A view shares the LM's attributes, so the user's LM keeps its history and counters."""

    __slots__ = ()
    _job: CallObserver

    @property
    def num_retries(self) -> int:
        """The worker pool has the only retry loop. DSPy's would go on sending after the run has ended."""
        return 0

    @num_retries.setter
    def num_retries(self, value: int) -> None:
        """Ignore `lm.copy(num_retries=...)`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy()  # type: ignore[attr-defined]  # BestOfN and Refine would copy the history and the engine.

    def __call__(self, prompt: Any = None, *args: Any, **options: Any) -> Any:
        with _warm_shared_prefix(self, prompt) as wait_for_prefix:
            if wait_for_prefix is not None:
                wait_for_prefix()
            with self._observe_call(options) as results:
                call = super().__call__  # type: ignore[misc]
                if (marked_request := _mark_cached_prefix(self, prompt)) is not None:
                    with suppress(LMUnsupportedFeatureError):  # A marker rules out DSPy's fallback to LiteLLM.
                        results.append(call(marked_request, *args, **options))
                if not results:
                    results.append(call(prompt, *args, **options))
        return results[0]

    async def acall(self: Any, prompt: Any = None, *args: Any, **options: Any) -> Any:
        if self.async_engine is None and self.engine is not None and not isinstance(self.engine, str):
            return await asyncio.to_thread(self, prompt, *args, **options)  # A custom engine that is only sync.
        with _warm_shared_prefix(self, prompt) as wait_for_prefix:
            if wait_for_prefix is not None:
                await asyncio.to_thread(wait_for_prefix)
            with self._observe_call(options) as results:
                call = super().acall  # type: ignore[misc]
                if (marked_request := _mark_cached_prefix(self, prompt)) is not None:
                    with suppress(LMUnsupportedFeatureError):
                        results.append(await call(marked_request, *args, **options))
                if not results:
                    results.append(await call(prompt, *args, **options))
        return results[0]

    @contextmanager
    def _observe_call(self, options: dict[str, Any]) -> Iterator[list[Any]]:
        """Update `options` for the job, and yield a list for the call's result."""
        if self._job.bypasses_cache:
            options["cache"] = False
        results: list[Any] = []
        self._job.start_call(self)
        try:
            with self._job.enter_context():
                yield results
        except BaseException as error:
            self._job.finish_call(self, None, error)
            raise
        self._job.finish_call(self, results[0], None)


def create_lm_view(lm: dspy.BaseLM, job: CallObserver) -> dspy.BaseLM:
    lm_class: type = type(lm)
    view_class = lm_class if isinstance(lm, LMView) else _get_view_class(lm_class)
    view: Any = object.__new__(view_class)
    view.__dict__ = vars(lm)
    view._job = job
    return view


def evict_cached_reply(lm: dspy.BaseLM, arguments: Mapping[str, Any]) -> None:
    """Remove a call's entry from DSPy's cache. This bypasses the cache for an LM that a job has no view of."""
    call = prepare(
        lm,
        arguments["prompt"],
        dict(arguments["options"]),
        cache=arguments["cache"],
        rollout_id=arguments["rollout_id"],
    )
    if not call.cache:
        return
    for is_async in (False, True):
        key = dspy.cache.cache_key(dataclasses.replace(call, asynchronous=is_async).key(lm), IGNORED_CACHE_KEYS)
        with dspy.cache._lock:
            dspy.cache.memory_cache.pop(key, None)
        dspy.cache.disk_cache.pop(key, None)


@functools.lru_cache(maxsize=64)
def _get_view_class(lm_class: type) -> type:
    namespace = {"__slots__": ("_job",), "__module__": lm_class.__module__, "__qualname__": lm_class.__qualname__}
    return type(lm_class)(lm_class.__name__, (LMView, lm_class), namespace)


def _count_shared_messages(request: Any) -> int | None:
    """Return how many leading messages the predictor's other calls share; None if this is no predictor's request."""
    demo_count = dspy.settings.get(SHARED_DEMO_COUNT_SETTING)
    if demo_count is None or not isinstance(request, lm15.Request):
        return None
    return min(MESSAGES_PER_DEMO * demo_count, len(request.messages) - 1)


def _warm_shared_prefix(lm: Any, request: Any) -> AbstractContextManager[Callable[[], object] | None]:
    max_wait_seconds = dspy.settings.get(PREFIX_WAIT_SETTING)
    if max_wait_seconds is None or (prefix_length := _count_shared_messages(request)) is None:
        return nullcontext()
    if request.config.cache is not None and request.config.cache.mode == "off":
        return nullcontext()
    texts = [getattr(part, "text", "") for message in request.messages[:prefix_length] for part in message.parts]
    return warm_prefix(lm.model, [str(request.system), *texts], max_wait_seconds)


def _mark_cached_prefix(lm: Any, request: Any) -> lm15.Request | None:
    """Return `request` with a cache marker after its demos; None if caching is automatic or already configured."""
    if not EXPLICIT_CACHE_MODELS.search(lm.model) or (prefix_length := _count_shared_messages(request)) is None:
        return None
    if request.config.cache is not None:
        return None
    if isinstance(lm.engine, str) and not select_backend(lm, request=request).native:
        return None
    cache = lm15.CacheConfig(prefix_until_index=prefix_length - 1) if prefix_length else lm15.CacheConfig()
    return dataclasses.replace(request, config=dataclasses.replace(request.config, cache=cache))
