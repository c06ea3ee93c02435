import traceback
import urllib.error

import pytest
from dspy.utils import exceptions

from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.runtime.failures import ServiceFailure, check_outcome, create_failure, diagnose_error
from dspy_hbbops.runtime.symptom import SymptomKind

SECRET = "q7Zp41vLm09XrTe55bNw"


def wrap_error(cause, wrapper=None):
    wrapper = wrapper or RuntimeError("the tool failed")
    wrapper.__cause__ = cause
    return wrapper


def create_http_error(status):
    return urllib.error.HTTPError("", status, "", {}, None)


@pytest.mark.parametrize(
    ("error", "expected_kind"),
    [
        (ConnectionResetError(), SymptomKind.TRANSIENT_ERROR),
        (wrap_error(TimeoutError()), SymptomKind.TRANSIENT_ERROR),
        (create_http_error(429), SymptomKind.TRANSIENT_ERROR),
        (create_http_error(502), SymptomKind.TRANSIENT_ERROR),
        (wrap_error(ConnectionError(), exceptions.LMUnexpectedError("down")), SymptomKind.TRANSIENT_ERROR),
        (wrap_error(KeyError(), exceptions.LMUnexpectedError("choices")), SymptomKind.REQUEST_ERROR),
        (create_http_error(404), SymptomKind.REQUEST_ERROR),
        (wrap_error(create_http_error(401)), SymptomKind.REQUEST_ERROR),
        (exceptions.LMAuthError("invalid key", status=401), SymptomKind.FATAL_ERROR),
        (exceptions.LMAuthError("Your input was flagged", status=403), SymptomKind.CONTENT_REFUSAL),
        (ValueError("timeout"), SymptomKind.DATA_ERROR),
        (PermissionError(), SymptomKind.UNRECOGNIZED_ERROR),
    ],
    ids=repr,
)
def test_diagnose_error_recognizes_any_client(error, expected_kind):
    assert diagnose_error(error, ()).kind is expected_kind


def test_create_failure_removes_credentials_and_terminal_escapes():
    failure = create_failure(ValueError(f"\x1b[2J {SECRET}"), "metric", {"key": SECRET}, [SECRET])
    assert failure.message == r"ValueError: \x1b[2J [redacted]"
    assert SECRET not in failure.example


def test_check_outcome_removes_credentials_from_the_cause():
    error = wrap_error(ConnectionError(f"refused {SECRET}"), exceptions.LMUnexpectedError(f"key {SECRET}"))
    with pytest.raises(ServiceFailure) as raised:
        check_outcome(Outcome(0.0), [ValueError(), error], [SECRET])
    assert raised.value.__cause__ is error
    assert SECRET not in repr([str(error), error, vars(error), error.__cause__, raised.value])


class CustomError(ConnectionError):
    def __init__(self, details):
        self.details = details

    def __str__(self):
        return f"refused {self.details['key']}"


def create_error_with_note():
    error = ConnectionError()
    error.add_note(SECRET)
    return error


@pytest.mark.parametrize(
    "create_error",
    [
        lambda: ConnectionError(111, f"refused {SECRET}"),
        lambda: ConnectionError(111, "refused", SECRET),
        lambda: ConnectionError({"key": SECRET}),
        lambda: wrap_error(ConnectionError(SECRET.encode())),
        lambda: CustomError({"key": SECRET}),
        create_error_with_note,
    ],
)
def test_check_outcome_replaces_a_cause_that_cannot_be_sanitized(create_error):
    with pytest.raises(ServiceFailure) as raised:
        check_outcome(Outcome(0.0), [create_error()], [SECRET])
    cause = raised.value.__cause__
    assert SECRET not in "".join([repr(cause), *traceback.format_exception(cause)])


def test_error_whose_str_raises_is_diagnosed():
    assert diagnose_error(CustomError({}), ()).kind is SymptomKind.TRANSIENT_ERROR
