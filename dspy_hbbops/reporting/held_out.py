"""What changed on the test examples between the original and the winner."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.reporting.formatting import format_answer
from dspy_hbbops.reporting.run_report import HeldOutExample

MAX_LABEL_LENGTH = 80
# An output is a class label if the test set has at least this many examples for each distinct value.
MIN_EXAMPLES_PER_CLASS = 2
FAILED_LABEL = "(failed)"


class Change(StrEnum):
    """Whether the winner scores higher or lower on an example than the original. A failure is below any score."""

    BROKEN = "broken"
    FIXED = "fixed"
    UNCHANGED = "unchanged"


def classify_change(example: HeldOutExample) -> Change:
    original_score = -math.inf if example.original.score is None else example.original.score
    winner_score = -math.inf if example.winner.score is None else example.winner.score
    if winner_score == original_score:
        return Change.UNCHANGED
    return Change.FIXED if winner_score > original_score else Change.BROKEN


def format_fields(fields: Mapping[str, Any]) -> str:
    if len(fields) == 1:
        return str(*fields.values())
    return "\n".join(f"{name}: {value}" for name, value in fields.items())


def format_prediction(example: HeldOutExample, outcome: Outcome) -> str:
    """Show the fields that the example has labels for, or else the whole answer."""
    prediction = _get_prediction(outcome)
    labeled_fields = {name: prediction[name] for name in example.labels if name in prediction}
    return format_fields(labeled_fields) if labeled_fields and not outcome.failure else format_answer(outcome)


def find_class_fields(examples: Sequence[HeldOutExample]) -> list[str]:
    """Return the names of the output fields whose values are class labels."""
    outcomes = [outcome for example in examples for outcome in (example.original, example.winner)]
    predicted_names = dict.fromkeys(name for outcome in outcomes for name in _get_prediction(outcome))
    return [name for name in predicted_names if _is_class_field(examples, name)]


def count_confusions(
    examples: Sequence[HeldOutExample], outcomes: Sequence[Outcome], field_name: str
) -> Counter[tuple[str, str]]:
    """Count the pairs of an expected and a predicted label."""
    return Counter(
        (example.labels[field_name], str(_get_prediction(outcome).get(field_name, FAILED_LABEL)))
        for example, outcome in zip(examples, outcomes, strict=True)
    )


def _is_class_field(examples: Sequence[HeldOutExample], field_name: str) -> bool:
    if not all(field_name in example.labels for example in examples):
        return False
    classes = {example.labels[field_name] for example in examples}
    is_short = all(len(label) <= MAX_LABEL_LENGTH for label in classes)
    return is_short and MIN_EXAMPLES_PER_CLASS * len(classes) <= len(examples)


def _get_prediction(outcome: Outcome) -> Mapping[str, Any]:
    prediction = outcome.detail.get("prediction") if isinstance(outcome.detail, dict) else None
    return prediction if isinstance(prediction, dict) else {}
