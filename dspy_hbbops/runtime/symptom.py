"""What an error suggests about its cause. Only `confirmation.py` decides whether the error is the candidate's."""

import re
from enum import IntEnum
from typing import NamedTuple

# Literals vary from one example to the next, so a signature leaves them out.
LITERAL = re.compile(r"""'[^']*'|"[^"]*"|\S*\d\S*""")
SIGNATURE_WORD_COUNT = 5


class SymptomKind(IntEnum):
    """A higher value points more strongly at a service."""

    CONTEXT_OVERFLOW = 0
    UNPARSABLE_REPLY = 1
    DATA_ERROR = 2  # Such as a ValueError, or a score of NaN.
    UNRECOGNIZED_ERROR = 3
    CONTENT_REFUSAL = 4
    EMPTY_REPLY = 5
    REQUEST_ERROR = 6  # A 4xx status or a malformed response.
    CALL_TIMEOUT = 7  # No result within call_timeout.
    TRANSIENT_ERROR = 8  # A rate limit, a 5xx status or a lost connection.
    FATAL_ERROR = 9  # An LM's key, credit or model name is invalid.

    @property
    def suggests_service(self) -> bool:
        return self >= SymptomKind.EMPTY_REPLY


class Symptom(NamedTuple):
    """`message` is sanitized. `retry_after` is the delay in seconds that the service asked for."""

    kind: SymptomKind
    message: str
    retry_after: float = 0.0

    @property
    def signature(self) -> str:
        """Equal for errors that are likely to have the same cause."""
        if self.kind is SymptomKind.UNPARSABLE_REPLY:
            return self.kind.name
        return get_message_signature(self.message)


def get_message_signature(message: str) -> str:
    return " ".join(LITERAL.sub("", message).split()[:SIGNATURE_WORD_COUNT])
