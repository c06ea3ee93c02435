"""Python source that recreates values in another process, without running the script that defined them."""

import dataclasses
import enum
import inspect
import math
import re
import symtable
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import dspy
from pydantic.fields import FieldInfo

from dspy_hbbops.core.errors import InputError

INSTALLATION_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
# What `dspy.LM` keeps as attributes rather than in `kwargs`.
LM_ATTRIBUTES = ("model_type", "cache", "num_retries", "use_developer_role", "engine")


class UnsupportedValue(InputError):
    """A value has no source representation."""


class SourceWriter:
    """Installed modules and those under `code_paths` are imported. Other classes and functions are copied."""

    def __init__(self, code_paths: Sequence[str | Path]) -> None:
        self._code_paths = [Path(path).resolve() for path in code_paths]
        self._module_names = {"dspy"}
        self._statements: list[str] = []
        self._bound_values: dict[str, Any] = {}

    def format_module(self, factories: Mapping[str, str]) -> str:
        """Return a module with one function for each name in `factories`, which returns that expression."""
        imports = "\n".join(f"import {name}" for name in sorted(self._module_names))
        functions = [f"def {name}():\n    return {expression}" for name, expression in factories.items()]
        return "\n\n\n".join([imports, *self._statements, *functions]) + "\n"

    def format_call(self, function: Any, /, *arguments: Any, **keywords: Any) -> str:
        texts = [*map(self.format_value, arguments)]
        texts += [f"{name}={self.format_value(value)}" for name, value in keywords.items()]
        return f"{self.format_value(function)}({', '.join(texts)})"

    def format_value(self, value: Any) -> str:
        """Return an expression for `value`, and add the statements that it needs. Raises UnsupportedValue."""
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or value is ... or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self.format_value, value))}]"
        if type(value) in (tuple, set, frozenset):
            return self.format_call(type(value), list(value))
        if type(value) is dict:
            items = (f"{self.format_value(key)}: {self.format_value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if typing.get_origin(value) is not None:
            return self._format_generic_type(value)
        if isinstance(value, enum.Enum):
            return f"{self.format_value(type(value))}[{value.name!r}]"
        if isinstance(value, re.Pattern):
            return self.format_call(re.compile, value.pattern, value.flags)
        if isinstance(value, type) and issubclass(value, dspy.Signature) and value is not dspy.Signature:
            return self._format_signature(value)
        if isinstance(value, FieldInfo):
            return self._format_field(value)
        if type(value) is dspy.LM:
            return self._format_lm(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self.format_call(type(value), **arguments)
        return self._format_reference(value)

    def _format_generic_type(self, annotation: Any) -> str:
        origin = typing.get_origin(annotation)
        arguments = [None if item is types.NoneType else item for item in typing.get_args(annotation)]
        name = self.format_value(typing.Union if origin is types.UnionType else origin)
        return f"{name}[{', '.join(map(self.format_value, arguments))}]" if arguments else name

    def _format_signature(self, signature: type[dspy.Signature]) -> str:
        """By its fields, because a signature from a string or a notebook has no source."""
        fields = {name: (field.annotation, field) for name, field in signature.fields.items()}
        return self.format_call(dspy.make_signature, fields, signature.instructions)

    def _format_field(self, field: FieldInfo) -> str:
        keywords: dict[str, Any] = {"json_schema_extra": field.json_schema_extra}
        for constraint in field.metadata:
            keywords |= vars(constraint) if hasattr(constraint, "__dict__") else dataclasses.asdict(constraint)
        if field.default_factory is not None:
            keywords["default_factory"] = field.default_factory
        elif not field.is_required():
            keywords["default"] = field.default
        self._module_names.add("pydantic")
        return f"pydantic.Field({', '.join(f'{name}={self.format_value(item)}' for name, item in keywords.items())})"

    def _format_lm(self, lm: dspy.LM) -> str:
        """Without `api_key`, the provider's environment variable applies."""
        settings = {**{name: getattr(lm, name) for name in LM_ATTRIBUTES}, **lm.kwargs}
        settings.pop("api_key", None)
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings.pop("max_completion_tokens")
        return self.format_call(dspy.LM, lm.model, **settings)

    def _format_reference(self, value: Any) -> str:
        if isinstance(value, types.ModuleType):
            if not self._is_importable(value):
                raise UnsupportedValue(f"the module {value.__name__} is neither installed nor in code_paths")
            self._module_names.add(value.__name__)
            return value.__name__
        name = getattr(value, "__name__", None)
        if not isinstance(name, str):
            raise UnsupportedValue(f"an instance of {type(value).__name__} cannot be written as source")
        if getattr(dspy, name, None) is value:
            return f"dspy.{name}"
        module = sys.modules.get(getattr(value, "__module__", ""))
        if module is not None and self._is_importable(module) and getattr(module, name, None) is value:
            return name if module.__name__ == "builtins" else f"{self._format_reference(module)}.{name}"
        self._copy_definition(name, value)
        return name

    def _is_importable(self, module: types.ModuleType) -> bool:
        package_name = module.__name__.partition(".")[0]
        if package_name == "__main__":
            return False
        if package_name in sys.stdlib_module_names or package_name in ("dspy", "dspy_hbbops"):
            return True
        path = Path(getattr(module, "__file__", None) or "").resolve()
        is_installed = not INSTALLATION_DIRECTORIES.isdisjoint(path.parts)
        return is_installed or any(map(path.is_relative_to, self._code_paths))

    def _copy_definition(self, name: str, definition: Any) -> None:
        if not name.isidentifier() or inspect.ismethod(definition):
            raise UnsupportedValue(f"{name} is a lambda or a bound method, and only a def or a class can be copied")
        if not self._bind_name(name, definition):
            return
        try:
            source = inspect.getsource(definition).rstrip()
        except (OSError, TypeError) as error:
            raise UnsupportedValue(f"the source of {name} is not available") from error
        if source[0].isspace():
            # Dedenting would also change the lines of a string literal.
            source = f"if True:\n{source}"
        namespace = _get_namespace(definition)
        for global_name in sorted(set(_iter_global_names(symtable.symtable(source, name, "exec"))) & namespace.keys()):
            self._copy_global(global_name, namespace[global_name])
        self._statements.append(source)

    def _copy_global(self, name: str, value: Any) -> None:
        if self._bound_values.get(name, self) is value:
            return
        try:
            expression = self.format_value(value)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"the code uses the global {name}: {error}") from error
        if expression != name and self._bind_name(name, value):
            self._statements.append(f"{name} = {expression}")

    def _bind_name(self, name: str, value: Any) -> bool:
        """Return False if `name` is bound to `value` already."""
        if name not in self._bound_values:
            self._bound_values[name] = value
            return True
        if self._bound_values[name] is not value:
            raise UnsupportedValue(f"two of the copied modules define {name} differently")
        return False


def _get_namespace(definition: Any) -> dict[str, Any]:
    """Return the globals and the closure variables that a class or a function can refer to."""
    namespace = dict(vars(sys.modules[definition.__module__])) if definition.__module__ in sys.modules else {}
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    for function in filter(inspect.isfunction, members):
        namespace |= inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


def _iter_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class body falls back on the global for a name that it also assigns, as in `LABELS = LABELS`.
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _iter_global_names(child)
