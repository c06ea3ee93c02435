"""Users' rows as `dspy.Example`s whose inputs the program accepts."""

import inspect
import math
import typing
from collections.abc import Collection, Mapping
from typing import Any

import dspy
import numpy as np

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import read_list
from dspy_hbbops.runtime.failures import format_value
from dspy_hbbops.storage.fingerprint import compute_state_digest
from dspy_hbbops.teleprompt.entry_point import get_entry_point
from dspy_hbbops.teleprompt.field_text import is_pil_image

PANDAS_MISSING_TYPES = ("NAType", "NaTType")


def to_example(name: str, row: Any, array_fields: Collection[str] = ()) -> dspy.Example:
    """Return a copy in which a missing value is None and NumPy values, except in `array_fields`, are plain ones."""
    if not isinstance(row, dspy.Example | Mapping):
        raise InputError(f"{name} must be a dspy.Example or a dict, got {type(row).__name__} {format_value(row, ())}.")
    example = row.copy() if isinstance(row, dspy.Example) else dspy.Example({str(key): row[key] for key in row})
    for field, value in example.items():
        if field not in array_fields and type(value) is not str:
            plain_value = _to_plain_value(value)
            is_missing = isinstance(plain_value, float) and math.isnan(plain_value)
            example[field] = None if is_missing else plain_value
    return example


def compute_input_key(example: dspy.Example, fields: Any = None) -> str:
    """Return a key that is equal for examples with equal inputs."""
    return compute_state_digest({field: example.get(field) for field in fields or example._input_keys})


class ProgramInputs:
    """The inputs that a program requires and accepts."""

    def __init__(self, program: dspy.Module) -> None:
        signatures = [module.signature for _, module in program.named_sub_modules(dspy.Predict)]
        input_fields = {name: field for signature in signatures for name, field in signature.input_fields.items()}
        self._output_names = {name for signature in signatures for name in signature.output_fields}
        self._text_names = {name for name, field in input_fields.items() if field.annotation is str}
        self._image_names = {
            name
            for name, field in input_fields.items()
            if dspy.Image.extract_custom_type_from_annotation(field.annotation)
        }
        module = _unwrap_module(program)
        parameters = inspect.signature(get_entry_point(module)).parameters.values()
        named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        self._array_names = {item.name for item in named if "ndarray" in str(item.annotation).lower()}
        self._accepts_any = any(item.kind is item.VAR_KEYWORD for item in parameters)
        self._accepted_names = {item.name for item in named}
        self._required_names = {item.name for item in named if item.default is item.empty}
        if self._accepts_any:
            declared_fields = getattr(getattr(module, "signature", None), "input_fields", {})
            self._accepted_names.update(declared_fields or input_fields)
            self._required_names.update(name for name, field in declared_fields.items() if _is_required(field))

    def read_examples(self, name: str, rows: Any) -> list[dspy.Example]:
        """Return `rows` with their inputs marked. Raises InputError for a row that does not fit the program."""
        return [self._read_example(f"{name}[{index}]", row) for index, row in enumerate(read_list(name, rows))]

    def _read_example(self, name: str, row: Any) -> dspy.Example:
        example = to_example(name, row, self._array_names)
        input_names = set(example.keys()) & (example._input_keys or self._accepted_names)
        self._validate_input_names(name, example, input_names)
        for field in input_names & self._text_names:
            if example[field] is None:
                example[field] = ""
        for field in input_names & self._image_names:
            example[field] = _wrap_images(example[field])
        return example.with_inputs(*input_names)

    def _validate_input_names(self, name: str, example: dspy.Example, input_names: set[str]) -> None:
        marked_names = example._input_keys
        if not marked_names and (ambiguous_names := (input_names - self._required_names) & self._output_names):
            raise InputError(
                f"Cannot tell whether {sorted(ambiguous_names)} in {name} is an input or a label. Mark the inputs "
                "with dspy.Example(...).with_inputs(...)."
            )
        if (missing_names := self._required_names - input_names) or not input_names:
            expected = sorted(missing_names or self._accepted_names) or "with_inputs(...)"
            marks = f", and its marked inputs are {sorted(marked_names)}" if marked_names else ""
            raise InputError(
                f"{name} lacks the program's inputs: {expected}. Its fields are {sorted(example.keys())}{marks}."
            )
        if not self._accepts_any and (extra_names := input_names - self._accepted_names):
            raise InputError(
                f"{name} marks {sorted(extra_names)} as input, but the program takes {sorted(self._accepted_names)}."
            )


def _unwrap_module(module: dspy.Module) -> dspy.Module:
    """Return the module to which ChainOfThought, BestOfN, Refine or `syncify` passes its arguments unchanged."""
    entry_point = get_entry_point(module)
    parameters = inspect.signature(entry_point).parameters.values()
    is_variadic = all(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters)
    is_from_dspy = getattr(entry_point, "__module__", "").startswith("dspy.")
    children = [value for name, value in vars(module).items() if isinstance(value, dspy.Module) and name.isidentifier()]
    if is_variadic and is_from_dspy and len(children) == 1 and not hasattr(module, "signature"):
        return _unwrap_module(children[0])
    return module


def _is_required(field: Any) -> bool:
    return field.is_required() and type(None) not in typing.get_args(field.annotation)


def _to_plain_value(value: Any) -> Any:
    """pandas reads a Parquet list as an array, also inside lists and structs. A matrix is never one of those."""
    if isinstance(value, np.generic) or (
        isinstance(value, np.ndarray) and (value.ndim < 2 or value.dtype.kind in "OU")
    ):
        if value.dtype.kind in "Mm" and value.dtype.name.endswith("[ns]"):
            value = value.astype(f"{value.dtype.kind}8[us]")  # Nanoseconds would become an integer.
        return _to_plain_value(value.tolist()) if value.dtype.kind == "O" else value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_to_plain_value, value))
    if type(value) is dict:
        return {key: _to_plain_value(item) for key, item in value.items()}
    return None if type(value).__name__ in PANDAS_MISSING_TYPES else value


def _wrap_images(value: Any) -> Any:
    """A Hugging Face Dataset yields PIL images, which DSPy would send as their repr."""
    if isinstance(value, list):
        return [_wrap_images(item) for item in value]
    return dspy.Image(value) if is_pil_image(value) else value
