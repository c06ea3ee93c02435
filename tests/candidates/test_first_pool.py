import re

import dspy
import pytest
from dspy import lm15

from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.teleprompt.candidates.bootstrapping import select_passing_traces
from dspy_hbbops.teleprompt.candidates.generation import MIN_REPLY_TOKENS, get_reply_config
from tests.candidates.harness import FactoryHarness, reply_with
from tests.support.compiling import CompileHarness, create_reply_function, is_proposal, read_journal_calls
from tests.support.scripted import GOOD_INSTRUCTION, Engine, create_examples, create_scripted_lm, format_xml_reply

SEARCHED_COUNT = {"max_bootstrapped_demos": None, "max_labeled_demos": None}


class TemperatureRejectingEngine(Engine):
    def complete(self, request):
        if request.config.temperature is not None:
            raise lm15.InvalidRequestError("Unsupported parameter: 'temperature'")
        return super().complete(request)


def run_compile(**options):
    return CompileHarness(**{"max_metric_calls": 60, "num_threads": 1, "run_dir": "run", **options}).run()


def get_choices(run):
    [choices] = run.result.report.state.space.predictors
    return choices


def count_bootstrap_calls():
    return sum(key.startswith("bootstrap") for key in read_journal_calls("run"))


@pytest.mark.parametrize(
    ("scores", "threshold", "baseline_scores", "expected_indices"),
    [
        ([0, 90, 100], None, [], [1, 2]),
        ([-1, 0], None, [], [1]),
        ([0.2, 0.6], 0.1, [], [0, 1]),
        ([0, 0], None, [0], []),
        ([0.5, 0.5], None, [0.1], [0, 1]),
    ],
)
def test_select_passing_traces(scores, threshold, baseline_scores, expected_indices):
    outcomes = [Outcome(score, detail={"verdict": False, "demos": {}}) for score in scores]
    assert list(select_passing_traces(outcomes, threshold, baseline_scores)) == expected_indices


def test_reply_limit_is_raised_only_for_inherited_lm():
    task_lm = create_scripted_lm(max_tokens=5)
    inputs = FactoryHarness(lm=task_lm, reflection_lm=create_scripted_lm(max_tokens=5)).inputs
    assert get_reply_config(inputs, inputs.models.prompt_lm) == {"max_tokens": MIN_REPLY_TOKENS}
    assert get_reply_config(inputs, inputs.models.reflection_lm) == {}


@pytest.mark.slow
def test_proposals_succeed_when_temperature_is_rejected():
    run = run_compile(prompt_model=dspy.LM("reasoner", engine=TemperatureRejectingEngine(), cache=False))
    assert GOOD_INSTRUCTION in get_choices(run).instructions


@pytest.mark.slow
def test_bare_label_proposals_are_discarded_and_reported():
    run = run_compile(prompt_model=create_scripted_lm(reply_with("odd")))
    assert get_choices(run).instructions == ["Answer."]
    assert "2 of 2 proposals were discarded before any evaluation: 2 only a label or an input" in run.result.notes


@pytest.mark.slow
def test_proposal_origin_lists_examples_in_its_requests():
    trainset = create_examples(40, start=100)
    run = run_compile(trainset=trainset, valset=create_examples(20), num_instructions=2)
    texts = "".join(turns[-1] for system, turns in run.requests if is_proposal(system))
    assert len(get_choices(run).instruction_origins[1].training_indices) == len(set(re.findall(r"1\d\d", texts))) > 8


@pytest.mark.slow
def test_proposal_requests_omit_validation_examples():
    examples = create_examples(20, start=100)
    run = run_compile(trainset=examples, valset=examples)
    texts = [turns[-1] for system, turns in run.requests if is_proposal(system)]
    assert [re.findall(r"1\d\d", text) for text in texts] == [[], []]


@pytest.mark.slow
def test_complete_labels_need_no_bootstrapping():
    run = run_compile(**SEARCHED_COUNT)
    assert count_bootstrap_calls() == 0
    assert sorted(map(len, get_choices(run).demo_sets))[:3] == [0, 4, 16]


@pytest.mark.slow
def test_preflight_accepts_metric_that_raises_only_without_demos():
    def score(example, prediction, trace=None):
        return ["even", "odd"].index(prediction.answer) == int(example.number) % 2

    def answer(system, turns):
        return format_xml_reply(answer="odd" if len(turns) > 1 else "It is odd.")

    run = run_compile(metric=score, lm=create_scripted_lm(create_reply_function(answer)), **SEARCHED_COUNT)
    assert run.program.demos
