"""Finding credentials, and keeping them out of everything that is stored or shown."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "[redacted]"
# Shorter values, such as the "none" that local servers accept, would match ordinary words.
MIN_SECRET_LENGTH = 8
MAX_SECRET_LENGTH = 4_096
# Under an ambiguous name such as SORT_KEY, only a value of this form is a credential.
RANDOM_VALUE = re.compile(r"(?=.*\d)[\w+/=.~:-]{12,}|[A-Za-z+/=]{20,}", re.ASCII)

# The names of LM settings that may hold a credential. Run identities depend on this pattern.
SECRET_NAME = re.compile(r"key|token(?!s|iz)|secret|password|credential|authorization|headers", re.IGNORECASE)
# A variable with such a name is a credential whatever its value looks like.
CREDENTIAL_VARIABLE = re.compile(
    r"((api|access|secret|private)_?key|token|secret|passw(or)?d|_pass|passphrase|_pwd|authorization)(_?\d+)?$",
    re.IGNORECASE,
)
REFERENCE_VARIABLE = re.compile(r"_(file|path|dir|url|uri|endpoint|name|type|backend|prefix)$", re.IGNORECASE)
ORDINARY_WORD = re.compile(r"[A-Za-z][a-z]{0,11}|[A-Z]{1,12}")
# Local servers accept any key, and these are also ordinary words.
PLACEHOLDER_KEYS = frozenset({"anything", "changeme", "password", "placeholder", "required", "whatever"})
AUTHORIZATION_SCHEME = re.compile(r"^(Bearer|Basic|Token) ")

# In each of these patterns, the last group is the credential.
URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:([^/\s]+)(?=@)")
KEY_FORMAT = re.compile(
    r"\b(?:sk-(?=[\w*-]*?[\w*]{8})[\w*-]+|(?:gh[pousr]|hf|gsk)_[A-Za-z0-9]{20,}|AIza[\w-]{30,}|AKIA[A-Z0-9]{16}"
    r"|github_pat_\w{20,}|xox[abprs]-[A-Za-z0-9-]{20,})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=Basic )(?=[A-Za-z+/]*[0-9=])[A-Za-z0-9+/]{14,}={0,2}"
)
_PARAMETER = r"(?:api[_-]?key|access[_-]?key|token|secret|passw(?:or)?d|pwd)"
ASSIGNED_CREDENTIAL = re.compile(
    rf"""({_PARAMETER}(?:=["']?|["']: ?["'])|[?&](?:key|sig|signature)=)([^\s&;,"'<>\\]{{4,}})""", re.IGNORECASE
)
# These forms also occur in ordinary text, so only a long value with a digit counts.
PROBABLE_CREDENTIAL = re.compile(
    rf"""((?:{_PARAMETER}|signature|credential) ?[:=] ?["']?|\b(?:bearer|token) )(?=[\w+/=.~-]*\d)[\w+/=.~-]{{12,}}""",
    re.IGNORECASE | re.ASCII,
)
# A token in place of a user name, or a password with an unescaped slash.
URL_USER_INFO = re.compile(r"(?<=://)(?:(?=[\w-]*\d)[\w-]{16,}|[^/\s:@]*:(?!\d*/)[^\s@]+)(?=@)")


def iter_secrets(settings: Mapping[str, object], inside_secret: bool = False) -> Iterator[str]:
    """Yield the credentials in an LM's settings, including those in headers and URLs."""
    for name, value in settings.items():
        is_secret = inside_secret or bool(SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from iter_secrets(value, is_secret)
        elif isinstance(value, str):
            yield from _iter_embedded_secrets(value)
            if is_secret and len(value) >= MIN_SECRET_LENGTH and value.lower() not in PLACEHOLDER_KEYS:
                yield AUTHORIZATION_SCHEME.sub("", value)


def iter_attribute_secrets(attributes: Mapping[Any, object]) -> Iterator[str]:
    """Yield the credentials among an object's attributes, where `sort_key="created_at"` is none."""
    for name, value in attributes.items():
        if isinstance(value, str) and len(value) <= MAX_SECRET_LENGTH:
            yield from _iter_embedded_secrets(value)
            bare_value = AUTHORIZATION_SCHEME.sub("", value)
            is_secret_name = SECRET_NAME.search(str(name)) and not REFERENCE_VARIABLE.search(str(name))
            if is_secret_name and RANDOM_VALUE.fullmatch(bare_value):
                yield bare_value


def get_environment_secrets() -> frozenset[str]:
    environment = dict(os.environ)
    named_values = [value for name, value in environment.items() if CREDENTIAL_VARIABLE.search(name)]
    bare_values = [AUTHORIZATION_SCHEME.sub("", value) for value in named_values if _may_be_secret(value)]
    return frozenset([*bare_values, *iter_attribute_secrets(environment)])


def contains_secret(text: str, secrets: Iterable[str]) -> bool:
    """Return whether `text` holds a known credential, plain or JSON-escaped. Prompts are checked, never rewritten."""
    return any(secret in text or json.dumps(secret, ensure_ascii=False)[1:-1] in text for secret in secrets)


def redact_credentials(text: str, secrets: Iterable[str]) -> str:
    """Replace `secrets`, URL passwords and providers' key formats. Use it for data that is read back."""
    for secret in sorted((secret for secret in secrets if secret in text), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return KEY_FORMAT.sub(REDACTED, URL_PASSWORD.sub(REDACTED, text))


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """Also replace assignments such as `password=...`. Use it for messages and other text that is only shown."""
    text = URL_USER_INFO.sub(REDACTED, redact_credentials(text, secrets))
    return PROBABLE_CREDENTIAL.sub(rf"\1{REDACTED}", ASSIGNED_CREDENTIAL.sub(rf"\1{REDACTED}", text))


def _may_be_secret(value: str) -> bool:
    """A word such as "password" or "changeme" is a placeholder, and redacting it would damage ordinary text."""
    return len(value) >= MIN_SECRET_LENGTH and not ORDINARY_WORD.fullmatch(value)


def _iter_embedded_secrets(value: str) -> Iterator[str]:
    """Yield the credentials in a URL or a connection string."""
    if "://" not in value and "=" not in value:
        return
    matches = [*URL_PASSWORD.findall(value), *(credential for _, credential in ASSIGNED_CREDENTIAL.findall(value))]
    for credential in filter(_may_be_secret, matches):
        yield credential
        yield unquote(credential)
