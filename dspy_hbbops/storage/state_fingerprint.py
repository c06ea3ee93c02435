"""A digest of all user code and data that a program or a metric can reach.

It is stricter than the run identity: a log or a clock changes it too. So a mismatch leads to probe calls, not to a
refusal, and what it covers may change between releases.
"""

import functools
import hashlib
import inspect
import logging
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from dspy_hbbops.core.secrets import SECRET_NAME
from dspy_hbbops.storage.fingerprint import (
    ADDRESS,
    compute_digest,
    get_attributes,
    get_bound_variables,
    get_instructions,
    get_operand_names,
    get_operations,
)

MAX_VISITED_VALUES = 1_000_000
# Code that uses one of these names may read a file, the environment or a remote service.
INPUT_NAMES = re.compile(r"read(lines?|_\w+)?|load(txt|_\w+)?|execute|urlopen|environ|getenv|check_output|DictReader")
OUTPUT_NAMES = re.compile(r"write\w*|print|dump")
INPUT_MODULES = re.compile(
    r"(_?sqlite3|_io|dbm|shelve|socket|subprocess|http|urllib\.request|urllib3|requests|httpx|aiohttp|openai|anthropic"
    r"|litellm|dspy\.retrievers|dspy\.dsp\.colbertv2|dspy\.predict\.retrieve)\b"
)
# The behavior of these packages' objects is in their attributes. Other packages' objects may hide a connection.
TRANSPARENT_PACKAGES = {"dspy", "dspy_hbbops", "pydantic", "pydantic_core", "numpy", *sys.stdlib_module_names}
# DSPy's own bookkeeping on a module.
INCIDENTAL_ATTRIBUTES = ("stage", "history", "traces", "callbacks")
INCIDENTAL_TYPES = (logging.Logger, threading.Thread, threading.Event, threading.Condition, threading.Semaphore)


class _UnknownState(Exception):
    """A value depends on something outside the process's memory, or is too large to hash."""


def compute_state_fingerprint(roots: Iterable[Any]) -> str | None:
    """Return the digest of everything that `roots` can reach, or None if a digest cannot cover their behavior."""
    try:
        return _StateHasher().hash_values(roots)
    except Exception:  # Users' objects may raise anything on inspection.
        return None


class _StateHasher:
    """Hashes an object graph breadth first, so that its depth is no limit."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256(sys.implementation.cache_tag.encode())
        self._queue: deque[Any] = deque()
        # It holds the objects, so that their ids are not reused.
        self._visited: dict[int, Any] = {}

    def hash_values(self, roots: Iterable[Any]) -> str:
        self._queue.extend(roots)
        for _ in range(MAX_VISITED_VALUES):
            if not self._queue:
                return self._digest.hexdigest()
            value = self._queue.popleft()
            if isinstance(value, str | bytes | int | float | None):
                self._add_text(repr(value))
            elif isinstance(value, tuple | frozenset):
                self._queue.extend(self._expand_value(value))  # Python shares equal constants unpredictably.
            elif id(value) in self._visited:
                self._add_text(f"visited {type(value).__name__}")
            else:
                self._visited[id(value)] = value
                self._queue.extend(self._expand_value(value))
        raise _UnknownState

    def _add_text(self, text: str) -> None:
        self._digest.update(text.encode(errors="backslashreplace") + b"\0")

    def _expand_value(self, value: Any) -> Iterable[Any]:
        """Hash what belongs to `value` itself, and return the values that it refers to."""
        self._add_text(type(value).__name__)
        if isinstance(value, list | tuple | deque):
            return [len(value), *value]
        if isinstance(value, set | frozenset):
            return [compute_digest(value)]
        if isinstance(value, dict):
            return [len(value), *(item for pair in value.items() for item in pair)]
        if isinstance(value, FunctionType):
            return self._expand_function(value)
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, ModuleType):
            return [_check_module(value.__name__)]
        if isinstance(value, type):
            return _expand_class(value)
        return _expand_object(value)

    def _expand_function(self, function: FunctionType) -> list[Any]:
        module_name = _check_module(function.__globals__.get("__name__") or "")
        if not _is_user_module(module_name):
            return [function.__qualname__, getattr(function, "__wrapped__", None)]
        instructions = get_instructions(function)
        global_names = get_operand_names(instructions, "LOAD_GLOBAL")
        attribute_names = get_operand_names(instructions, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        _check_names([*global_names, *attribute_names])
        for imported_name in get_operand_names(instructions, "IMPORT_NAME"):
            if _get_package(_check_module(imported_name)) not in TRANSPARENT_PACKAGES:
                raise _UnknownState  # The module may not be loaded yet.
        self._add_text(compute_digest(get_operations(instructions)))
        bound_variables = get_bound_variables(function)
        values = [function.__globals__.get(name) for name in global_names]
        values += [value for variables in bound_variables for value in variables.values()]
        # The list grows during the loop, which follows chains such as package.module.function.
        expanded_modules = set()
        for value in values:
            if isinstance(value, ModuleType) and value not in expanded_modules and _is_user_module(value.__name__):
                expanded_modules.add(value)
                values += [vars(value).get(name) for name in attribute_names]
        return values


def _expand_class(value: type) -> list[Any]:
    if not _is_user_module(_check_module(value.__module__)):
        return [value.__qualname__]
    members = {
        name: member
        for name, member in vars(value).items()
        if isinstance(member, FunctionType) or not (name.startswith("__") or name == "_abc_impl")
    }
    members.pop("__init__", None)  # Its effect is in the instance's attributes.
    return [value.__qualname__, value.__bases__, members]


def _expand_object(value: Any) -> list[Any]:
    class_names = [owner.__name__ for owner in type(value).__mro__]
    if "BaseLM" in class_names:
        return [value.model, _select_lm_settings(value.kwargs)]
    if isinstance(value, INCIDENTAL_TYPES):
        return []
    if hasattr(type(value), "tobytes") and getattr(value, "dtype", None) != "object":
        return [hashlib.sha256(value.tobytes()).hexdigest()]
    module_name = _check_module(type(value).__module__)
    is_user_object = _is_user_module(module_name)
    if not is_user_object and _get_package(module_name) not in TRANSPARENT_PACKAGES:
        raise _UnknownState
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    attributes = get_attributes(value)
    if "BaseModule" in class_names:
        attributes = {name: item for name, item in attributes.items() if name not in INCIDENTAL_ATTRIBUTES}
    if is_user_object or (attributes and _get_package(module_name) != "pathlib"):
        return [type(value), attributes]
    return [ADDRESS.sub("", repr(value))]


def _select_lm_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Unlike the run identity, this keeps `api_base`, because another endpoint may serve another model."""
    return {
        name: value
        for name, value in sorted(settings.items())
        if name not in ("timeout", "num_retries") and not SECRET_NAME.search(name)
    }


def _check_names(names: list[str]) -> None:
    opens_for_reading = "open" in names and not any(map(OUTPUT_NAMES.fullmatch, names))
    if opens_for_reading or any(map(INPUT_NAMES.fullmatch, names)):
        raise _UnknownState


def _check_module(module_name: str) -> str:
    if INPUT_MODULES.match(module_name):
        raise _UnknownState
    return module_name


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _is_user_module(module_name: str) -> bool:
    if _get_package(module_name) in TRANSPARENT_PACKAGES:
        return False
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return "site-packages" not in path and "dist-packages" not in path
