"""Turning the exceptions that a job meets into symptoms and failures, without credentials or control characters."""

import re
import reprlib
import traceback
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from dspy_hbbops.core.errors import HbBoPsError
from dspy_hbbops.core.outcome import NO_USAGE, Failure, FailureKind, Outcome, UnusableScore, Usage
from dspy_hbbops.core.secrets import redact_text
from dspy_hbbops.core.text import format_single_line, sanitize_text
from dspy_hbbops.runtime.attempt import get_current_attempt
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind

# These match class names, so that the clients in users' metrics and tools are recognized without being imported.
ANSWER_ERRORS = re.compile(r"AdapterParseError|ContextWindowExceeded")
FATAL_LM_ERRORS = re.compile(r"LMAuth|LMBilling|LMConfiguration|LMUnsupportedFeature")
REQUEST_ERRORS = re.compile(r"LMError|Authentication|PermissionDenied")
TRANSIENT_ERRORS = re.compile(
    r"RateLimit|Timeout(?!Expired)|Connect(ion)?Error|TransportError|ServerError|ServiceUnavailable|URLError"
)
DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, UnusableScore)
# Providers give these the status of a rate limit, of a bad request or of a missing permission.
FATAL_MESSAGES = re.compile(r"insufficient_quota|credit balance is too low|API key (not valid|expired)|model_not_found")
REFUSAL_MESSAGES = re.compile(r"content.?(filter|policy|management)|moderation|flagged|too large", re.IGNORECASE)
TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)})
MAX_RETRY_AFTER_SECONDS = 120.0
MAX_MESSAGE_LENGTH = 500
MAX_CHAIN_LENGTH = 20
UNUSABLE_SCORE = "unusable score"

_short_repr = reprlib.Repr()
_short_repr.maxstring = 120
_short_repr.maxother = 120
_short_repr.maxdict = 8


class EmptyReplyError(Exception):
    """An LM returned neither text nor a tool call."""


class RedactedError(Exception):
    """Replaces an exception whose text cannot be sanitized."""


class ServiceFailure(Exception):
    """Raised by a job whose outcome may be due to a service. `outcome` counts only if the evidence says otherwise."""

    def __init__(self, symptom: Symptom, outcome: Outcome) -> None:
        # The base class gets all arguments, so that the exception can be pickled.
        super().__init__(symptom, outcome)
        self.symptom = symptom
        self.outcome = outcome
        self.message = symptom.message

    def __str__(self) -> str:
        return self.message


def check_outcome(outcome: Outcome, errors: Iterable[BaseException], secrets: Collection[str]) -> Outcome:
    """Return `outcome` and record the most severe of the errors behind it, caught or not, in the current attempt.

    Raises:
        ServiceFailure: One of `errors` suggests a failing service.
    """
    errors_by_symptom = {diagnose_error(error, secrets): error for error in errors}
    if not errors_by_symptom:
        return outcome
    symptom = max(errors_by_symptom, key=lambda symptom: symptom.kind)
    cause = errors_by_symptom[symptom]
    if symptom.kind.suggests_service:
        raise ServiceFailure(symptom, outcome) from _sanitize_error(cause, secrets)
    get_current_attempt().symptom = symptom
    return outcome


def classify_service_error(
    error: BaseException, secrets: Collection[str], usage: Usage = NO_USAGE
) -> ServiceFailure | None:
    """Return the service failure that `error` suggests, or None."""
    symptom = diagnose_error(error, secrets)
    return create_service_failure(symptom, type(error).__name__, usage) if symptom.kind.suggests_service else None


def create_service_failure(symptom: Symptom, reason: str, usage: Usage = NO_USAGE) -> ServiceFailure:
    """Return the failure of an attempt that ended without an outcome of its own."""
    return ServiceFailure(symptom, Outcome(failure=Failure("program", reason, symptom.message, ""), usage=usage))


