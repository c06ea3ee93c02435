"""The usage, the limits and the errors of one job's LM calls."""

import threading
from collections.abc import Callable, Iterable
from contextvars import Token
from typing import Any

import dspy
from dspy import lm15
from dspy.clients.backend_selection import resolve
from dspy.clients.model_metadata import model_info
from dspy.dsp.utils.settings import thread_local_overrides
from dspy.utils.callback import BaseCallback
from dspy.utils.usage_tracker import UsageTracker

from dspy_hbbops.core.outcome import NO_USAGE, Outcome, Usage
from dspy_hbbops.core.secrets import iter_secrets
from dspy_hbbops.runtime.attempt import Attempt, JobCancelled
from dspy_hbbops.runtime.failures import check_outcome
from dspy_hbbops.teleprompt.error_recorder import ErrorRecorder
from dspy_hbbops.teleprompt.lm_view import LMView, evict_cached_reply


class UsageMeter(UsageTracker, BaseCallback):
    """Has three roles in DSPy's settings: usage tracker for tokens, calling module for costs, callback for calls.

    Attributes:
        attempt: Limits the calls, and is told what they cost.
        errors: What the LMs, tools and modules raised.
    """

    def __init__(self, attempt: Attempt | None = None) -> None:
        UsageTracker.__init__(self)
        self.attempt = attempt or Attempt()
        self.errors = ErrorRecorder()
        self.history = _HistoryListener(self._record_history_entry)
        self._changed = threading.Condition()
        self._lms: dict[int, dspy.BaseLM] = {}
        self._calls_by_id: dict[str, tuple[dspy.BaseLM, Token[dict[str, Any]]]] = {}
        self._predictors_by_call_id: dict[str, dspy.Predict] = {}
        self._running_count = 0
        self._is_closed = False
        self._token_usage = NO_USAGE
        self._counted_entries: dict[str, int] = {}
        self._cost = 0.0
        self._priced_count = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "UsageMeter":
        return self  # dspy.Parallel gives its threads copies, whose usage would be lost.

    def get_settings(self, callbacks: Iterable[Any]) -> dict[str, Any]:
        """Return the DSPy settings that install this meter beside `callbacks`."""
        return {"usage_tracker": self, "caller_modules": [self], "callbacks": [*callbacks, self]}

    @property
    def secrets(self) -> frozenset[str]:
        """The credentials of every LM that was called, such as a judge that only the metric knows."""
        return frozenset(secret for lm in list(self._lms.values()) for secret in iter_secrets(lm.kwargs))

    @property
    def usage(self) -> Usage:
        with self._changed:
            # A program's own `dspy.track_usage()` extends `usage_data` without calling `add_usage`.
            for model, entries in list(self.usage_data.items()):
                for entry in entries[self._counted_entries.setdefault(model, 0) :]:
                    self._token_usage = self._token_usage.add(_parse_usage_entry(entry))
                    self._counted_entries[model] += 1
            # A running call may have reported its tokens and not yet its cost.
            unpriced_count = self._token_usage.lm_calls - self._priced_count - self._running_count
            return self._token_usage._replace(cost=self._cost, unpriced_calls=max(0, unpriced_count))

    def add_usage(self, lm: str, usage_entry: dict[str, Any]) -> None:
        # DSPy calls this for all but cache hits. A server that reports no tokens was still called.
        # Without the lock, the first entries of two threads could each create the model's list.
        with self._changed:
            super().add_usage(lm, usage_entry or {"total_tokens": 0})

    def start_call(self, lm: dspy.BaseLM) -> None:
        """Raises JobCancelled at a limit, and in a thread that has outlived its job."""
        self.attempt.start_lm_call()
        with self._changed:
            is_closed = self._is_closed
            self._running_count += 1
            self._lms[id(lm)] = lm
        if is_closed:
            self.finish_call(lm, None, None)
            raise JobCancelled

    def finish_call(self, lm: dspy.BaseLM, result: Any, error: BaseException | None) -> None:
        with self._changed:
            self._running_count -= 1
            if isinstance(result, lm15.Response):
                self.errors.record_response(lm.model, result)
            elif isinstance(error, Exception):
                self.errors.record_lm_error(lm.model, error)
            self._changed.notify_all()
            self.attempt.finish_lm_call(self.usage)

    def close(self) -> None:
        """Refuse new calls, and wait for those that the program's threads have left running."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running_count)

    def raise_service_failure(self, error: Exception | None, secrets: frozenset[str]) -> None:
        """Raise ServiceFailure if `error` or a recorded error suggests a failing service."""
        errors = [error] if error is not None else []
        check_outcome(Outcome(usage=self.usage), [*errors, *self.errors.get_errors()], secrets | self.secrets)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if isinstance(instance, LMView):  # A view reports its own calls.
            return
        self.start_call(instance)
        token = thread_local_overrides.set(_CancellableSettings(thread_local_overrides.get(), self.attempt))
        self._calls_by_id[call_id] = (instance, token)
        if self.attempt.bypasses_cache:
            evict_cached_reply(instance, inputs)

    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if call_id in self._calls_by_id:
            lm, token = self._calls_by_id.pop(call_id)
            thread_local_overrides.reset(token)
            self.finish_call(lm, outputs, exception)

    def on_tool_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if isinstance(exception, Exception):
            self.errors.record_tool_error(exception)

    def on_embedding_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        self.on_tool_end(call_id, outputs, exception)

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        # The meter is no callback inside a ChainOfThought.
        predictor = instance.predict if isinstance(instance, dspy.ChainOfThought) else instance
        if isinstance(predictor, dspy.Predict):
            self._predictors_by_call_id[call_id] = predictor

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if (predictor := self._predictors_by_call_id.pop(call_id, None)) is not None:
            self.errors.record_predictor_result(predictor, exception)
        if isinstance(exception, Exception):
            self.errors.record_module_error(exception)

    def _record_history_entry(self, entry: dict[str, Any]) -> None:
        with self._changed:
            if entry.get("usage") and entry.get("cost") is not None:
                self._cost += entry["cost"]
                self._priced_count += 1
            # A call with a text prompt returns texts, so only its history entry has the response.
            if entry.get("prompt") is not None and isinstance(entry.get("response"), lm15.Response):
                self.errors.record_response(entry["model"], entry["response"])


class _HistoryListener:
    """A module's history that stores nothing, so that `max_history_size` cannot drop a cost."""

    def __init__(self, on_entry: Callable[[dict[str, Any]], None]) -> None:
        self.append = on_entry

    def __len__(self) -> int:
        return 0


