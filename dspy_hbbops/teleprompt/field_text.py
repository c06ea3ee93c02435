"""Field values as bounded text without media or credentials, for prompt models and the journal."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from dspy_hbbops.core.text import map_strings, replace_media, sanitize_text

MAX_FIELD_LENGTH = 2_000


def format_field_value(value: Any, secrets: Collection[str] = (), max_length: int = MAX_FIELD_LENGTH) -> str:
    """Return text as it is and other values as JSON. Media, at any depth, become placeholders such as `[Image]`."""
    if not isinstance(value, str):
        data = to_json_data(value, media_placeholders=True)
        value = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return sanitize_text(value, secrets, max_length)


def format_fields(
    fields: Mapping[str, Any], secrets: Collection[str] = (), max_length: int = MAX_FIELD_LENGTH
) -> dict[str, str]:
    """Format each field of an example, a demo or a prediction, without DSPy's `augmented` flag and tool lists."""
    return {
        name: format_field_value(value, secrets, max_length)
        for name, value in fields.items()
        if name != "augmented" and not is_tool_list(value)
    }


def is_tool_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dspy.Tool)


def to_json_data(value: Any, *, media_placeholders: bool = False, round_trip: bool = False) -> Any:
    """Return JSON data for any value. With `round_trip`, a DSPy type keeps its fields instead of its prompt text."""
    if isinstance(value, str) and not media_placeholders:
        # A truncated reply can end in half a surrogate pair, which no provider accepts.
        return value.encode(errors="replace").decode()
    if isinstance(value, bytes | bytearray) and media_placeholders:
        return "[Binary]"
    if isinstance(value, dspy.Example):
        value = dict(value.items())

    def convert_unknown(item: Any) -> Any:
        if isinstance(item, dspy.Example):
            return dict(item.items())
        if media_placeholders and is_pil_image(item):
            return "[Image]"
        if media_placeholders and type(item).__str__ is object.__str__ and type(item).__repr__ is object.__repr__:
            # The default text is an address, which says nothing and differs between processes.
            return getattr(item, "__dict__", None) or type(item).__name__
        return item.tolist() if hasattr(item, "tolist") else str(item)

    try:
        data = to_jsonable_python(value, fallback=convert_unknown, bytes_mode="base64", round_trip=round_trip)
    except (ValueError, RecursionError):  # A cycle, or invalid Unicode inside a container.
        data = str(value).encode(errors="replace").decode()
    return map_strings(data, replace_media) if media_placeholders else data


def is_pil_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")