def diagnose_error(error: BaseException, secrets: Collection[str]) -> Symptom:
    """Return the symptom of the first recognized exception in the chain of `error`."""
    symptom = None
    for link in _iter_chain(error):
        if (kind := _get_symptom_kind(link)) is None:
            continue
        retry_after = getattr(link, "retry_after", None)
        retry_after = min(retry_after, MAX_RETRY_AFTER_SECONDS) if isinstance(retry_after, int | float) else 0.0
        symptom = Symptom(kind, format_error(link, secrets), retry_after)
        # DSPy wraps what a custom engine raises, and the wrapped exception is more specific.
        if type(link).__name__ != "LMUnexpectedError":
            break
    default_kind = SymptomKind.DATA_ERROR if isinstance(error, DATA_ERRORS) else SymptomKind.UNRECOGNIZED_ERROR
    return symptom or Symptom(default_kind, format_error(error, secrets))


def create_failure(error: Exception, stage: FailureKind, example: Any, secrets: Collection[str]) -> Failure:
    class_names = map(_get_class_names, _iter_chain(error))
    is_bad_answer = stage == "program" and any(map(ANSWER_ERRORS.search, class_names))
    return Failure(
        kind="answer" if is_bad_answer else stage,
        reason=UNUSABLE_SCORE if isinstance(error, UnusableScore) else type(error).__name__,
        message=format_error(error, secrets),
        example=format_value(example, secrets),
    )


def format_error(error: BaseException, secrets: Collection[str]) -> str:
    text = str(error) if isinstance(error, UnusableScore) else f"{type(error).__name__}: {_get_error_text(error)}"
    return format_single_line(text, secrets, MAX_MESSAGE_LENGTH)


def format_value(value: Any, secrets: Collection[str]) -> str:
    """Return a short, sanitized rendering of an example or an answer."""
    # Redact before truncating, because half a key no longer matches.
    if hasattr(value, "keys") and hasattr(value, "items"):
        value = {name: redact_text(item, secrets) if isinstance(item, str) else item for name, item in value.items()}
    elif isinstance(value, str):
        value = redact_text(value, secrets)
    return sanitize_text(_short_repr.repr(value), secrets)


def _get_symptom_kind(error: BaseException) -> SymptomKind | None:
    class_names = _get_class_names(error)
    if isinstance(error, EmptyReplyError):
        return SymptomKind.EMPTY_REPLY
    if "ContextWindowExceeded" in class_names:
        return SymptomKind.CONTEXT_OVERFLOW
    if "AdapterParseError" in class_names:
        return SymptomKind.UNPARSABLE_REPLY
    status = _get_http_status(error)
    is_transient = status in TRANSIENT_STATUSES if status else TRANSIENT_ERRORS.search(class_names)
    if not (status or is_transient or REQUEST_ERRORS.search(class_names)):
        return None
    text = f"{_get_error_text(error)} {getattr(error, 'provider_code', '')}"
    # A 403 can be about one input. So can any status from a tool, which may call another host for each example.
    if FATAL_MESSAGES.search(text) or (FATAL_LM_ERRORS.search(class_names) and status != 403):
        return SymptomKind.FATAL_ERROR
    if status < 500 and REFUSAL_MESSAGES.search(text):
        return SymptomKind.CONTENT_REFUSAL
    return SymptomKind.TRANSIENT_ERROR if is_transient else SymptomKind.REQUEST_ERROR


def _get_error_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised)"


def _sanitize_error(error: BaseException, secrets: Collection[str]) -> BaseException:
    """Return the `cause` for a ServiceError: `error`, sanitized in place, or a substitute if that is not enough."""
    for link in _iter_chain(error):
        link.args = tuple(sanitize_text(item, secrets) if isinstance(item, str) else item for item in link.args)
        attributes = vars(link)
        attributes |= {name: sanitize_text(item, secrets) for name, item in attributes.items() if isinstance(item, str)}
    # An OSError's file name, a note, a nested argument or a custom __str__ can still show a credential.
    for link in _iter_chain(error):
        text = "".join(traceback.format_exception_only(link)) + repr(link.args)
        if sanitize_text(text, secrets) != text:
            return RedactedError(format_error(error, secrets))
    return error


def _iter_chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(MAX_CHAIN_LENGTH):
        # A run that is resumed inside an `except` block has the earlier run's error as every context.
        if error is None or isinstance(error, HbBoPsError):
            return
        yield error
        error = error.__cause__ or error.__context__


def _get_class_names(error: BaseException) -> str:
    return " ".join(error_class.__name__ for error_class in type(error).__mro__)


def _get_http_status(error: BaseException) -> int:
    """Return the error status that the exception or its response carries, or 0."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return 0
