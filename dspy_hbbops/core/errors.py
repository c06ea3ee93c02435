"""The errors that users can catch."""


class HbBoPsError(Exception):
    """The base of every error raised by this library."""


class InputError(HbBoPsError, ValueError):
    """An argument or a data set cannot be used."""


class BudgetError(InputError):
    """The budget is too small to compare anything."""


class ScoringError(HbBoPsError):
    """The program or the metric fails on everything, so further calls would be wasted."""


class ServiceError(HbBoPsError):
    """The model's service refused us or stayed down. `cause` is the original exception.

    The original is not chained, because a traceback would print it and providers quote keys in their messages.
    """

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class JournalError(HbBoPsError):
    """The journal is in use, damaged or cannot be written."""


class ResumeError(JournalError, ValueError):
    """The directory holds a different run."""
