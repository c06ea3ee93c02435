"""Copying programs and examples, so that what one call writes reaches neither another call nor the caller.

`copy.deepcopy` does not fit: it fails on locks and connections, duplicates indexes and models, drops a module's
callbacks, and takes longer than a call to a fast LM.
"""

import copy
import dis
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import dspy
import numpy as np
import pydantic

from dspy_hbbops.teleprompt.field_text import is_pil_image

# Roughly the most values copied for one attribute. A container divides its limit among its items.
MAX_COPIED_VALUES = 1_024
# A container above its limit is copied without its items, and shared if it is this many times above.
SHALLOW_COPY_FACTOR = 128
# Arrays and data frames are copied up to this many elements for each value of the limit.
ARRAY_COPY_FACTOR = 1_024
MAX_RECORD_FIELDS = 32
# Earlier optimizers leave these on a program, and they hold whole programs.
OPTIMIZER_ATTRIBUTES = frozenset({"candidate_programs", "mb_candidate_programs", "trial_logs", "detailed_results"})

IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, type(None), type, type(dspy.Signature)})
CONTAINER_TYPES = (dict, list, tuple, set, deque)
NEUTRAL_BASE_MODULES = frozenset({"abc", "typing", "collections", "collections.abc", "cachetools"})
LOCK_MODULES = frozenset({"_thread", "threading", "asyncio.locks"})
RESOURCE_METHODS = ("close", "__del__", "__exit__", "__aexit__")
CACHED_FUNCTION_TYPE = type(functools.cache(len))


