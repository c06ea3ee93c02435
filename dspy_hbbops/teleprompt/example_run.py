"""One run of a program and its metric on one example, and the details that its outcome can carry."""

from collections.abc import Collection
from typing import Any

import dspy
import numpy as np

from dspy_hbbops.core.outcome import FailureKind, parse_score
from dspy_hbbops.runtime.failures import format_value
from dspy_hbbops.teleprompt.copying import Copier
from dspy_hbbops.teleprompt.entry_point import call_synchronously
from dspy_hbbops.teleprompt.field_text import format_field_value, format_fields
from dspy_hbbops.teleprompt.metric import Metric, get_feedback
from dspy_hbbops.teleprompt.traces import TraceStep, encode_prediction, encode_trace, group_trace_steps

# The top of the two common scales, for a caller that does not know the metric's range.
PERFECT_SCORES = (1.0, 100.0)


class ExampleRun:
    """Call its methods inside the job's DSPy context.

    Attributes:
        stage: The user code that is running or that raised.
        score: None until the metric has returned a number.
    """

    def __init__(self, metric: Metric, example: dspy.Example) -> None:
        self._metric = metric
        self._original_example = example
        # The program and the metric share one copy, as they share the example in dspy.Evaluate.
        self._example = Copier().copy_value(example)
        self._prediction: Any = None
        self._metric_value: Any = None
        self._trace: list[Any] = []
        self.stage: FailureKind = "program"
        self.score: float | None = None

    def run_program(self, program: dspy.Module) -> None:
        try:
            self._prediction = call_synchronously(program, **self._example.inputs())
        finally:
            self._trace = list(dspy.settings.trace)  # Before a judge adds its own steps.
        if dspy.settings.track_usage and isinstance(self._prediction, dspy.Prediction):
            self._prediction.set_lm_usage(dspy.settings.usage_tracker.get_total_tokens())

    def run_metric(self, pass_trace: bool) -> None:
        self.stage = "metric"
        self._metric_value = self._call_metric(list(self._trace) if pass_trace else None)
        self.score = parse_score(self._metric_value)

    def get_answer_detail(self, secrets: Collection[str]) -> str | None:
        return None if self.score is None else format_value(self._prediction, secrets)

    def get_demo_detail(self, secrets: Collection[str]) -> dict[str, Any] | None:
        if self.score is None:
            return None
        is_verdict = isinstance(getattr(self._metric_value, "score", self._metric_value), bool | np.bool_)
        return {"verdict": is_verdict, "demos": encode_trace(self._trace, self._original_example, secrets)}

    def get_prediction_detail(self, secrets: Collection[str]) -> dict[str, Any] | None:
        if self.stage == "program":
            return None
        answer = format_value(self._prediction, secrets)
        return {"answer": answer, "prediction": encode_prediction(self._prediction, secrets)}

    def get_feedback_detail(self, secrets: Collection[str], perfect_score: float | None) -> dict[str, Any]:
        """If the score is imperfect and the metric has feedback by predictor, this calls it once for each."""
        needs_feedback = self._metric.has_predictor_feedback and self._is_imperfect(perfect_score)
        steps = {}
        for name, predictor_steps in group_trace_steps(self._trace).items():
            # The last turn of an agent loop has the whole history, and only the first has the question.
            inputs = {**predictor_steps[0].declared_inputs, **predictor_steps[-1].declared_inputs}
            step = predictor_steps[-1]._replace(inputs=inputs)
            score, feedback = self._request_feedback(name, step) if needs_feedback else (None, None)
            steps[name] = {
                "inputs": format_fields(step.inputs, secrets),
                "outputs": format_fields(step.outputs, secrets),
                "score": score,
                "feedback": _format_feedback(feedback, secrets),
            }
        return {
            "answer": "" if self.stage == "program" else format_value(self._prediction, secrets),
            "feedback": _format_feedback(get_feedback(self._metric_value), secrets),
            "steps": steps,
        }

    def _is_imperfect(self, perfect_score: float | None) -> bool:
        if self.score is None:
            return False
        return self.score not in PERFECT_SCORES if perfect_score is None else self.score < perfect_score

    def _request_feedback(self, name: str, step: TraceStep) -> tuple[float | None, Any]:
        try:
            value = self._call_metric(list(self._trace), name, [tuple(step)])
            return parse_score(value), get_feedback(value)
        except Exception:
            # The example's score stands. A service error is raised later, from the meter's record of it.
            return None, None

    def _call_metric(self, *arguments: Any) -> Any:
        return self._metric(self._example, self._prediction, *arguments)


def _format_feedback(feedback: Any, secrets: Collection[str]) -> str | None:
    return None if feedback is None else format_field_value(feedback, secrets) or None
