import json
import runpy
from pathlib import Path

import datasets
import dspy
import pytest
from dspy.utils import DummyLM

PROGRAMS = Path(__file__).parent.parent / "programs"
TABLE_TASKS = ["number_words", "order_extraction", "find_and_classify"]


@pytest.fixture
def run_task_file(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROGRAMS)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda name: runpy.run_path(str(PROGRAMS / f"{name}.py"))


def write_splits(directory, train, test, prefix=""):
    for split, rows in (("train", train), ("test", test)):
        (directory / f"{prefix}{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(directory)


@pytest.mark.parametrize("name", ["trip_origin", *TABLE_TASKS])
def test_generated_task_has_distinct_deterministic_scorable_examples(run_task_file, name):
    names = run_task_file(name)
    examples = names["trainset"] + names["testset"]
    assert len(names["trainset"]) == 250
    assert len(names["testset"]) == 120
    assert len({tuple(example.inputs().values()) for example in examples}) == len(examples)
    assert run_task_file(name)["trainset"] == names["trainset"]
    assert all(names["metric"](example, dspy.Prediction(**example.labels())) == 1 for example in examples)

    example = examples[0]
    replies = [dict.fromkeys(step.signature.output_fields, "unsure") for step in names["program"].predictors()]
    with dspy.context(lm=DummyLM(replies)):
        assert names["metric"](example, names["program"](**example.inputs())) == 0


def test_find_and_classify_has_instructions_for_each_predictor(run_task_file):
    names = run_task_file("find_and_classify")
    assert list(names["instructions"]) == [name for name, _ in names["program"].named_predictors()]


@pytest.mark.parametrize(("answer", "score"), [("from oslo.", True), ("Rome", False), ("Oslo to Rome", False)])
def test_trip_origin_scores_city_in_any_wording(run_task_file, answer, score):
    assert run_task_file("trip_origin")["metric"](dspy.Example(city="Oslo"), dspy.Prediction(city=answer)) is score


def test_gsm8k_separates_reasoning_from_answer(run_task_file, tmp_path):
    names = run_task_file("gsm8k")
    train = [{"question": "Twice 600?", "answer": "2*600=<<2*600=1200>>1200\n#### 1,200"}]
    [example] = names["load"](write_splits(tmp_path, train, [{"question": "One?", "answer": "#### 1"}]))["trainset"]
    assert example.labels().toDict() == {"reasoning": "2*600=1200", "answer": "1,200"}
    answers = ["$1200.00", "It is 1,200.", "1300-1200", "-1200", "120", "no idea"]
    scores = [names["metric"](example, dspy.Prediction(answer=answer)) for answer in answers]
    assert scores == [True] * 3 + [False] * 3


def test_gsm8k_rejects_answer_without_final_number(run_task_file, tmp_path):
    rows = [{"question": "One?", "answer": "Probably 1"}]
    with pytest.raises(ValueError, match="####"):
        run_task_file("gsm8k")["load"](write_splits(tmp_path, rows, rows))


def test_arc_labels_numbered_choices_with_letters(run_task_file, tmp_path):
    row = {"question": "Which is hot?", "choices": {"text": ["ice", "steam"], "label": ["1", "2"]}, "answerKey": "2"}
    [example] = run_task_file("arc")["load"](write_splits(tmp_path, [row], [{**row, "question": "And now?"}]))[
        "trainset"
    ]
    assert example.choices == "A. ice\nB. steam"
    assert example.answer == "B"


def test_banking77_samples_across_sorted_file(run_task_file, tmp_path):
    lines = [f'"{category}, query {index}",{category}' for category in ("lost_card", "top_up") for index in range(50)]
    (tmp_path / "train.csv").write_text("\n".join(["text,category", *lines]))
    (tmp_path / "test.csv").write_text("text,category\nNone,top_up\n")
    names = run_task_file("banking77")
    loaded = names["load"](str(tmp_path), train_size="10")
    assert len(loaded["trainset"]) == 10
    assert {example.category for example in loaded["trainset"]} == {"lost_card", "top_up"}
    assert loaded["testset"][0].text == "None"
    assert names["metric"](loaded["testset"][0], dspy.Prediction(category="Top up"))


def test_instruction_induction_keeps_test_inputs_out_of_training(run_task_file, tmp_path):
    rows = [{"input": "cat", "output": "a"}, {"input": "dog", "output": "o"}]
    names = run_task_file("instruction_induction")
    loaded = names["load"](write_splits(tmp_path, rows, rows[:1], "second_word_letter."), task="second_word_letter")
    assert [example.input for example in loaded["trainset"]] == ["dog"]
    assert not names["metric"](loaded["testset"][0], dspy.Prediction(output=""))
    with pytest.raises(ValueError, match="Choose from: antonyms"):
        names["load"](task="antonym")


def test_instruction_induction_reads_published_layout(run_task_file, tmp_path):
    file = tmp_path / "antonyms.json"
    file.write_text(json.dumps({"metadata": {}, "examples": {"1": {"input": "up", "output": "down"}}}, indent=2))
    assert run_task_file("instruction_induction")["_read_published_file"](str(file)) == [
        {"input": "up", "output": "down"}
    ]


def test_read_file_names_missing_value(run_task_file, tmp_path):
    rows = [{"input": "up", "output": "down"}, {"input": "in"}]
    with pytest.raises(ValueError, match="record 2 has no 'output'"):
        run_task_file("instruction_induction")["load"](write_splits(tmp_path, rows, rows, "antonyms."))
