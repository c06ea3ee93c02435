import re

import datasets
import dspy
import pandas as pd
import PIL.Image
import pytest

from dspy_hbbops import BudgetError, InputError
from dspy_hbbops.teleprompt.split import create_split
from tests.support.compiling import CompileHarness
from tests.support.scripted import create_examples, create_rows, get_parity

FORMS = {
    "dicts": lambda: create_rows(80),
    "generator": lambda: iter(create_examples(80)),
    "without with_inputs": lambda: [dspy.Example(row) for row in create_rows(80)],
    "DataFrame": lambda: pd.DataFrame(create_rows(80)),
    "Dataset": lambda: datasets.Dataset.from_list(create_rows(80)),
}


@pytest.mark.parametrize("form", FORMS)
def test_compile_treats_every_data_form_as_same_run(reference_run, form):
    run = CompileHarness(None, FORMS[form](), run_dir=reference_run.result.run_dir).run()
    assert run.outcome == reference_run.outcome
    assert not run.requests


class AmbiguousInputs(dspy.Module):
    def __init__(self):
        self.draft, self.final = dspy.Predict("number -> answer"), dspy.Predict("number, answer -> verdict")

    def forward(self, **inputs):
        return self.draft(**inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainset": []}, "trainset is empty"),
        ({"trainset": {"train": create_rows(9)}}, "one of its splits"),
        ({"trainset": ["7"]}, r"trainset\[0\] must be"),
        ({"trainset": [*create_rows(30), {"numbr": "1"}]}, r"trainset\[30\] lacks the program's inputs: \['number'\]"),
        ({"valset": [dspy.Example(number="1", answer="odd").with_inputs("answer")]}, r"valset\[0\] lacks"),
        ({"student": AmbiguousInputs(), "trainset": create_rows(30)}, "input or a label"),
        ({"student": AmbiguousInputs(), "instructions": ["Go."]}, "dict with keys"),
        ({"student": dspy.Predict}, "instance of dspy.Module"),
        ({"testset": create_examples(5)}, "none is held out"),
        ({"instructions": "Go."}, "must be a list"),
        ({"instructions": [str(n) for n in range(5_000)]}, "1 to 5,000 instructions"),
        ({"task_model": "openai/gpt-4o-mini"}, "Expected a dspy.LM"),
    ],
)
def test_compile_refuses_unusable_input_before_any_call(options, message):
    run = CompileHarness(**options)
    with pytest.raises(InputError, match=message):
        run.run()
    assert not run.requests


def test_budget_error_names_minimum_calls():
    with pytest.raises(BudgetError, match=r"at least \d+") as raised:
        CompileHarness(max_metric_calls=3).run()
    min_calls = int(re.search(r"at least (\d+)", str(raised.value))[1])
    assert len(CompileHarness(max_metric_calls=min_calls).run().result.report.state.history.evaluations) >= 2


@pytest.mark.slow
def test_demo_sets_mix_classes_of_sorted_data():
    run = CompileHarness(None, sorted(create_examples(200), key=lambda row: row.answer), max_metric_calls=200).run()
    sets = [demos for demos in run.result.report.state.space.predictors[0].demo_values if len(demos) > 2]
    assert sets
    assert all({demo.answer for demo in demos} == {"odd", "even"} for demos in sets)


@pytest.mark.parametrize(
    "options", [{"valset": create_examples(6)}, {"demo_sets": [create_rows(3)]}, {"trainset": create_examples(6) * 3}]
)
def test_example_is_never_scored_with_itself_as_demo(options):
    run = CompileHarness(**{"trainset": create_examples(6), **options}).run()
    numbers = [re.findall(r"<number>\s*(\d+)", "".join(turns)) for _, turns in run.scored]
    assert any(shown for *shown, _ in numbers)
    assert not any(asked in shown for *shown, asked in numbers)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_summary_warns_of_tiny_data(size):
    result = CompileHarness(None, create_examples(size), max_metric_calls=None).run().result
    assert result.measured.examples <= size
    assert "too few examples to trust" in repr(result)


def test_compile_returns_original_from_pool_of_one():
    run = CompileHarness(instructions=[], demo_sets=[]).run()
    assert run.result.kept_original
    assert 0 < run.program.score < 100


@pytest.mark.slow
def test_journal_keeps_empty_non_latin_and_long_values():
    notes = [None, float("nan"), "", "奇数 عدد 🙂", "long " * 4_000, "'; --\x00"]
    frame = pd.DataFrame([{**row, "note": notes[n % len(notes)]} for n, row in enumerate(create_rows(48))])

    def run_compile():
        return CompileHarness(dspy.Predict("number, note -> answer"), frame, run_dir="run", max_metric_calls=80).run()

    first, resumed = run_compile(), run_compile()
    sent = {re.search(r"<note>\n(.*)\n</note>", turns[-1], re.S)[1] for _, turns in first.scored}
    assert {note.strip() for note in sent} == {note.strip() for note in notes[2:]}
    assert resumed.outcome == first.outcome
    assert not resumed.requests and not first.result.failures


@pytest.mark.slow
def test_dataset_images_are_sent_as_images():
    image_rows = [
        {"number": str(n), "picture": PIL.Image.new("L", (2, 2), n), "answer": get_parity(n)} for n in range(30)
    ]
    student = dspy.Predict("number, picture: dspy.Image -> answer")
    run = CompileHarness(student, datasets.Dataset.from_list(image_rows), max_metric_calls=60).run()
    assert all("<media>" in turn for _, turns in run.scored for turn in turns[::2])
    assert not run.result.failures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grow": "yes"}, "grow must be True or False"),
        ({"retrieval": 4}, "retrieval must be"),
        ({"max_reflection_calls": -1}, "max_reflection_calls must be between"),
        ({"max_prompt_tokens": 0.5}, "max_prompt_tokens must be a whole number"),
        ({"dataset_metric": "f1"}, "dataset_metric must be a function"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"warm_start": True}, "warm_start must be"),
    ],
)
def test_optimizer_refuses_unusable_setting(options, message):
    with pytest.raises(InputError, match=message):
        CompileHarness(**options)


@pytest.mark.parametrize(("row_count", "expected_count"), [(10, 6), (80, 60), (100, 60), (200, 120), (5_000, 4_000)])
def test_large_split_protects_validation_examples(row_count, expected_count):
    split = create_split(list(map(str, range(row_count))), None, 0, needs_training=True, needs_large_training=True)
    assert len(split.validation) == expected_count
    assert sorted(split.demos + split.validation) == list(range(row_count))
