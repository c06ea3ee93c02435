"""Telling the user how to resume a run that an exception ended."""

from pathlib import Path
from typing import NamedTuple

from dspy_hbbops.core.errors import HbBoPsError, JournalError, ServiceError


class ResumeHint(NamedTuple):
    """Stored on the exception, so that a caller can word the advice for its own interface.

    Attributes:
        cause: The exception's message without the advice.
        parameter: The parameter that names the directory, such as "run_dir".
        directory: The directory to resume from.
    """

    cause: str
    parameter: str
    directory: Path

    def format_message(self, action: str) -> str:
        return f"{self.cause}\nEvery finished call is saved. To resume, {action}.".strip()


def get_resume_hint(error: BaseException) -> ResumeHint | None:
    return getattr(error, "resume_hint", None)


def add_resume_hint(error: BaseException, parameter: str, directory: Path) -> None:
    """Attach the hint and its advice to `error`, in place of any earlier hint."""
    action = f"repeat the call with {parameter}={str(directory)!r}"
    if isinstance(error, ServiceError | JournalError | KeyboardInterrupt):
        previous_hint = get_resume_hint(error)
        hint = ResumeHint(previous_hint.cause if previous_hint else str(error), parameter, directory)
        vars(error)["resume_hint"] = hint
        error.args = (hint.format_message(action),)
    elif not isinstance(error, HbBoPsError):
        error.add_note(ResumeHint("", parameter, directory).format_message(action))
