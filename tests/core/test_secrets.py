import pytest

from dspy_hbbops.core.secrets import get_environment_secrets, iter_attribute_secrets, iter_secrets, redact_text
from dspy_hbbops.core.text import sanitize_text


def test_iter_secrets_finds_keys_headers_and_urls():
    settings = {
        "api_key": "firstsecret",
        "fallback_key": "placeholder",
        "headers": {"X-Auth": "Bearer other-secret", "Authorization": "Basic c3ZjOnB3MQ=="},
        "api_base": "https://me:pass%40word1@host/v1?api_key=query-secret",
        "max_tokens": "123456789",
    }
    expected = {"firstsecret", "other-secret", "c3ZjOnB3MQ==", "pass%40word1", "pass@word1", "query-secret"}
    assert set(iter_secrets(settings)) == expected


def test_iter_attribute_secrets_ignores_field_names():
    attributes = {"search_api_key": "f00dfeed12345678", "output_key": "final_answer_text_field", "eos_token": "<|end|>"}
    assert list(iter_attribute_secrets(attributes)) == ["f00dfeed12345678"]


@pytest.mark.parametrize(
    ("name", "value", "expected_secret"),
    [
        ("SOME_API_KEY", "canary-value", "canary-value"),
        ("DATABASE_URL", "postgres://app:hunter2hunter2@db/app", "hunter2hunter2"),
        ("DEPLOY_KEY", "q7Zp41vLm09XrTe5", "q7Zp41vLm09XrTe5"),
    ],
)
def test_environment_secrets_include_credentials(monkeypatch, name, value, expected_secret):
    monkeypatch.setenv(name, value)
    assert expected_secret in get_environment_secrets()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "password"),
        ("SORT_KEY", "customer_name"),
        ("KEYBOARD_LAYOUT", "us-international"),
        ("TOKEN_FILE", "/run/secrets/token1"),
    ],
)
def test_environment_secrets_exclude_harmless_values(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert value not in get_environment_secrets()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("key known-secret refused", "key [redacted] refused"),
        ("sk-abcdefghijk", "[redacted]"),
        ("redis://:p@ss@host/0", "redis://[redacted]@host/0"),
        ("https://host/q?api_key=abcd1234&q=1", "https://host/q?api_key=[redacted]&q=1"),
        ("host=db password=xyzzy user=app", "host=db password=[redacted] user=app"),
        ("{'access_token': 'abcd1234'}", "{'access_token': '[redacted]'}"),
        ("Basic c3ZjOkJBU0lDUFc=", "Basic [redacted]"),
        ("https://tok3nV4lue9876543@host/x", "https://[redacted]@host/x"),
        ("postgres://app:pa/ssword@host/db", "postgres://[redacted]@host/db"),
        ("x-api-key: abcd1234efgh", "x-api-key: [redacted]"),
        ("api_key = 'abcd1234efgh'", "api_key = '[redacted]'"),
        ("authorization: bearer abcd1234efgh", "authorization: bearer [redacted]"),
        ("?X-Amz-Signature=abcd1234efgh&q=1", "?X-Amz-Signature=[redacted]&q=1"),
        ("github_pat_abcd1234efghabcd1234efgh", "[redacted]"),
    ],
)
def test_redact_text_replaces_credentials(text, expected):
    assert redact_text(text, ["known-secret"]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Part sk-10442-blue.",
        "Reset the password: call IT.",
        "Basic responsibilities",
        "max_tokens=1000",
        "http://a:80/@b",
        "ssh://git@host/repository",
        "Unexpected token: internationalization",
    ],
)
def test_redact_text_keeps_ordinary_text(text):
    assert redact_text(text, []) == text


def test_sanitize_text_redacts_before_truncating():
    assert sanitize_text("\x1b a-very-long-secret-value", ["a-very-long-secret-value"], 12) == "\\x1b [red..."
