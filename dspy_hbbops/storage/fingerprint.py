"""Digests of data and code that are stable across processes, to tell whether a run may resume.

Journals store these digests, so a change to what they cover makes existing runs impossible to resume.
"""

import ast
import dis
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel

from dspy_hbbops.core.secrets import SECRET_NAME

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Shorter values under a name such as `key` are field names, not credentials.
MIN_CREDENTIAL_LENGTH = 20
# dspy.Predict's `stage` is a random id, and `score` is left by an earlier compile.
INCIDENTAL_ATTRIBUTES = ("stage", "score")
# Their code changes with upgrades, which should not forbid a resume.
LIBRARIES = {"dspy", "pydantic", "torch", *sys.stdlib_module_names}
# Objects that are nested more deeply in one another count by their class name only.
MAX_OBJECT_DEPTH = 12

# Returns what identifies an object that the caller knows more about, or None.
ObjectDescriber = Callable[[Any], Any]


def compute_digest(value: Any) -> str:
    """Return a digest in which a plain object counts by its public constants, so that its caches do not count."""
    return _hash_json(_to_canonical_json(value, parent_ids=None))


def compute_state_digest(value: Any) -> str:
    """Return a digest that covers the whole state of plain objects. For builtin data it equals `compute_digest`."""
    return _hash_json(_to_canonical_json(value, parent_ids=()))


def get_code_identity(name: str, function: Any, describe: ObjectDescriber = lambda value: None) -> dict[str, str]:
    """Return the identity entries for a function, a callable object or a module.

    Bytecode changes between Python versions, so its entry is named for one version and is compared only within it.
    """
    inner_function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    visitor = _CodeVisitor(describe)
    visitor.visit_value(function)
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {
        name: getattr(inner_function, "__name__", type(inner_function).__name__),
        f"{name} code (Python {python_version})": compute_digest(visitor.get_fingerprint_data()),
    }


def get_instructions(function: FunctionType) -> list[dis.Instruction]:
    """Return the bytecode of a function and of the functions that it defines."""
    return [instruction for code in _iter_nested_code(function.__code__) for instruction in dis.get_instructions(code)]


def get_operations(instructions: list[dis.Instruction]) -> list[list[Any]]:
    """Return each operation with its operand by value, so that a new docstring or comment changes nothing."""
    return [
        [instruction.opname, isinstance(instruction.argval, CodeType) or instruction.argval]
        for instruction in instructions
        if instruction.opname != "NOP"
    ]


def get_operand_names(instructions: list[dis.Instruction], *operation_names: str) -> list[str]:
    return sorted({instruction.argval for instruction in instructions if instruction.opname in operation_names})


def get_bound_variables(function: FunctionType) -> list[Mapping[Any, Any]]:
    """Return the closure, the positional defaults and the keyword defaults."""
    closure = dict(zip(function.__code__.co_freevars, map(_get_cell_value, function.__closure__ or ()), strict=True))
    return [closure, dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__ or {}]


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes in an object's `__dict__` and `__slots__`."""
    attributes = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        for name, descriptor in vars(owner).items() if "__slots__" in vars(owner) else ():
            if inspect.ismemberdescriptor(descriptor) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return attributes


