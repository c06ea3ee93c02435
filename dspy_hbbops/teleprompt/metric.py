"""Calling a metric with the arguments that it accepts."""

import copy
import dis
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.entry_point import call_synchronously, get_entry_point

# What follows the example and the prediction in a call from GEPA.
OPTIONAL_PARAMETERS = ("trace", "pred_name", "pred_trace")
MAX_PARAMETERS = 2 + len(OPTIONAL_PARAMETERS)


class Metric:
    """A sync or async metric with two parameters, three with a trace, or GEPA's five.

    Attributes:
        function: The user's function, callable object or module.
        gives_feedback: Whether it accepts GEPA's `pred_name` and `pred_trace`.
        has_predictor_feedback: Whether it also uses them or the trace, so that a call per predictor can add anything.
    """

    def __init__(self, function: Any) -> None:
        if not callable(function) or isinstance(function, type):
            raise InputError(f"metric must be a function of an example and a prediction, got {function!r}.")
        self.function = function
        entry_point = get_entry_point(function) if isinstance(function, dspy.Module) else function
        signature = inspect.signature(entry_point)
        parameters = signature.parameters.values()
        positional = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
        is_variadic = any(item.kind is item.VAR_POSITIONAL for item in parameters)
        required_count = sum(item.default is item.empty for item in positional)
        if required_count > MAX_PARAMETERS or (len(positional) < 2 and not is_variadic):
            raise InputError(
                f"metric must take an example and a prediction, and may take a trace; it takes {signature}."
            )
        self._min_optional_count = max(0, required_count - 2)
        positional_names = _get_optional_names(positional[2:])
        self._positional_count = 1 if is_variadic and len(positional) <= 2 else len(positional_names)
        self._keyword_names = {name for name in OPTIONAL_PARAMETERS if name in signature.parameters}
        self.gives_feedback = len(positional_names) == len(OPTIONAL_PARAMETERS) or "pred_name" in self._keyword_names
        optional_names = {*positional_names, *self._keyword_names}
        self.has_predictor_feedback = self.gives_feedback and _may_read_variables(entry_point, optional_names)

    def __call__(
        self,
        example: dspy.Example,
        prediction: Any,
        trace: list[Any] | None = None,
        pred_name: str | None = None,
        pred_trace: list[Any] | None = None,
    ) -> Any:
        """Return the metric's value. An argument that is None is passed only where the metric requires it."""
        values = [trace, pred_name, pred_trace]
        provided_count = sum(value is not None for value in values)
        count = max(self._min_optional_count, min(provided_count, self._positional_count))
        remaining = zip(OPTIONAL_PARAMETERS[count:], values[count:], strict=True)
        keywords = {name: value for name, value in remaining if value is not None and name in self._keyword_names}
        return call_synchronously(self.function, example, prediction, *values[:count], **keywords)

    def replace_function(self, function: Any) -> "Metric":
        """Return this metric for a copy of its function, without inspecting the signature again."""
        metric = copy.copy(self)
        metric.function = function
        return metric


def get_feedback(value: Any) -> Any:
    """Return the `feedback` of a metric's value, or None."""
    return value.get("feedback") if isinstance(value, Mapping) else getattr(value, "feedback", None)


def _get_optional_names(parameters: list[inspect.Parameter]) -> list[str]:
    """Return the leading `parameters` that stand for OPTIONAL_PARAMETERS. `threshold=0.5` is the metric's own."""
    names = []
    for parameter, expected_name in zip(parameters, OPTIONAL_PARAMETERS, strict=False):
        if (
            parameter.name != expected_name
            and parameter.default is not None
            and parameter.default is not parameter.empty
        ):
            break
        names.append(parameter.name)
    return names


def _may_read_variables(function: Callable[..., Any], names: set[str]) -> bool:
    """False only if the bytecode shows that `function` ignores these parameters."""
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__wrapped__") or {"locals", "vars"} & set(code.co_names):
        return True
    # From Python 3.13, one instruction can name two variables.
    operands = [
        step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code)
    ]
    return any(name in operand for operand in operands for name in names)
