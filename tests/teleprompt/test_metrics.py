"""Metrics of every kind, and failures of a candidate."""

import math
import re

import dspy
import numpy as np
import pytest
import torch

from dspy_hbbops import InputError, ScoringError
from dspy_hbbops.teleprompt.metric import Metric
from tests.support.compiling import CompileHarness, create_reply_function
from tests.support.evaluating import EXAMPLE, JobHarness
from tests.support.scripted import (
    GOOD_INSTRUCTION,
    create_scripted_lm,
    format_xml_reply,
    generate_reply,
    get_parity,
    hash_to_unit_interval,
    metric,
)


def score_with_feedback(gold, pred, trace, pred_name, pred_trace):
    return dspy.Prediction(score=float(metric(gold, pred)), feedback="Look at the last digit.")


class ModuleMetric(dspy.Module):
    def forward(self, example, prediction, trace=None):
        return metric(example, prediction)


class AsyncModuleMetric(dspy.Module):
    async def aforward(self, example, prediction, trace=None):
        return metric(example, prediction)


async def score_asynchronously(example, prediction):
    return metric(example, prediction)


def raise_key_error(example, prediction):
    raise KeyError("gold")


METRICS = {
    "zero or minus one": lambda gold, pred: metric(gold, pred) - 1,
    "percent": lambda gold, pred, trace=None: 100 if metric(gold, pred) else 20,
    "numpy": lambda gold, pred: np.bool_(metric(gold, pred)),
    "torch": lambda gold, pred: torch.tensor([0.001 * metric(gold, pred)]),
    "prediction": score_with_feedback,
    "module": ModuleMetric(),
    "async module": AsyncModuleMetric(),
    "async function": score_asynchronously,
    "strict under a trace": lambda gold, pred, trace=None: metric(gold, pred) if trace else 3 + 2 * metric(gold, pred),
    "own third parameter": lambda gold, pred, weight=2.0: weight * metric(gold, pred),
    "trace by name": lambda gold, pred, *, trace=None: metric(gold, pred),
}


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("keep_trace", [False, True])
def test_metric_scores_a_right_answer_above_a_wrong_one(name, keep_trace):
    harness = JobHarness(metric=METRICS[name])
    right = harness.evaluator.evaluate_example(harness.binding, EXAMPLE, keep_trace)
    wrong = harness.evaluator.evaluate_example(harness.binding, EXAMPLE.copy(answer="even"), keep_trace)
    assert right.score > wrong.score


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda gold, pred: (), ()),
        (lambda gold, pred, trace=None: (trace,), ("trace",)),
        (lambda gold, pred, weight=2.0: (weight,), (2.0,)),
        (lambda gold, pred, weight=2.0, trace=None: (weight, trace), (2.0, "trace")),
        (lambda gold, pred, trace=None, alpha=1, beta=2: (trace, alpha, beta), ("trace", 1, 2)),
        (lambda gold, pred, steps, name, step: (steps, name, step), ("trace", "name", "step")),
        (lambda gold, pred, *, pred_name=None: (pred_name,), ("name",)),
        (lambda *arguments: arguments[2:], ("trace",)),
    ],
)
def test_metric_receives_only_the_arguments_that_it_accepts(function, expected):
    assert Metric(function)(EXAMPLE, None, "trace", "name", "step") == expected


