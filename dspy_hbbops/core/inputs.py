"""Validating the numbers and collections that users pass."""

import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from dspy_hbbops.core.errors import InputError

MAX_ITEMS = 1_000_000


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int. 2e3 is accepted; 2.5, True and "10" are not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise InputError(f"{name} must be a whole number, got {value!r}.")
    integer = int(float(value))
    if not minimum <= integer <= maximum:
        expected = f"at least {minimum:,}" if maximum == math.inf else f"between {minimum:,} and {maximum:,}"
        raise InputError(f"{name} must be {expected}, got {value!r}.")
    return integer


def validate_positive(name: str, value: object) -> float | None:
    """Return `value` as a built-in number, because a NumPy scalar cannot be stored as JSON."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a positive number or None, got {value!r}.")
    return value if type(value) is int else float(value)


def read_list(name: str, items: Any, may_be_empty: bool = False) -> list[Any]:
    """Return the items of an iterable or the rows of a DataFrame, reading no more than MAX_ITEMS."""
    if hasattr(items, "iloc") and hasattr(items, "columns"):
        # pandas marks a missing value as NaN, which would reach the prompt as "nan".
        items = items.astype(object).where(items.notna(), None).to_dict("records")
    if isinstance(items, str | bytes | Mapping) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        hint = " Pass one of its splits or a list of rows." if isinstance(items, Mapping) else ""
        raise InputError(f"{name} must be a list, got {type(items).__name__} {reprlib.repr(items)}.{hint}")
    is_too_long = hasattr(items, "__len__") and len(items) > MAX_ITEMS
    item_list = [] if is_too_long else list(itertools.islice(items, MAX_ITEMS + 1))
    if is_too_long or len(item_list) > MAX_ITEMS:
        raise InputError(f"{name} has more than {MAX_ITEMS:,} items. Pass a sample.")
    if not item_list and not may_be_empty:
        raise InputError(f"{name} is empty.")
    return item_list


def read_texts(name: str, items: Any, may_be_empty: bool = False) -> list[str]:
    texts = read_list(name, items, may_be_empty)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{name} must hold strings, got {reprlib.repr(text)}.")
    return texts
