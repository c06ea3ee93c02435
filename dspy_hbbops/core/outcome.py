"""The outcome of one job: its score or failure, and its LM usage."""

import math
import operator
import reprlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dspy_hbbops.core.errors import ScoringError

# "answer" is the model's fault (unparsable, too long for the context); the others are exceptions in users' code.
FailureKind = Literal["answer", "program", "metric"]

# Values of `Failure.reason` for generated text that is discarded.
TRUNCATED_REPLY = "truncated"
CREDENTIAL_IN_REPLY = "credential"


class Usage(NamedTuple):
    """The cost of LM calls. Hits in DSPy's response cache are not counted.

    Attributes:
        lm_calls: The number of requests that were answered.
        input_tokens: Prompt tokens, including `cached_tokens`.
        output_tokens: Completion tokens, including reasoning.
        cost: Dollars, without the `unpriced_calls`.
        unpriced_calls: The number of calls whose price is unknown.
        cached_tokens: Prompt tokens that the provider read from its prompt cache.
    """

    lm_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced_calls: int = 0
    cached_tokens: int = 0

    def add(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, self, other))

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def known_cost(self) -> float | None:
        return None if self.unpriced_calls else self.cost


NO_USAGE = Usage()


class Failure(NamedTuple):
    """Why a candidate has no real score on an example."""

    kind: FailureKind
    reason: str
    message: str
    example: str


@dataclass(frozen=True, slots=True)
class Outcome:
    """A score or a failure. `detail` is JSON: the answer, a trace or a proposed instruction."""

    score: float | None = None
    failure: Failure | None = None
    usage: Usage = NO_USAGE
    detail: Any = None


class UnusableScore(ScoringError):
    """A metric returned something that is not a finite number."""


def parse_score(value: Any) -> float:
    """Read a bool, any number, a NumPy or torch scalar, or an object or dict with a `score`."""
    number: Any = value.get("score") if isinstance(value, dict) else getattr(value, "score", value)
    try:
        number = number.item() if hasattr(number, "item") else number
        score = math.nan if isinstance(number, str | bytes) else float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise UnusableScore(f"it returned {reprlib.repr(value)}; expected a bool or a finite number")
    return score
