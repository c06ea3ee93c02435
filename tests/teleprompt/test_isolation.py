"""What one call writes reaches neither another call nor the caller's objects."""

import collections
import dataclasses
import functools
import sqlite3
import threading
import types

import dspy
import numpy as np
import pydantic
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.teleprompt.copying import MAX_COPIED_VALUES, SHALLOW_COPY_FACTOR, Copier
from dspy_hbbops.teleprompt.memoization_check import MAX_CONSECUTIVE_REUSES
from tests.support.evaluating import EXAMPLE, FunctionProgram, JobHarness
from tests.support.scripted import create_program, metric


class Memory:
    def __init__(self):
        self._items = []


@dataclasses.dataclass(slots=True, frozen=True)
class SlottedMemory:
    items: list


class ModelMemory(pydantic.BaseModel):
    items: list


# For each kind of state: a function that creates it, and one that returns the sequence inside it.
STATES = {
    "list": (list, lambda state: state),
    "deque": (collections.deque, lambda state: state),
    "nested": (lambda: {"a": ([],)}, lambda state: state["a"][0]),
    "defaultdict": (lambda: collections.defaultdict(list), lambda state: state["a"]),
    "object": (Memory, lambda state: state._items),
    "slots": (lambda: SlottedMemory([]), lambda state: state.items),
    "pydantic": (lambda: ModelMemory(items=[]), lambda state: state.items),
    "namespace": (lambda: types.SimpleNamespace(items=[]), lambda state: state.items),
    "history": (lambda: dspy.History(messages=[]), lambda state: state.messages),
}


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("owner", ["program", "example"])
def test_state_is_private_to_one_call(owner, kind):
    create_state, get_items = STATES[kind]
    own_state = create_state()
    observed_lengths = []

    def forward(self, number, state):
        items = get_items(self.state if owner == "program" else state)
        observed_lengths.append(len(items))
        items.append(number)
        return self.step(number=number)

    harness = JobHarness(FunctionProgram(forward, state=own_state))
    example = EXAMPLE.copy(state=own_state).with_inputs("number", "state")
    harness.evaluate(example)
    harness.evaluate(example)
    assert observed_lengths == [0, 0]
    assert not get_items(own_state)


def test_metric_changes_only_a_copy_of_the_example():
    def destructive_metric(example, prediction):
        example.answer = example.answer.upper()
        example.weights[0] = 0
        return example.labels_left.pop() == prediction.answer

    example = EXAMPLE.copy(labels_left=["odd"], weights=np.ones((2, 2)))
    harness = JobHarness(metric=destructive_metric)
    assert [harness.evaluate(example).score, harness.evaluate(example).score] == [1, 1]
    assert example.answer == "odd"
    assert example.weights.all()


def test_metric_sees_what_the_program_did_to_its_input():
    def forward(self, number, log):
        log.append("done")
        return self.step(number=number)

    harness = JobHarness(FunctionProgram(forward), lambda example, prediction: example.log == ["done"])
    assert harness.evaluate(EXAMPLE.copy(log=[]).with_inputs("number", "log")).score == 1


def test_metric_module_keeps_its_own_state():
    class CountingJudge(dspy.Module):
        def __init__(self):
            self.judge = create_program()
            self.call_count = 0

        def forward(self, example, prediction):
            self.call_count += 1
            return metric(example, prediction)

    judge = CountingJudge()
    JobHarness(metric=judge).evaluate()
    assert judge.call_count == 1


def test_closure_and_cached_method_run_the_candidates_prompt():
    class Program(dspy.Module):
        def __init__(self):
            self.step = create_program()
            self.ask = functools.cache(lambda number: self.step(number=number))

        def forward(self, number):
            return self.ask(number)

    harness = JobHarness(Program())
    for instruction in ("First instruction.", "Second instruction."):
        harness.binding = [(instruction, [])]
        harness.evaluate()
        assert instruction in harness.requests[-1][0]


def test_copier_shares_resources_and_very_large_containers():
    locked = Memory()
    locked.lock = threading.Lock()
    corpus = ["text"] * (SHALLOW_COPY_FACTOR * MAX_COPIED_VALUES + 1)
    connection = sqlite3.connect(":memory:")
    duplicate = Copier().copy_value(FunctionProgram(None, locked=locked, corpus=corpus, connection=connection))
    connection.close()
    assert duplicate.locked is locked
    assert duplicate.corpus is corpus
    assert duplicate.connection is connection


def test_copier_preserves_aliases_and_cycles():
    program = FunctionProgram(None)
    program.routes = {"default": [program.step], "owner": program}
    duplicate = Copier().copy_value(program)
    assert duplicate.step is not program.step
    assert duplicate.routes["default"][0] is duplicate.step
    assert duplicate.routes["owner"] is duplicate


def test_cache_outside_the_program_is_an_input_error():
    answers = {}

    def forward(self, number):
        if number not in answers:
            answers[number] = self.step(number=number)
        return answers[number]

    harness = JobHarness(FunctionProgram(forward))
    for _ in range(MAX_CONSECUTIVE_REUSES):
        harness.evaluate()
    with pytest.raises(InputError, match="without calling a predictor"):
        harness.evaluate()


def test_rule_that_answers_without_a_predictor_is_accepted():
    harness = JobHarness(FunctionProgram(lambda self, number: dspy.Prediction(answer="odd")))
    assert {harness.evaluate().score for _ in range(2 * MAX_CONSECUTIVE_REUSES)} == {1}