class _CodeVisitor:
    """Collects code, the helpers that it calls in its own module, and the constants that configure it."""

    def __init__(self, describe: ObjectDescriber) -> None:
        self._describe = describe
        # It holds the objects, so that their ids are not reused.
        self._visited: dict[int, Any] = {}
        self._code: list[Any] = []
        self._variables: list[Mapping[Any, Any]] = []
        self._assigned_names: set[str] = set()

    def get_fingerprint_data(self) -> list[Any]:
        """Variables that any of the code assigns to are counters and caches, and are left out."""
        return [self._code, [_select_constants(variables, self._assigned_names) for variables in self._variables]]

    def visit_value(self, value: Any) -> None:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, functools.partial):
            self.visit_value(value.func)
            self._visit_variables(dict(enumerate(value.args)))
            self._visit_variables(value.keywords)
        elif inspect.ismethod(value):
            self.visit_value(value.__func__)
            self.visit_value(value.__self__)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif not isinstance(value, type):
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        instructions = get_instructions(function)
        self._assigned_names.update(get_operand_names(instructions, "STORE_DEREF", "STORE_ATTR"))
        if not _is_library(function.__globals__.get("__name__")):
            self._code += get_operations(instructions)
            self._visit_globals(function, get_operand_names(instructions, "LOAD_GLOBAL"))
        for variables in get_bound_variables(function):
            self._visit_variables(variables)

    def _visit_globals(self, function: FunctionType, names: list[str]) -> None:
        literals = _parse_global_literals("".join(linecache.getlines(function.__code__.co_filename)))
        used_literals = {name: literals[name] for name in names if name in literals}
        self._code.append({name: value for name, value in used_literals.items() if not _is_credential(name, value)})
        for value in map(function.__globals__.get, names):
            is_helper = callable(value) and getattr(value, "__module__", None) == function.__module__
            if is_helper or self._describe(value) is not None:
                self.visit_value(value)

    def _visit_object(self, value: Any) -> None:
        description = self._describe(value)
        self._code.append([type(value).__name__, description])
        user_classes = [owner for owner in type(value).__mro__ if not _is_library(owner.__module__)]
        for name, method in (member for owner in user_classes for member in vars(owner).items()):
            if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__"):
                self.visit_value(method)
        attributes = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes:
            self.visit_value(attributes["__wrapped__"])
        # An LM's attributes, such as its retries, may change. Its description has those that may not.
        if description is None or hasattr(type(value), "named_predictors"):
            public = _select_public(attributes)
            self._visit_variables({name: item for name, item in public.items() if name not in INCIDENTAL_ATTRIBUTES})

    def _visit_variables(self, variables: Mapping[Any, Any]) -> None:
        self._variables.append(variables)
        for value in variables.values():
            if isinstance(value, FunctionType | functools.partial) or self._describe(value) is not None:
                self.visit_value(value)


def _hash_json(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _to_canonical_json(value: Any, parent_ids: tuple[int, ...] | None) -> Any:
    """`parent_ids` identifies the enclosing plain objects. With None, only the public constants of such count."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_to_canonical_json(item, parent_ids) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(_hash_json(_to_canonical_json(item, parent_ids)) for item in value)
    if isinstance(value, type | FunctionType):
        return value.__qualname__
    if isinstance(value, BaseModel):
        # A subclass may override __iter__, as dspy.Reasoning does.
        return _to_canonical_json(dict(BaseModel.__iter__(value)), parent_ids)
    if isinstance(value, Mapping) or hasattr(type(value), "items"):
        pairs = ([str(key), _to_canonical_json(item, parent_ids)] for key, item in value.items())
        return sorted(pairs, key=lambda pair: pair[0])
    if hasattr(value, "tolist"):
        return _to_canonical_json(value.tolist(), parent_ids)
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if parent_ids is not None and (state := _get_hidden_state(value)):
        if id(value) in parent_ids or len(parent_ids) >= MAX_OBJECT_DEPTH:
            return type(value).__name__
        return [type(value).__name__, _to_canonical_json(state, (*parent_ids, id(value)))]
    if type(value).__repr__ is object.__repr__:
        constants = _select_constants(_select_public(getattr(value, "__dict__", {})), set())
        return [type(value).__name__, _to_canonical_json(constants, parent_ids)]
    return ADDRESS.sub("", repr(value))


def _get_hidden_state(value: Any) -> dict[str, Any]:
    """Return the attributes of an object whose repr may omit some of its data."""
    has_reliable_repr = _is_library(type(value).__module__) or hasattr(type(value), "__members__")
    if type(value).__repr__ is not object.__repr__ and has_reliable_repr:
        return {}
    return get_attributes(value)


def _select_public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def _select_constants(variables: Mapping[Any, Any], assigned_names: set[str]) -> dict[Any, Any]:
    return {
        name: value
        for name, value in variables.items()
        if _is_constant(value) and name not in assigned_names and not _is_credential(name, value)
    }


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, str | bytes | int | float | None)


def _is_credential(name: Any, value: Any) -> bool:
    return isinstance(value, str) and len(value) >= MIN_CREDENTIAL_LENGTH and bool(SECRET_NAME.search(str(name)))


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in LIBRARIES


@functools.lru_cache(maxsize=16)
def _parse_global_literals(source: str) -> dict[str, Any]:
    """Return the globals that a file sets to a literal. Computed ones, such as paths and clocks, vary between runs."""
    literals = {}
    with suppress(SyntaxError):
        for node in ast.parse(source).body:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                with suppress(ValueError, TypeError):
                    literals[ast.unparse(target)] = ast.literal_eval(node.value)
    return literals


def _iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_nested_code(constant)


def _get_cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
