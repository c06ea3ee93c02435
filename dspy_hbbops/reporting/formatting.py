"""Scores, counts and prompt parts as short texts, which all renderers share."""

from dspy_hbbops.core.candidate import Axis, AxisKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.space import PredictorChoices, SearchSpace

# The only field of the placeholder for a demo set that a format 1 journal does not hold.
UNKNOWN_DEMOS_FIELD = "(not stored)"


def format_score(value: float, signed: bool = False) -> str:
    sign = "+" if signed else ""
    return f"{value:{sign}.3f}" if value == 0 or 0.001 <= abs(value) < 1e4 else f"{value:{sign}.3g}"


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_demo_count(choices: PredictorChoices, demo_set_index: int) -> str:
    if retrieval_count := choices.retrieval_counts.get(demo_set_index):
        return f"{format_count(retrieval_count, 'demo')} retrieved for each input"
    demos = choices.demo_sets[demo_set_index]
    if demos and UNKNOWN_DEMOS_FIELD in demos[0].fields:
        return f"demo set {demo_set_index}, which is not stored"
    return format_count(len(demos), "demo") if demos else "no demos"


def format_choice_label(axis: Axis, choice_index: int) -> str:
    """Return `i2` for an instruction or `d7` for a demo set, as in a candidate's label."""
    return f"{axis.kind[0]}{choice_index}"


def format_choice_text(space: SearchSpace, axis: Axis, choice_index: int) -> str:
    choices = space.predictors[axis.predictor_index]
    if axis.kind is AxisKind.INSTRUCTION:
        return choices.instructions[choice_index]
    if choice_index in choices.retrieval_counts:
        return f"({format_demo_count(choices, choice_index)})"
    return "\n\n".join(demo.text for demo in choices.demo_sets[choice_index])


def format_answer(outcome: Outcome) -> str:
    if outcome.failure:
        return f"failed: {outcome.failure.message}"
    answer = outcome.detail.get("answer") if isinstance(outcome.detail, dict) else outcome.detail
    return "" if answer is None else str(answer)
