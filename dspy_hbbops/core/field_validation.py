"""Validating the fields of a method's components when they are constructed, so before any call is paid for."""

import math
import numbers

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import validate_integer


def normalize_integer_fields(component: object, **minimums: int) -> None:
    """Validate the named fields of a frozen dataclass and store them as ints, so that `eta=2.0` equals `eta=2`."""
    for name, minimum in minimums.items():
        object.__setattr__(component, name, validate_integer(name, getattr(component, name), minimum))


def normalize_real_field(component: object, name: str, minimum: float, maximum: float = math.inf) -> None:
    """Validate that the field is a finite number in [minimum, maximum], and store it as a built-in number."""
    value = getattr(component, name)
    is_finite_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_finite_number or not minimum <= value <= maximum:
        raise InputError(f"{name} must be a finite number in [{minimum:g}, {maximum:g}], got {value!r}.")
    # An int stays one, because the identity of a stored run includes its spelling.
    if not isinstance(value, int | float):
        object.__setattr__(component, name, float(value))


def validate_function(name: str, value: object, example: str) -> None:
    """Raise InputError unless `value` is a function or a callable instance. `example` names a valid value."""
    if not callable(value) or isinstance(value, type):
        raise InputError(f"{name} must be a function such as {example}, got {value!r}.")


def validate_instance(name: str, value: object, expected_type: type, example: str) -> None:
    """Raise InputError unless `value` is an instance of a class or a protocol. `example` names a valid value."""
    if not isinstance(value, expected_type) or isinstance(value, type):
        raise InputError(f"{name} must be a {expected_type.__name__} such as {example}, got {value!r}.")
