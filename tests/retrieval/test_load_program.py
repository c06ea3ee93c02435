import json
from pathlib import Path

import dspy
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.teleprompt.candidates.retrieval_index import build_nearest_neighbor_program
from dspy_hbbops.teleprompt.saving import get_program_state, load_program, load_program_state, save_program
from tests.retrieval.topic_task import (
    create_topic_examples,
    create_topic_lm,
    create_topic_program,
    encode_topics,
    get_requested_items,
)

QUERY = "topic 3 item 99"
API_KEY = "q1w2e3r4t5y6u7i8"


def create_reasoning_program():
    return dspy.ChainOfThought("text -> answer")


class NestedProgram(dspy.Module):
    def __init__(self):
        self.stages = {"first": [create_topic_program()]}

    def forward(self, text):
        return self.stages["first"][0](text=text)


def add_retrieval(student):
    return build_nearest_neighbor_program(student, create_topic_examples(64), count=2, encoder=encode_topics)


def add_demos(student):
    return dspy.LabeledFewShot(2).compile(student, trainset=create_topic_examples(2), sample=False)


@pytest.mark.parametrize("save", [save_program, dspy.Module.save])
@pytest.mark.parametrize("create_student", [create_topic_program, create_reasoning_program, NestedProgram])
def test_load_program_restores_retrieval(create_student, save):
    save(add_retrieval(create_student()), "program.json")
    student = create_student()
    loaded = load_program("program.json", student, encoder=encode_topics)
    assert get_requested_items(loaded, QUERY) == [35, 51, 99]
    assert get_requested_items(student, QUERY) == [99]


def test_load_program_state_round_trips_without_modifying_state():
    state = get_program_state(add_retrieval(create_reasoning_program()))
    assert get_program_state(load_program_state(state, create_reasoning_program(), encoder=encode_topics)) == state


@pytest.mark.parametrize("save", [save_program, dspy.Module.save])
@pytest.mark.parametrize("create_student", [create_topic_program, create_reasoning_program])
def test_dspy_load_rejects_retrieval(create_student, save):
    save(add_retrieval(create_student()), "program.json")
    with pytest.raises(ValueError, match="load_program"):
        create_student().load("program.json")


def test_dspy_load_reads_plain_program():
    save_program(add_demos(create_reasoning_program()), "program.json")
    loaded = create_reasoning_program()
    loaded.load("program.json")
    assert get_requested_items(loaded, QUERY) == [0, 1, 99]


def test_load_program_removes_retrieval_of_student():
    save_program(add_demos(create_topic_program()), "program.json")
    assert get_requested_items(load_program("program.json", add_retrieval(create_topic_program())), QUERY) == [0, 1, 99]


@pytest.mark.parametrize("create_student", [create_topic_program, create_reasoning_program])
def test_load_program_keeps_student_lm(create_student):
    program = add_demos(create_student())
    program.set_lm(dspy.LM("openai/saved-model", api_key=API_KEY, extra_headers={"Authorization": API_KEY}))
    save_program(program, "program.json")
    assert API_KEY not in Path("program.json").read_text()
    assert program.get_lm().model == "openai/saved-model"

    student = create_student()
    student.set_lm(create_topic_lm())
    assert load_program("program.json", student).get_lm() is student.get_lm()
    with pytest.raises(KeyError, match="load_program"):
        student.load("program.json")


@pytest.mark.parametrize("create_student", [create_topic_program, create_reasoning_program])
def test_dspy_load_restores_an_lm_with_numeric_settings(create_student):
    program = add_demos(create_student())
    program.set_lm(dspy.LM("openai/saved-model", api_key=API_KEY, temperature=0.3))
    save_program(program, "program.json")
    assert API_KEY not in Path("program.json").read_text()

    student = create_student()
    student.load("program.json")
    assert student.get_lm().model == "openai/saved-model"
    assert student.get_lm().kwargs["temperature"] == 0.3


def test_dspy_load_rejects_nested_predictors():
    save_program(NestedProgram(), "program.json")
    with pytest.raises(KeyError, match="load_program"):
        NestedProgram().load("program.json")


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(None, "Pass it as encoder="), (lambda texts: -encode_topics(texts), "not the encoder that")],
)
def test_load_program_rejects_missing_or_different_encoder(encoder, message):
    save_program(add_retrieval(create_topic_program()), "program.json")
    with pytest.raises(InputError, match=message):
        load_program("program.json", create_topic_program(), encoder=encoder)


@pytest.mark.parametrize(
    ("student", "message"),
    [
        (create_reasoning_program(), r"predictors are \['self'\], and the student's are \['predict'\]"),
        (dspy.Predict("text, context -> answer"), "has 2 fields"),
        (dspy.Predict, "instance of dspy.Module"),
    ],
)
def test_load_program_rejects_different_student(student, message):
    save_program(create_topic_program(), "program.json")
    with pytest.raises(InputError, match=message):
        load_program("program.json", student)


@pytest.mark.parametrize(
    ("section", "key"), [("metadata", "dspy_hbbops_format_version"), ("retrieval", "format_version")]
)
def test_load_program_rejects_newer_format(section, key):
    state = get_program_state(add_retrieval(create_topic_program()))
    state[section][key] = 2
    with pytest.raises(InputError, match="Upgrade dspy-hbbops"):
        load_program_state(state, create_topic_program(), encoder=encode_topics)


@pytest.mark.parametrize("text", [None, "{", "[]", json.dumps({"demos": [], "signature": 3})])
def test_load_program_rejects_invalid_file(text):
    if text is not None:
        Path("program.json").write_text(text)
    with pytest.raises(InputError, match="saved"):
        load_program("program.json", create_topic_program())
