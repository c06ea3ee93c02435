"""Telling an outage during a peer's run from errors that belong to single examples, by repeating calls."""

import math
import threading
from typing import Any, NamedTuple

from dspy import lm15
from dspy.utils.callback import BaseCallback

from dspy_hbbops.runtime.failures import classify_service_error
from dspy_hbbops.teleprompt.error_recorder import ErrorRecorder

MAX_REPEATED_CALLS = 100


class RecordedCall(NamedTuple):
    """A call of an LM, a tool or a module. `service` is equal for the calls that depend on the same service."""

    service: tuple[str, ...]
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def succeeds_again(self) -> bool:
        try:
            return not _is_empty_reply(self.function(*self.args, **self.kwargs))
        except Exception:
            return False


class FailedCallLog(BaseCallback):
    """Records the calls whose errors suggest a failing service, and the last call of each service that worked."""

    def __init__(self) -> None:
        self._running_calls: dict[str, RecordedCall] = {}
        self._working_calls: dict[tuple[str, ...], RecordedCall] = {}
        self._failed_calls: list[RecordedCall] = []
        self._errors: set[BaseException] = set()
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FailedCallLog":
        return self

    def are_failures_input_specific(self) -> bool:
        """Return whether each failed call fails again while its service works. DSPy's cache must be empty."""
        if not self._failed_calls:
            return False
        for service in {call.service for call in self._failed_calls}:
            if service not in self._working_calls or not self._working_calls[service].succeeds_again():
                return False
        step = math.ceil(len(self._failed_calls) / MAX_REPEATED_CALLS)
        return not any(call.succeeds_again() for call in self._failed_calls[::step])

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        kwargs = {**inputs["options"], "rollout_id": inputs["rollout_id"]}
        self._running_calls[call_id] = RecordedCall(("lm", instance.model), instance, (inputs["prompt"],), kwargs)

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._running_calls[call_id] = RecordedCall(("tool", instance.name), instance, (), inputs["kwargs"])

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        service = ("module", type(instance).__qualname__)
        self._running_calls[call_id] = RecordedCall(service, instance, inputs["args"], inputs["kwargs"])

    def _finish_call(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        call = self._running_calls.pop(call_id)
        with self._lock:
            if exception is None and not _is_empty_reply(outputs):
                self._working_calls[call.service] = call
            elif exception is None:
                self._failed_calls.append(call)
            # An exception passes through every enclosing module, and only its innermost call is kept.
            elif exception not in self._errors and classify_service_error(exception, secrets=()):
                self._errors.add(exception)
                self._failed_calls.append(call)

    on_lm_end = on_tool_end = on_module_end = _finish_call


def _is_empty_reply(outputs: Any) -> bool:
    if not isinstance(outputs, lm15.Response):
        return False
    recorder = ErrorRecorder()
    recorder.record_response(outputs.model, outputs)
    return bool(recorder.get_errors())
