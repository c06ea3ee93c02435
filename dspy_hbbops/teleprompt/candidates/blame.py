"""Which predictor of a program a failure is attributed to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.teleprompt.candidates.demo_bank import MAX_LABEL_CHARACTERS
from dspy_hbbops.teleprompt.candidates.instruction_filter import join_words

# Predictors with at least this fraction of the highest blame take turns.
MIN_BLAME_FRACTION = 0.6


class FailedExample(NamedTuple):
    """A training example as text, and the outcome of a candidate on it."""

    training_index: int
    inputs: dict[str, str]
    labels: dict[str, str]
    outcome: Outcome

    @property
    def steps(self) -> dict[str, dict]:
        """The trace by predictor name, as `ProgramEvaluator.evaluate_with_feedback` stores it."""
        return (self.outcome.detail or {}).get("steps", {})


def find_suspects(failure: FailedExample, predictor_names: Sequence[str]) -> list[str]:
    """Return the predictors that may have caused the failure, by the strongest evidence that tells them apart."""
    steps = {name: failure.steps[name] for name in predictor_names if name in failure.steps}
    if failure.outcome.failure is not None and failure.outcome.failure.kind == "answer":
        # A predictor whose reply could not be parsed leaves no step in the trace.
        return [name for name in predictor_names if name not in steps][:1] or list(steps)
    scores = {name: step["score"] for name, step in steps.items() if step.get("score") is not None}
    if len(set(scores.values())) > 1:
        return [name for name, score in scores.items() if score == min(scores.values())]
    suspects = []
    for name, step in steps.items():
        matches = _compare_outputs(step["outputs"], failure.labels)
        if not matches or not all(matches):
            suspects.append(name)
        if not all(matches):
            break  # Later predictors were given a wrong input.
    suspects = suspects or list(steps) or list(predictor_names)
    overall_feedback = (failure.outcome.detail or {}).get("feedback")
    named_suspects = [name for name in suspects if steps.get(name, {}).get("feedback") not in (None, overall_feedback)]
    return named_suspects or suspects


def select_target(suspect_lists: Sequence[Sequence[str]], rewritable_names: Sequence[str], sequence_number: int) -> str:
    """Return the predictor to rewrite. Each failure's blame is split evenly among its suspects."""
    blame = {
        name: sum(1 / len(suspects) for suspects in suspect_lists if name in suspects) for name in rewritable_names
    }
    targets = [name for name in rewritable_names if blame[name] >= MIN_BLAME_FRACTION * max(blame.values())]
    return targets[sequence_number % len(targets)]


def _compare_outputs(outputs: Mapping[str, str], labels: Mapping[str, str]) -> list[bool]:
    """Compare the outputs that have a short label. Long text differs from its label even when it is right."""
    names = [name for name in outputs if name in labels and len(labels[name]) <= MAX_LABEL_CHARACTERS]
    return [join_words(outputs[name]) == join_words(labels[name]) for name in names]
