"""How a DSPy module is called: synchronously or not, and with which parameters."""

import inspect
from collections.abc import Callable
from typing import Any

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.event_loop import wait_for_result


def get_entry_point(module: dspy.Module) -> Callable[..., Any]:
    """Return the bound `forward`, or `aforward` if there is none. Raises InputError if there is neither."""
    name = "aforward" if _is_async(module) else "forward"
    # Reading `module.forward` makes DSPy log a warning.
    if not hasattr(type(module), name) and name not in vars(module):
        raise InputError(f"{type(module).__name__} must define forward or aforward.")
    entry_point: Callable[..., Any] = object.__getattribute__(module, name)
    return entry_point


def call_synchronously(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function or a module, sync or async, and return its final result."""
    if isinstance(function, dspy.Module) and _is_async(function):
        function = function.acall
    result = function(*args, **kwargs)
    return wait_for_result(result) if inspect.isawaitable(result) else result


def _is_async(module: dspy.Module) -> bool:
    """True after `dspy.syncify` too, whose `forward` would start a new event loop for every call."""
    return not hasattr(type(module), "forward") and hasattr(type(module), "aforward")
