"""Text from users and models, made safe to show and to store."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from dspy_hbbops.core.secrets import redact_text

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# DSPy serializes an image, a sound or a file between these markers.
SERIALIZED_MEDIA = re.compile(r"<<CUSTOM-TYPE-START-IDENTIFIER>>(.*?)<<CUSTOM-TYPE-END-IDENTIFIER>>", re.DOTALL)
MEDIA_TYPE = re.compile(r"""type\\*["']: ?\\*["'](image|audio|video|document|binary)""")
DATA_URI = re.compile(r"data:(\w+)/[\w.+-]+(?:;[\w.=-]+)*?;base64,[A-Za-z0-9+/=]+")
# Bare base64 is recognized by the signature of PNG, JPEG, GIF, RIFF or PDF, or by its length and its mix of characters.
BASE64_RUN = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{32,}={0,2}")
BASE64_SIGNATURES = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "JVBERi0")
MIN_UNSIGNED_BASE64_LENGTH = 256
ELLIPSIS = "..."


def escape_control_characters(text: str) -> str:
    """Escape the characters that could control a terminal. Tabs and newlines stay."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def replace_media(text: str) -> str:
    """Replace serialized media and base64 data with a placeholder such as `[Image]`."""
    text = SERIALIZED_MEDIA.sub(_format_media_placeholder, text)
    text = DATA_URI.sub(lambda match: "[File]" if match[1] == "application" else f"[{match[1].title()}]", text)
    return BASE64_RUN.sub(lambda match: "[Base64 data]" if _is_base64(match[0]) else match[0], text)


def sanitize_text(text: str, secrets: Collection[str], max_length: int | None = None) -> str:
    """Return `text` without media, credentials or control characters, in at most `max_length` characters."""
    # Redact before truncating: half a key no longer matches.
    text = escape_control_characters(redact_text(replace_media(text), secrets))
    if max_length is None or len(text) <= max_length:
        return text
    return text[: max_length - len(ELLIPSIS)] + ELLIPSIS


def format_single_line(text: str, secrets: Collection[str], max_length: int) -> str:
    return sanitize_text(" ".join(text.split()), secrets, max_length)


def redact_json(value: Any, secrets: Collection[str]) -> Any:
    """Return JSON data without credentials. Redacting its text instead could miss an escaped key or cut a quote."""
    return map_strings(value, lambda text: redact_text(text, secrets))


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return JSON data with `transform` applied to each key and string. Other objects become strings first."""
    if isinstance(value, Mapping):
        return {transform(str(name)): map_strings(item, transform) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, transform) for item in value]
    return value if isinstance(value, int | float | None) else transform(str(value))


def _is_base64(text: str) -> bool:
    is_mixed = all(any(map(is_in_class, text)) for is_in_class in (str.islower, str.isupper, str.isdigit))
    return text.startswith(BASE64_SIGNATURES) or (len(text) >= MIN_UNSIGNED_BASE64_LENGTH and is_mixed)


def _format_media_placeholder(match: re.Match[str]) -> str:
    media_type = MEDIA_TYPE.search(match[1])
    return f"[{media_type[1].title()}]" if media_type else "[Attachment]"