class Copier:
    """Copies modules, containers and the user's plain objects. Shares clients, indexes and whatever holds a lock.

    One instance preserves the aliasing among all values that it copies.

    Args:
        replace_lm: Returns what stands for an LM in the copy. By default LMs are shared.
        copies_state: If False, only modules and the values that directly hold one are copied, and not even those if
            their methods assign attributes, which a copy would lose.

    Attributes:
        modules: The module copies made so far.
    """

    def __init__(self, replace_lm: Callable[[dspy.BaseLM], Any] | None = None, copies_state: bool = True) -> None:
        self._replace_lm = replace_lm
        self._copies_state = copies_state
        self._memo: dict[int, Any] = {}
        self._user_packages: set[str] = set()
        self.modules: list[dspy.Module] = []

    @property
    def visited_values(self) -> Iterable[Any]:
        """The copies and the shared objects so far."""
        return self._memo.values()

    def copy_value(self, value: Any, limit: int = MAX_COPIED_VALUES) -> Any:
        if type(value) in IMMUTABLE_TYPES:
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value  # Ends a cycle through a tuple or a function.
            self._memo[id(value)] = self._create_copy(value, limit)
        return self._memo[id(value)]

    def _create_copy(self, value: Any, limit: int) -> Any:
        if type(value) is dict and self._copies_state and len(value) <= MAX_RECORD_FIELDS and _is_flat(value.values()):
            return value.copy()  # The rows of a corpus are most of what a large program holds.
        if isinstance(value, CONTAINER_TYPES):
            with suppress(TypeError):  # A subclass that is frozen or has its own constructor is shared.
                return self._copy_container(value, limit)
            return value
        if isinstance(value, dspy.Example):
            return self._copy_example(value, limit) if self._copies_state else value
        if isinstance(value, dspy.BaseLM):
            return value if self._replace_lm is None else self._replace_lm(value)
        value_type: type = type(value)
        if not self._copies_state and _assigns_attributes(value_type):
            return value
        if isinstance(value, dspy.Module):
            return self._copy_module(value)
        if isinstance(value, MethodType | FunctionType | functools.partial | CACHED_FUNCTION_TYPE):
            return self._copy_function(value, limit)
        if is_module_holder(value):
            return self._copy_object(value, limit)
        return self._copy_state(value, limit) if self._copies_state else value

    def _copy_container(self, container: Any, limit: int) -> Any:
        size = len(container)
        items = container.values() if isinstance(container, dict) else container
        if size > SHALLOW_COPY_FACTOR * max(1, limit):
            return container
        if not self._copies_state and not any(isinstance(item, dspy.Module | dspy.BaseLM) for item in items):
            return container
        if size > limit or isinstance(container, set) or _is_flat(items):
            return copy.copy(container)
        item_limit = limit // sum(type(item) not in IMMUTABLE_TYPES for item in items)
        if isinstance(container, tuple):
            copies = [self.copy_value(item, item_limit) for item in container]
            return tuple.__new__(type(container), copies) if hasattr(container, "_fields") else type(container)(copies)
        duplicate = self._memo[id(container)] = copy.copy(container)
        if duplicate is not container:  # An immutable subclass is its own copy.
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                if (item_copy := self.copy_value(item, item_limit)) is not item:
                    duplicate[key] = item_copy
        return duplicate

    def _copy_example(self, example: dspy.Example, limit: int) -> dspy.Example:
        duplicate = object.__new__(type(example))
        fields = example._store
        is_flat = _is_flat(fields.values())  # The usual case, for up to 32 demos a call.
        vars(duplicate).update(vars(example), _store=dict(fields) if is_flat else self.copy_value(fields, limit))
        if input_keys := vars(example).get("_input_keys"):
            vars(duplicate)["_input_keys"] = set(input_keys)
        return duplicate

    def _copy_module(self, module: dspy.Module) -> dspy.Module:
        module_type = type(module)
        if hasattr(module_type, "__deepcopy__") and copy.deepcopy(module) is module:
            return module
        if not module_type.__module__.startswith("dspy."):
            self._user_packages.add(_get_package(module_type))  # It may be installed like a library.
        duplicate = self._memo[id(module)] = object.__new__(module_type)
        self.modules.append(duplicate)
        attributes = vars(duplicate)
        for name, value in vars(module).items():
            if name in ("history", "callbacks") and type(value) is list:
                attributes[name] = list(value) if name == "callbacks" else self._copy_history(value)
            elif name not in OPTIMIZER_ATTRIBUTES:
                attributes[name] = self.copy_value(value)
        return duplicate

    def _copy_history(self, history: list[Any]) -> list[Any]:
        """Drop DSPy's records of LM calls. A program may keep its own data under the same name."""
        return [self.copy_value(entry) for entry in history if not (isinstance(entry, dict) and "uuid" in entry)]

    def _copy_function(self, function: Any, limit: int) -> Any:
        """Rebind a callable that refers to a copied object, which would otherwise reach the original program."""
        if isinstance(function, MethodType):
            return MethodType(function.__func__, self.copy_value(function.__self__, limit))
        if isinstance(function, functools.partial):
            parts = (function.func, function.args, function.keywords)
            inner, arguments, keywords = (self.copy_value(part, limit) for part in parts)
            duplicate = type(function)(inner, *arguments, **keywords)
            vars(duplicate).update(vars(function))
            return duplicate
        if isinstance(function, FunctionType):
            return self._copy_closure(function)
        inner = self.copy_value(function.__wrapped__, limit)
        return function if inner is function.__wrapped__ else functools.lru_cache(**function.cache_parameters())(inner)

    def _copy_closure(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        new_cells = tuple(map(self._copy_cell, cells))
        if all(new_cell is cell for new_cell, cell in zip(new_cells, cells, strict=True)):
            return function
        duplicate = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, new_cells)
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
            setattr(duplicate, name, getattr(function, name))
        vars(duplicate).update(vars(function))
        return duplicate

    def _copy_cell(self, cell: CellType) -> CellType:
        """Variables other than modules, LMs and functions belong to the enclosing scope, and stay shared."""
        with suppress(ValueError):  # The variable has no value yet.
            content = cell.cell_contents
            target = content.__self__ if isinstance(content, MethodType) else content
            if isinstance(target, dspy.Module | dspy.BaseLM | FunctionType):
                content_copy = self.copy_value(content)
                return cell if content_copy is content else CellType(content_copy)
        return cell

    def _copy_state(self, value: Any, limit: int) -> Any:
        if isinstance(value, np.ndarray) or (_get_package(type(value)) == "pandas" and hasattr(value, "iloc")):
            return value.copy() if value.size <= ARRAY_COPY_FACTOR * limit else value
        if is_pil_image(value) and hasattr(value, "getbands"):
            image = value.copy()
            image.format = value.format
            return image
        if type(value) in (bytearray, random.Random, np.random.Generator, np.random.RandomState):
            return copy.deepcopy(value)
        if isinstance(value, type) or _is_resource(value):
            return value
        if isinstance(value, pydantic.BaseModel | SimpleNamespace):
            return self._copy_object(value, limit)
        if not all(_is_user_class(cls) or _get_package(cls) in self._user_packages for cls in type(value).__mro__):
            return value
        return copy.deepcopy(value) if hasattr(value, "__deepcopy__") else self._copy_object(value, limit)

    def _copy_object(self, value: Any, limit: int) -> Any:
        value_type: type = type(value)
        is_model = isinstance(value, pydantic.BaseModel | SimpleNamespace)
        try:
            duplicate = self._memo[id(value)] = copy.copy(value) if is_model else object.__new__(value_type)
        except TypeError:  # An extension type.
            return value
        attributes = getattr(value, "__dict__", {})
        # The limit is halved rather than divided, which bounds the depth and leaves small objects whole.
        attribute_limit = limit // 2
        for name, item in attributes.items():
            vars(duplicate)[name] = self.copy_value(item, attribute_limit) if limit else item
        for slot in () if is_model else _get_slots(value_type):
            with suppress(AttributeError):  # The slot has no value.
                item = slot.__get__(value)
                slot.__set__(duplicate, self.copy_value(item, attribute_limit) if limit else item)
        return duplicate


