import shutil

import pytest

from dspy_hbbops import InputError
from tests.storage.format_1.scenarios import ParityEngine, run_compile
from tests.storage.test_format_1 import EXPECTED_WINNERS, restore_journal
from tests.support.compiling import GROWING, CompileHarness, get_input_numbers
from tests.support.pipeline import Pipeline
from tests.support.scripted import GOOD_INSTRUCTION, create_examples, create_scripted_lm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("earlier")
    return CompileHarness(trainset=create_examples(100), max_metric_calls=240, run_dir=run_dir, **GROWING).run()


def create_warm_run(earlier_directory, trainset=None, **options):
    options = {**GROWING, "max_metric_calls": 100, "max_reflection_calls": 0, "num_instructions": 1, **options}
    return CompileHarness(trainset=trainset or create_examples(130), warm_start=earlier_directory, **options)


def count_reused_scores(run):
    return sum(
        outcome.usage.lm_calls == 0
        for row in run.result.report.state.history.evaluations.values()
        for outcome in row.values()
    )


def test_warm_start_reuses_prompts_and_scores_after_more_data(earlier_run):
    run = create_warm_run(earlier_run.result.run_dir).run()
    assert run.result.best.instruction == GOOD_INSTRUCTION
    assert count_reused_scores(run) >= 60
    assert run.result.metric_calls == len(run.scored) <= 100


def test_warm_start_keeps_earlier_demos_out_of_validation(earlier_run):
    run = create_warm_run(earlier_run.result.run_dir, seed=5).run()
    earlier_demos = {number for request in earlier_run.scored for number in get_input_numbers(request)[:-1]}
    validation_numbers = {
        int(text.split("'number': '")[1].split("'")[0]) for text in run.result.report.example_descriptions.values()
    }
    assert earlier_demos
    assert not earlier_demos & validation_numbers


def test_warm_start_reuses_no_score_of_another_model(earlier_run):
    run = create_warm_run(earlier_run.result.run_dir, lm=create_scripted_lm(name="other")).run()
    assert run.result.best.instruction == GOOD_INSTRUCTION
    assert count_reused_scores(run) == 0


def test_warm_start_reuses_no_score_of_relabeled_example(earlier_run):
    trainset = [example.copy(answer="unknown").with_inputs("number") for example in create_examples(100)]
    assert count_reused_scores(create_warm_run(earlier_run.result.run_dir, trainset).run()) == 0


def test_warm_started_run_reopens_after_earlier_run_is_deleted(earlier_run):
    shutil.copytree(earlier_run.result.run_dir, "earlier")
    first_run = create_warm_run("earlier", run_dir="run").run()
    shutil.rmtree("earlier")
    reopened_run = create_warm_run("earlier", run_dir="run").run()
    assert reopened_run.requests == []
    assert reopened_run.outcome == first_run.outcome


def test_warm_start_takes_winner_of_format_1_run():
    restore_journal("compile_finished")
    result = run_compile(
        ParityEngine(), "new", warm_start="run", max_metric_calls=60, num_instructions=1, retrieval=False
    )
    space = result.report.state.space
    texts = [space.get_prompts(candidate)["self"].text for candidate in result.report.state.history.evaluations]
    assert EXPECTED_WINNERS["compile_finished"]["prompt"] in texts


def test_warm_start_refuses_missing_or_unrelated_run(earlier_run):
    with pytest.raises(InputError, match="holds no run"):
        create_warm_run("missing").run()
    with pytest.raises(InputError, match="has the predictors"):
        create_warm_run(earlier_run.result.run_dir, student=Pipeline()).run()
