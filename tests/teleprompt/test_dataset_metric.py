import dspy
import pytest
from sklearn.metrics import f1_score

from dspy_hbbops import ScoringError
from dspy_hbbops.core import statistics
from tests.support.compiling import CompileHarness, get_input_numbers
from tests.support.scripted import create_scripted_lm, format_xml_reply, hash_to_unit_interval

MAJORITY = "Always say common."
BALANCED = "Watch for the rare class."


def get_label(number):
    return "rare" if number % 8 == 0 else "common"


def create_imbalanced_examples(start, stop):
    return [dspy.Example(number=str(n), answer=get_label(n)).with_inputs("number") for n in range(start, stop)]


def generate_imbalanced_reply(system, turns):
    """MAJORITY has an accuracy of 0.88 and a macro-F1 of 0.47. BALANCED has 0.76 and 0.68."""
    number = get_input_numbers((system, turns))[-1]
    if MAJORITY in system:
        return format_xml_reply(answer="common")
    false_alarm = hash_to_unit_interval(number) < (0.27 if BALANCED in system else 0.7)
    return format_xml_reply(answer="rare" if false_alarm else get_label(number))


def compute_macro_f1(examples, predictions):
    return f1_score([row.answer for row in examples], [row.answer for row in predictions], average="macro")


def create_imbalanced_run(**options):
    return CompileHarness(
        trainset=create_imbalanced_examples(0, 200),
        lm=create_scripted_lm(generate_imbalanced_reply),
        instructions=[MAJORITY, BALANCED],
        demo_sets=[],
        max_metric_calls=400,
        **options,
    )


@pytest.mark.slow
def test_dataset_metric_picks_better_winner_than_accuracy(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 100)
    testset = create_imbalanced_examples(1_000, 1_120)
    assert create_imbalanced_run().run().result.best.instruction == MAJORITY
    run = create_imbalanced_run(dataset_metric=compute_macro_f1, testset=testset).run()
    assert run.result.best.instruction == BALANCED
    assert run.result.metric_calls <= 400
    with dspy.context(lm=run.lm):
        expected_value = compute_macro_f1(testset, [run.program(**example.inputs()) for example in testset])
    assert run.result.test.winner == pytest.approx(expected_value)
    assert 0 < run.result.test.difference.low < run.result.test.difference.mean < run.result.test.difference.high


def test_dataset_metric_error_is_raised_before_the_search():
    run = create_imbalanced_run(dataset_metric=lambda examples, predictions: predictions[0].missing_field)
    with pytest.raises(ScoringError, match="dataset_metric failed"):
        run.run()
    assert len(run.requests) <= 25


@pytest.mark.slow
def test_dataset_metric_changes_only_copies_of_the_examples():
    def clear_tags(examples, predictions):
        return sum(len(example.tags.pop()) for example in examples)

    trainset = [example.copy(tags={"a"}).with_inputs("number") for example in create_imbalanced_examples(0, 20)]
    CompileHarness(trainset=trainset, dataset_metric=clear_tags, max_metric_calls=40).run()
    assert all(example.tags == {"a"} for example in trainset)