class _CancellableSettings(dict[str, Any]):
    """DSPy's settings during the call of an LM that has no view, and therefore keeps DSPy's retries.

    DSPy calls no callback between retries, but it reads `send_stream` just before it sends each one.
    """

    def __init__(self, settings: dict[str, Any], attempt: Attempt) -> None:
        super().__init__(settings)
        self._attempt = attempt

    def __getitem__(self, name: str) -> Any:
        if name == "send_stream" and self._attempt.is_cancelled:
            self._attempt.start_lm_call()  # Raises JobCancelled.
        return super().__getitem__(name)


def get_model_info(lm: dspy.BaseLM) -> dict[str, Any]:
    """Return the entry of DSPy's model catalog that prices this LM's calls. It is empty for an unknown model."""
    if not isinstance(lm.engine, str):
        return {}
    try:
        route = resolve(lm)
    except (lm15.UnknownModelError, lm15.UnsupportedFeatureError):  # DSPy sends such a model through LiteLLM.
        provider, _, model = lm.model.partition("/")
        return dict(model_info(provider, model))
    namespaces = lm15._binding_for(lm._providers, route.provider).metadata_namespaces if route.declared else None
    return dict(model_info(route.provider, route.model, namespaces=namespaces))


def get_token_prices(lm: dspy.BaseLM) -> tuple[float, float] | None:
    """Return the dollars per input token and per output token, or None if they are unknown."""
    prices = get_model_info(lm)
    input_price = prices.get("input_cost_per_token")
    output_price = prices.get("output_cost_per_token")
    return None if input_price is None or output_price is None else (input_price, output_price)


def _parse_usage_entry(entry: dict[str, Any]) -> Usage:
    return Usage(
        lm_calls=1,
        input_tokens=entry.get("prompt_tokens") or 0,
        output_tokens=entry.get("completion_tokens") or 0,
        cached_tokens=(entry.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )
