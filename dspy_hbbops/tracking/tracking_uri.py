"""The credentials in a tracking URI."""

import re
from urllib.parse import parse_qsl, unquote

from dspy_hbbops.core.secrets import iter_secrets, redact_text

USER_INFO = re.compile(r"(?<=://)(?:[^/:]*:)?([^/]*)@")


def get_uri_secrets(uri: str) -> set[str]:
    passwords = [form for password in USER_INFO.findall(uri) for form in (password, unquote(password))]
    settings = {"password": dict(enumerate(passwords)), **dict(parse_qsl(uri.partition("?")[2]))}
    return set(iter_secrets(settings))


def remove_user_info(text: str) -> str:
    return USER_INFO.sub("", text)


def redact_uri(uri: str) -> str:
    return redact_text(remove_user_info(uri), get_uri_secrets(uri))


def resolve_tracking_uri(redacted_uri: str | None, configured_uri: str) -> str:
    """Return the URI of a run's store: `configured_uri` if it names the same one, because it has the credentials."""
    if redacted_uri is None or redacted_uri == redact_uri(configured_uri):
        return configured_uri
    return redacted_uri