@pytest.mark.parametrize("value", [None, "exact", lambda example: 1, ModuleMetric])
def test_metric_rejects_a_value_that_cannot_score(value):
    with pytest.raises(InputError, match="metric must"):
        CompileHarness(metric=value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero or minus one", "percent", "prediction", "strict under a trace"])
def test_compile_finds_the_best_prompt_and_keeps_only_right_traces_on_any_scale(name):
    run = CompileHarness(metric=METRICS[name], instructions=[GOOD_INSTRUCTION], num_demo_sets=3).run()
    traces = [demo for demo in run.pool_demos if demo.get("augmented")]
    assert traces
    assert all(demo.answer == get_parity(demo.number) for demo in traces)
    assert run.program.signature.instructions == GOOD_INSTRUCTION
    assert not run.result.failures


@pytest.mark.slow
@pytest.mark.parametrize("score", [-1, dspy.Prediction(score=0.0)], ids=["negative", "truthy"])
def test_compile_keeps_no_trace_when_all_are_wrong(score):
    run = CompileHarness(metric=lambda example, prediction: score, max_metric_calls=60).run()
    assert run.pool_demos
    assert not any(demo.get("augmented") for demo in run.pool_demos)
    assert run.result.kept_original


@pytest.mark.slow
def test_metric_threshold_selects_the_traces():
    run = CompileHarness(metric=lambda example, prediction: int(example.number), metric_threshold=20).run()
    numbers = [int(demo.number) for demo in run.pool_demos if demo.get("augmented")]
    assert 20 <= min(numbers) < 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken_metric", "expected_text", "options"),
    [
        (raise_key_error, "KeyError", {}),
        (lambda gold, pred: None, "None", {"num_threads": 32, "method": "random"}),
        (lambda gold, pred: math.nan, "nan", {"max_bootstrapped_demos": 0}),
        (lambda gold, pred: "0.5", "'0.5'", {}),
    ],
)
def test_compile_stops_before_any_proposal_if_the_metric_never_scores(broken_metric, expected_text, options):
    run = CompileHarness(metric=broken_metric, max_metric_calls=400, **options)
    with pytest.raises(ScoringError, match=rf"metric failed on the example .*'number': '\d+'.*{expected_text}"):
        run.run()
    assert run.requests == run.scored
    assert len(run.requests) <= 20
    assert run.result.program.dump_state() == run.student.dump_state()


@pytest.mark.slow
def test_compile_accepts_a_repaired_metric_in_the_same_run_directory(reference_run):
    with pytest.raises(ScoringError):
        CompileHarness(metric=raise_key_error, run_dir="run").run()
    assert CompileHarness(run_dir="run").run().outcome == reference_run.outcome


@pytest.mark.slow
@pytest.mark.parametrize("fails_with_trace", [True, False])
def test_compile_stops_if_the_metric_fails_in_one_of_its_two_modes(fails_with_trace):
    def score_in_one_mode(example, prediction, trace=None):
        return (raise_key_error if bool(trace) == fails_with_trace else metric)(example, prediction)

    run = CompileHarness(metric=score_in_one_mode, max_metric_calls=400)
    with pytest.raises(ScoringError, match="KeyError"):
        run.run()
    assert len(run.scored) < 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken_metric", "failure_rate"), [(lambda gold, pred: math.nan, 0.03), (raise_key_error, 0.12)]
)
def test_compile_finds_the_best_prompt_if_the_metric_fails_on_some_examples(broken_metric, failure_rate):
    def is_failing(text):
        return hash_to_unit_interval(re.search(r"\d+", text)[0]) < failure_rate

    def score_most_examples(example, prediction):
        return (broken_metric if is_failing(example.number) else metric)(example, prediction)

    options = {"instructions": [GOOD_INSTRUCTION], "num_demo_sets": 2, "max_metric_calls": 250}
    run = CompileHarness(metric=score_most_examples, **options).run()
    [(count, failure)] = run.result.failures
    assert count == len({request for request in run.scored if is_failing(request[1][-1])})
    assert is_failing(failure.example)
    assert failure.example in repr(run.result)
    assert run.program.signature.instructions == GOOD_INSTRUCTION
    assert run.program.score > 40


@pytest.mark.slow
@pytest.mark.parametrize(("method", "offset"), [("pooled", -5), ("pooled", 0), ("hyperband", -5)])
def test_unparsable_answer_ranks_below_the_worst_real_one(method, offset):
    lm = create_scripted_lm(lambda system, turns: format_xml_reply(answer="wrong") if "Be wrong." in system else "?")
    options = {"instructions": ["Mumble.", "Be wrong.", "Babble."], "demo_sets": [], "method": method}
    run = CompileHarness(metric=lambda gold, pred: metric(gold, pred) + offset, lm=lm, **options).run()
    assert run.program.signature.instructions == "Be wrong."
    assert [failure.kind for _, failure in run.result.failures] == ["answer"]


@pytest.mark.slow
def test_original_that_makes_the_program_raise_is_only_a_weak_candidate():
    class StrictProgram(dspy.Module):
        def __init__(self):
            self.step = dspy.Predict("number -> answer")

        def forward(self, number):
            return dspy.Prediction(answer={"odd": "odd", "even": "even"}[self.step(number=number).answer])

    respond = create_reply_function(
        lambda system, turns: generate_reply(system, turns) if turns[1:] else format_xml_reply(answer="It is odd.")
    )
    run = CompileHarness(StrictProgram(), lm=create_scripted_lm(respond), max_metric_calls=400).run()
    assert run.program.step.demos
    assert [failure.reason for _, failure in run.result.failures] == ["KeyError"]
