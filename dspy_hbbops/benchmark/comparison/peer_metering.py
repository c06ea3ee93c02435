"""Counting what DSPy's optimizers spend. They do not report it reliably themselves."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import dspy
from dspy.clients.cache import Cache
from dspy.utils.callback import BaseCallback

from dspy_hbbops.benchmark.comparison.failed_calls import FailedCallLog
from dspy_hbbops.benchmark.mipro import suppress_peer_logs
from dspy_hbbops.runtime.failures import ServiceFailure
from dspy_hbbops.teleprompt.metering import UsageMeter
from dspy_hbbops.teleprompt.metric import Metric


class CountedMetric:
    """Takes the arguments of any optimizer, and passes on those that the user's metric takes."""

    def __init__(self, metric: Metric) -> None:
        self.call_count = 0
        self._metric = metric
        self._lock = threading.Lock()

    def __call__(self, gold: Any, pred: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None) -> Any:
        if pred_name is None:
            with self._lock:
                self.call_count += 1
            return self._metric(gold, pred, trace)
        # GEPA asks for feedback on a prediction that it has scored, which is not counted again.
        if self._metric.gives_feedback:
            return self._metric(gold, pred, trace, pred_name, pred_trace)
        return self._metric(gold, pred)


class ReflectionMarker(BaseCallback):
    """A callback on an LM that records whether the current thread is inside a call of that LM or of a copy."""

    def __init__(self) -> None:
        self._thread_state = threading.local()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReflectionMarker":
        return self

    @property
    def is_active(self) -> bool:
        return getattr(self._thread_state, "is_active", False)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._thread_state.is_active = True

    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        self._thread_state.is_active = False


class PeerMeter(UsageMeter):
    """Also counts the paid calls that propose or rewrite instructions, even if one model serves every role."""

    def __init__(self) -> None:
        super().__init__()
        self.reflection_calls = 0
        self._marker = ReflectionMarker()
        self._count_lock = threading.Lock()

    def mark_reflection_lm(self, lm: dspy.BaseLM) -> dspy.BaseLM:
        """Return a copy of `lm` whose calls count as reflection calls."""
        marked_lm = lm.copy()
        marked_lm.callbacks.append(self._marker)
        return marked_lm

    def add_usage(self, lm: str, usage_entry: dict[str, Any]) -> None:
        super().add_usage(lm, usage_entry)
        if self._marker.is_active:
            with self._count_lock:
                self.reflection_calls += 1

    @contextlib.contextmanager
    def measure_calls(self, lm: dspy.BaseLM, secrets: frozenset[str]) -> Iterator[None]:
        """Meter the block with `lm` as DSPy's LM.

        Raises:
            ServiceFailure: A service failed during the block, whether or not the block caught the exception.
        """
        failed_calls = FailedCallLog()
        # DSPy reports a call's cost only to the history.
        settings = {"lm": lm, "disable_history": False, "max_history_size": dspy.settings.max_history_size or 1}
        try:
            # MIPROv2 prints its progress and its candidates.
            with (
                suppress_peer_logs(),
                contextlib.redirect_stdout(io.StringIO()),
                dspy.context(**settings, **self.get_settings([*dspy.settings.callbacks, failed_calls])),
            ):
                yield
        except Exception as error:
            self.raise_service_failure(error, secrets)
            raise
        try:
            self.raise_service_failure(None, secrets)
        except ServiceFailure:
            with use_isolated_cache(), dspy.context(**settings, **self.get_settings(dspy.settings.callbacks)):
                if not failed_calls.are_failures_input_specific():
                    raise


@contextlib.contextmanager
def use_isolated_cache() -> Iterator[None]:
    """Repeated calls within a run are free, as they are for users, but no run gains from another."""
    previous_cache = dspy.cache
    dspy.cache = Cache(enable_disk_cache=False, enable_memory_cache=True, disk_cache_dir=None)
    try:
        yield
    finally:
        dspy.cache = previous_cache
