"""The errors of one job that a program, a metric or one of DSPy's modules may have caught."""

import traceback
from typing import Any

import dspy
from dspy import lm15
from dspy.clients.call_result import response_text
from dspy.utils import exceptions

from dspy_hbbops.runtime.failures import EmptyReplyError

# The request was at fault, and a different request to the same LM can succeed.
REQUEST_ERRORS = (exceptions.LMInvalidRequestError, exceptions.ContextWindowExceededError)
# These come from a wrong answer, and programs catch them in order to try again.
ANSWER_ERRORS = (exceptions.AdapterParseError, ValueError, AssertionError)
# The functions of DSPy that reject the arguments of a tool call, which the model wrote.
TOOL_ARGUMENT_CHECKS = frozenset({"_validate_and_parse_args", "submit"})


class ErrorRecorder:
    """Without this record, an outage behind a caught exception would be scored as a wrong answer.

    Attributes:
        is_truncated: Whether the last reply ended at the token limit.
    """

    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._request_errors: dict[str, list[BaseException]] = {}
        self._parse_errors: dict[tuple[str, ...], BaseException] = {}
        self.is_truncated = False

    def get_errors(self, include_request_errors: bool = True) -> list[BaseException]:
        """The request errors are the rejected requests and the unparsable replies that no later call made up for."""
        if not include_request_errors:
            return list(self._errors)
        request_errors = [error for errors in self._request_errors.values() for error in errors]
        return [*self._errors, *request_errors, *self._parse_errors.values()]

    def record_response(self, model: str, response: lm15.Response) -> None:
        self._request_errors.pop(model, None)  # An adapter's fallback has succeeded.
        self.is_truncated = response.finish_reason == "length"
        if not self.is_truncated and _is_empty(response):
            self._errors.append(EmptyReplyError("the LM returned an empty reply"))

    def record_lm_error(self, model: str, error: Exception) -> None:
        # Adapters try features that a model may lack, and then do without.
        if isinstance(error, exceptions.LMUnsupportedFeatureError):
            return
        if isinstance(error, REQUEST_ERRORS) and not isinstance(error, exceptions.LMUnsupportedModelError):
            self._request_errors.setdefault(model, []).append(error)
        else:
            self._errors.append(error)

    def record_tool_error(self, error: Exception) -> None:
        if not any(_is_argument_check(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            self._errors.append(error)

    def record_predictor_result(self, predictor: dspy.Predict, error: BaseException | None) -> None:
        """A gateway's error page is an unparsable reply too, so one that is caught and not retried needs evidence."""
        output_names = tuple(predictor.signature.output_fields)
        if error is None:
            self._parse_errors.pop(output_names, None)
        elif isinstance(error, exceptions.AdapterParseError):
            self._parse_errors[output_names] = error

    def record_module_error(self, error: Exception) -> None:
        if not isinstance(error, (exceptions.LMError, *ANSWER_ERRORS)) and error not in self._errors:
            self._errors.append(error)


def is_progress_bar_race(error: BaseException) -> bool:
    """Return whether two concurrent `dspy.Parallel` calls collided, which is no fault of the candidate.

    Each call clears tqdm's global set of bars without taking tqdm's lock, while another may be adding to it.
    """
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return modules[-1:] == ["_weakrefset"] and "tqdm.std" in modules


def _is_empty(response: lm15.Response) -> bool:
    if (response_text(response) or "").strip():
        return False
    return all(isinstance(part, lm15.TextPart | lm15.ThinkingPart) for part in response.message.parts)


def _is_argument_check(frame: Any) -> bool:
    return frame.f_code.co_name in TOOL_ARGUMENT_CHECKS and frame.f_globals.get("__name__", "").startswith("dspy.")
