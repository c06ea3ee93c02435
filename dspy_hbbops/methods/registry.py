"""Finding a method by name."""

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.pooled.method import Pooled

DEFAULT_METHOD = "pooled"


def get_named_methods() -> dict[str, Method]:
    from dspy_hbbops.methods.baselines.published import PUBLISHED_METHODS

    return {DEFAULT_METHOD: Pooled(), **PUBLISHED_METHODS}


def resolve_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method == DEFAULT_METHOD:
        return Pooled()  # Without the catalogue, which would load torch before the first call.
    methods = get_named_methods()
    if not isinstance(method, str) or method not in methods:
        raise InputError(f"Unknown method {method!r}. Choose one of {', '.join(methods)}, or pass a Method.")
    return methods[method]


def get_method_name(method: str | Method) -> str:
    return method if isinstance(method, str) else type(method).__name__