def is_module_holder(value: Any) -> bool:
    """Return whether `value` is a helper object with a DSPy module among its attributes."""
    attributes = getattr(value, "__dict__", None)
    return (
        type(attributes) is dict
        and not isinstance(value, type(sys) | FunctionType)
        and any(isinstance(item, dspy.Module) for item in attributes.values())
    )


def _is_flat(items: Iterable[Any]) -> bool:
    return IMMUTABLE_TYPES.issuperset(map(type, items))


def _is_resource(value: Any) -> bool:
    """An object that can be closed or that holds a lock is meant to be shared between threads."""
    if any(hasattr(type(value), name) for name in RESOURCE_METHODS):
        return True
    return any(type(item).__module__ in LOCK_MODULES for item in getattr(value, "__dict__", {}).values())


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


@functools.lru_cache(maxsize=1_024)
def _is_user_class(cls: type) -> bool:
    """True also for the base classes that add no hidden state."""
    if cls is object or cls.__module__ in NEUTRAL_BASE_MODULES or cls.__module__ == "__main__":
        return True
    path = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return _get_package(cls) not in sys.stdlib_module_names and not ("site-packages" in path or "dist-packages" in path)


@functools.lru_cache(maxsize=1_024)
def _assigns_attributes(cls: type) -> bool:
    """Return whether a method that the user wrote, other than `__init__`, assigns an attribute."""
    user_classes = [base for base in cls.__mro__ if _get_package(base) not in ("dspy", "builtins")]
    methods = [item for base in user_classes for name, item in vars(base).items() if name != "__init__"]
    functions = [inspect.unwrap(method) for method in methods if isinstance(method, FunctionType)]
    return any(step.opname == "STORE_ATTR" for function in functions for step in dis.get_instructions(function))


@functools.lru_cache(maxsize=1_024)
def _get_slots(cls: type) -> list[MemberDescriptorType]:
    return [item for base in cls.__mro__ for item in vars(base).values() if isinstance(item, MemberDescriptorType)]
