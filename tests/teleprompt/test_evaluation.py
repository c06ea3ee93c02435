"""The details that a job returns: feedback, predictions and generated text."""

import enum

import dspy
import PIL.Image
import pytest
from dspy import lm15

from dspy_hbbops.core.outcome import CREDENTIAL_IN_REPLY, TRUNCATED_REPLY
from dspy_hbbops.teleprompt.field_text import MAX_FIELD_LENGTH, format_field_value
from dspy_hbbops.teleprompt.traces import decode_prediction
from tests.support.evaluating import EXAMPLE, FunctionProgram, JobHarness, record_checked_errors
from tests.support.scripted import format_xml_reply

WRONG_EXAMPLE = EXAMPLE.copy(answer="even")
IMAGE = dspy.Image(PIL.Image.new("L", (2, 2)))


class Parity(enum.Enum):
    ODD = "odd"
    EVEN = "even"


class Pipeline(dspy.Module):
    def __init__(self):
        self.first = dspy.Predict("number -> hint")
        self.second = dspy.Predict("number, hint -> answer")

    def forward(self, number):
        return self.second(number=number, hint=self.first(number=number).hint)


def create_feedback_metric(calls):
    def metric(gold, pred, trace=None, pred_name=None, pred_trace=None):
        calls.append(pred_name)
        feedback = f"{pred_name} wrote {dict(pred_trace[0][2])} in {len(trace)} steps" if pred_name else "overall"
        return dspy.Prediction(score=float(gold.answer == pred.answer), feedback=feedback)

    return metric


def get_feedback(harness, example, **options):
    return harness.evaluator.evaluate_with_feedback(harness.binding, example, **options)


def test_feedback_holds_each_predictors_step_and_feedback():
    outcome = get_feedback(JobHarness(Pipeline(), create_feedback_metric([])), WRONG_EXAMPLE)
    assert outcome.detail["feedback"] == "overall"
    assert outcome.detail["steps"]["first"]["feedback"] == "first wrote {'hint': 'last digit'} in 2 steps"
    assert outcome.detail["steps"]["second"] == {
        "inputs": {"number": "7", "hint": "last digit"},
        "outputs": {"answer": "odd"},
        "score": 0.0,
        "feedback": "second wrote {'answer': 'odd'} in 2 steps",
    }


@pytest.mark.parametrize(
    ("example", "perfect_score", "expected_calls"),
    [(EXAMPLE, None, [None]), (EXAMPLE, 5, [None, "first", "second"]), (WRONG_EXAMPLE, 0, [None])],
)
def test_feedback_calls_the_metric_again_only_below_the_perfect_score(example, perfect_score, expected_calls):
    calls = []
    get_feedback(JobHarness(Pipeline(), create_feedback_metric(calls)), example, perfect_score=perfect_score)
    assert calls == expected_calls


def test_feedback_calls_a_metric_that_ignores_the_predictor_once():
    calls = []

    def metric(gold, pred, trace, pred_name, pred_trace):
        calls.append(gold)
        return {"score": 0, "feedback": "wrong"}

    assert get_feedback(JobHarness(Pipeline(), metric), EXAMPLE).detail["feedback"] == "wrong"
    assert len(calls) == 1


def test_feedback_keeps_the_score_if_the_call_for_a_predictor_raises():
    def metric(gold, pred, *, pred_name=None):
        return {None: 0.5}[pred_name]

    outcome = get_feedback(JobHarness(metric=metric), EXAMPLE)
    assert outcome.score == 0.5
    assert outcome.detail["steps"]["self"]["feedback"] is None


def test_feedback_holds_the_steps_before_a_failure():
    program = FunctionProgram(lambda self, number: int(self.step(number=number).answer))
    with record_checked_errors():
        outcome = get_feedback(JobHarness(program), EXAMPLE)
    assert outcome.failure.reason == "ValueError"
    assert outcome.detail["steps"]["step"]["outputs"] == {"answer": "odd"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (IMAGE, "[Image]"),
        ([IMAGE, "x"], '["[Image]", "x"]'),
        (f"see {IMAGE}", "see [Image]"),
        (IMAGE.url, "[Image]"),
        (IMAGE.url.partition(",")[2], "[Base64 data]"),
        ("ACGT" * 100, "ACGT" * 100),
        (PIL.Image.new("L", (2, 2)), "[Image]"),
        (dspy.History(messages=[{"photo": IMAGE}]), '{"messages": [{"photo": "[Image]"}]}'),
        (dspy.Audio(data="AAAA", audio_format="wav"), "[Audio]"),
        (dspy.Reasoning(content="Hm."), "Hm."),
        ("\x1b[2J", "\\x1b[2J"),
        ("x" * 10_000, "x" * (MAX_FIELD_LENGTH - 3) + "..."),
    ],
    ids=range(12),
)
def test_field_value_is_bounded_text_without_media(value, expected):
    assert format_field_value(value) == expected


def test_prediction_is_decoded_with_its_types():
    signature = dspy.Signature("number -> answer").with_updated_fields("answer", type_=Parity)
    harness = JobHarness(dspy.ChainOfThought(signature))
    detail = harness.evaluator.evaluate_with_prediction(harness.binding, EXAMPLE).detail
    assert detail["prediction"] == {"reasoning": "Hm.", "answer": "odd"}
    assert decode_prediction(detail, harness.template.predictors).answer is Parity.ODD


def test_prediction_of_a_program_that_returns_text_is_decoded_as_text():
    program = FunctionProgram(lambda self, number: self.step(number=number).answer)
    harness = JobHarness(program, lambda example, answer: answer == "odd")
    detail = harness.evaluator.evaluate_with_prediction(harness.binding, EXAMPLE).detail
    assert decode_prediction(detail, harness.template.predictors) == "odd"


@pytest.mark.parametrize(
    "write", [lambda: dspy.settings.lm("Write.")[0], lambda: dspy.Predict("number -> answer")(number="1").answer]
)
def test_generate_text_reports_a_truncated_reply(write):
    harness = JobHarness(disable_history=True)
    reply = lm15.Message.assistant(format_xml_reply(answer="First,"))
    harness.lm.engine.complete = lambda request: lm15.Response(None, request.model, reply, "length", lm15.Usage(9, 9))
    outcome = harness.evaluator.generate_text(write)
    assert outcome.failure.reason == TRUNCATED_REPLY
    assert outcome.usage.lm_calls == 1


def test_generate_text_never_rewrites_its_result(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "password")
    detail = {"instruction": "Route password resets; write token=value for part sk-10442-blue."}
    assert JobHarness().evaluator.generate_text(lambda: detail).detail == detail


def test_generate_text_discards_a_result_with_a_credential(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", 'f00d"feed-1234')
    outcome = JobHarness().evaluator.generate_text(lambda: ['Use f00d"feed-1234.'])
    assert outcome.failure.reason == CREDENTIAL_IN_REPLY
    assert outcome.detail is None


def test_failure_holds_no_credential_of_the_program_and_no_terminal_escape():
    def forward(self, number):
        raise OSError(f"\x1b[2J{self.search_api_key} {self.backup.kwargs['api_base']}")

    backup = dspy.LM("openai/model", api_base="https://app:hunter2hunter2@example.invalid/v1")
    with record_checked_errors():
        failure = (
            JobHarness(FunctionProgram(forward, search_api_key="f00dfeed12345678", backup=backup)).evaluate().failure
        )
    assert failure.message == "OSError: \\x1b[2J[redacted] https://[redacted]@example.invalid/v1"
