"""Single jobs on the scripted task, without a search around them."""

from contextlib import contextmanager
from unittest import mock

import dspy

from dspy_hbbops.core.secrets import get_environment_secrets
from dspy_hbbops.runtime.attempt import Attempt, current_attempt
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator, get_worker_settings
from dspy_hbbops.teleprompt.metric import Metric
from dspy_hbbops.teleprompt.program_template import ProgramTemplate
from dspy_hbbops.teleprompt.traces import decode_demo
from tests.support import scripted

EXAMPLE = scripted.create_examples(1, start=7)[0]
REPLY_FIELDS = {"plan": "Hm.", "rationale": "Hm.", "hint": "last digit", "answer": "odd"}


def reply_odd(system, turns):
    """Give the right answer to EXAMPLE, with the other fields that the signature asks for."""
    return scripted.format_xml_reply(**{name: text for name, text in REPLY_FIELDS.items() if f"<{name}>" in system})


@contextmanager
def record_checked_errors():
    """Yield the errors that jobs report to the runtime, and accept every outcome."""
    errors = []

    def record_errors(outcome, reported_errors, secrets):
        errors.extend(reported_errors)
        return outcome

    with mock.patch("dspy_hbbops.teleprompt.evaluation.check_outcome", record_errors):
        yield errors


class FunctionProgram(dspy.Module):
    """Has one predictor and the given attributes, and returns `function(self, **inputs)`."""

    def __init__(self, function, signature="number -> answer", **attributes):
        self.step = dspy.Predict(signature)
        self.function = function
        vars(self).update(attributes)

    def forward(self, **inputs):
        return self.function(self, **inputs)


class JobHarness:
    def __init__(self, program=None, metric=scripted.metric, lm=None, **settings):
        self.lm = lm or scripted.create_scripted_lm(reply_odd)
        self.template = ProgramTemplate("student", scripted.create_program() if program is None else program)
        self.binding = self.template.original_prompts
        worker_settings = get_worker_settings(lm=self.lm, **settings)
        self.evaluator = ProgramEvaluator(
            self.template, Metric(metric), worker_settings, get_environment_secrets(), tracker=None
        )

    @property
    def requests(self):
        return self.lm.engine.requests

    def evaluate(self, example=EXAMPLE, attempt=None):
        token = current_attempt.set(attempt or Attempt())
        try:
            return self.evaluator.evaluate_example(self.binding, example)
        finally:
            current_attempt.reset(token)

    def bootstrap_demos(self, example=EXAMPLE):
        """Return the demo of each predictor, by name."""
        stored = self.evaluator.evaluate_example(self.binding, example, keep_trace=True).detail["demos"]
        predictors = self.template.predictors
        return {name: decode_demo(demo, predictors[name].signature, example) for name, demo in stored.items()}
