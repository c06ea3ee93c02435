"""DSPy's modules and types, async programs, and the values that data files yield."""

import asyncio
import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import numpy as np
import PIL.Image
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.teleprompt.examples import ProgramInputs, compute_input_key, to_example
from dspy_hbbops.teleprompt.program_template import ProgramTemplate, copy_program
from tests.support.compiling import CompileHarness
from tests.support.evaluating import EXAMPLE, FunctionProgram, JobHarness
from tests.support.scripted import (
    GOOD_INSTRUCTION,
    create_examples,
    create_program,
    create_rows,
    create_scripted_lm,
    metric,
)


class AsyncProgram(dspy.Module):
    def __init__(self):
        self.step = dspy.ChainOfThought("number -> answer")
        self.semaphore = asyncio.Semaphore(1)  # Works on one event loop only.

    async def aforward(self, number):
        async with self.semaphore:
            return await self.step.acall(number=number)


class Router(dspy.Module):
    def __init__(self):
        self.routes = {"default": [create_program()]}

    def forward(self, number):
        return self.routes["default"][0](number=number)


async def async_metric(example, prediction, trace=None):
    await asyncio.sleep(0)
    return metric(example, prediction)


def accept_prediction(inputs, prediction):
    return 1.0


PROGRAMS = {
    "BestOfN": lambda: dspy.BestOfN(dspy.ChainOfThought("number -> answer"), 2, accept_prediction, threshold=1),
    "Refine": lambda: dspy.Refine(dspy.ChainOfThought("number -> answer"), 2, accept_prediction, threshold=1),
    "aforward": AsyncProgram,
    "syncify": lambda: dspy.syncify(AsyncProgram()),
    "syncify wrapper": lambda: dspy.syncify(AsyncProgram(), in_place=False),
    "nested container": Router,
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_program_yields_a_demo(kind):
    [demo] = JobHarness(PROGRAMS[kind]()).bootstrap_demos().values()
    assert (demo.number, demo.answer) == ("7", "odd")


@pytest.mark.parametrize("kind", PROGRAMS)
def test_program_gets_the_instruction_and_the_demos_selected_for_its_inputs(kind):
    harness = JobHarness(PROGRAMS[kind]())
    harness.binding = [("New instruction.", lambda inputs: create_examples(1, start=100 + int(inputs["number"])))]
    harness.evaluate()
    [(system, turns)] = harness.requests
    assert "New instruction." in system
    assert "107" in turns[0]


@pytest.mark.parametrize("kind", PROGRAMS)
def test_program_inputs_are_inferred_and_required(kind):
    program_inputs = ProgramInputs(ProgramTemplate("student", PROGRAMS[kind]()).program)
    assert program_inputs.read_examples("trainset", create_rows(1))[0].inputs().keys() == ["number"]
    with pytest.raises(InputError, match=r"lacks the program's inputs: \['number'\]"):
        program_inputs.read_examples("trainset", [dspy.Example(text="7").with_inputs("text")])


@pytest.mark.filterwarnings("ignore:The 'prefix' argument")
def test_multi_chain_comparison_yields_a_demo_with_its_attempts():
    def forward(self, number):
        return self.compare([self.draft(number=number)], number=number)

    compare = dspy.MultiChainComparison("number -> answer", M=1)
    program = FunctionProgram(forward, draft=dspy.ChainOfThought("number -> answer"), compare=compare)
    assert "my prediction is odd" in JobHarness(program).bootstrap_demos()["compare.predict"].reasoning_attempt_1


def test_rlm_keeps_its_protocol_under_a_new_instruction():
    student = dspy.RLM(dspy.Signature("number -> answer", "Answer."))
    protocol = student.generate_action.signature.instructions.removeprefix("Answer.")
    signature = ProgramTemplate("student", student).get_signature("generate_action", "New instruction.")
    assert signature.instructions == f"New instruction.{protocol}"


def test_flex_is_copied_and_not_optimized():
    student = FunctionProgram(None, flex=dspy.Flex("number -> answer"))
    template = ProgramTemplate("student", student)
    assert list(template.predictors) == ["step"]
    assert template.build_program(template.original_prompts).flex.module_src == student.flex.module_src


@pytest.mark.parametrize(
    "value",
    [
        dspy.Audio(data="AAAA", audio_format="wav"),
        dspy.File.from_bytes(b"text", filename="a.txt", mime_type="text/plain"),
        dspy.Code(code="print(7)"),
        dspy.Reasoning(content="Hm."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_demo_holds_a_dspy_type_built_in_forward(value):
    signature = dspy.Signature("number -> answer").append("extra", dspy.InputField(), type(value))
    program = FunctionProgram(lambda self, number: self.step(number=number, extra=value), signature)
    assert JobHarness(program).bootstrap_demos()["step"].extra == value


def test_module_without_forward_is_an_input_error():
    with pytest.raises(InputError, match="must define forward or aforward"):
        ProgramInputs(dspy.Module())


def test_nested_predictor_is_saved_and_loaded():
    template = ProgramTemplate("student", Router())
    template.build_program([("New instruction.", [])]).save("program.json")
    loaded = copy_program(Router())
    loaded.load("program.json")
    assert template.nested_predictor_names == ["routes['default'][0]"]
    assert loaded.routes["default"][0].signature.instructions == "New instruction."


def test_programs_that_an_earlier_optimizer_attached_are_not_optimized():
    program = FunctionProgram(None)
    program.step.candidate_programs = [{"program": create_program()}]
    assert list(ProgramTemplate("student", program).predictors) == ["step"]


def test_demo_holds_the_history_as_it_was_at_the_call():
    def forward(self, number):
        history = dspy.History(messages=[{"number": "2", "answer": "even"}])
        prediction = self.step(number=number, history=history)
        history.messages.append({"number": number, **prediction})
        return prediction

    demos = JobHarness(FunctionProgram(forward, "number, history: dspy.History -> answer")).bootstrap_demos()
    assert demos["step"].history == dspy.History(messages=[{"number": "2", "answer": "even"}])


def test_demo_holds_an_image_built_in_forward_as_an_image():
    image = dspy.Image(PIL.Image.new("L", (2, 2)))
    program = FunctionProgram(
        lambda self, number: self.step(number=number, pictures=[image]), "number, pictures: list[dspy.Image] -> answer"
    )
    assert JobHarness(program).bootstrap_demos()["step"].pictures == [image]


def test_demo_holds_reasoning_that_is_passed_as_text():
    program = FunctionProgram(
        lambda self, number: self.step(number=number, note=dspy.Reasoning(content="Hm.")), "number, note -> answer"
    )
    assert JobHarness(program).bootstrap_demos()["step"].note == "Hm."


def test_input_key_depends_on_the_whole_state_of_a_plain_object():
    class Document:
        def __init__(self, text):
            self._paragraphs = [text]

    keys = [compute_input_key(EXAMPLE.copy(number=Document(text))) for text in ("first", "second", "first")]
    assert keys[0] != keys[1]
    assert keys[0] == keys[2]


def test_demo_with_a_plain_object_can_be_saved():
    class Number:
        def __str__(self):
            return "7"

        def __eq__(self, other):
            return True

    harness = JobHarness()
    demo = harness.bootstrap_demos(EXAMPLE.copy(number=Number()))["self"]
    harness.template.build_program([("Answer.", [demo])]).save("program.json")
    assert '"number": "7"' in Path("program.json").read_text()


@pytest.mark.parametrize("numbers", [("1", "3"), ("3", "1")])
def test_demo_from_concurrent_calls_does_not_depend_on_their_order(numbers):
    def forward(self, number):
        with ThreadPoolExecutor(1) as pool:
            return list(pool.map(lambda item: self.step(number=item), numbers))[-1]

    assert JobHarness(FunctionProgram(forward)).bootstrap_demos()["step"].number == "1"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([7, 8]), [7, 8]),
        (np.array([np.array([1]), np.array([2, 3])], dtype=object), [[1], [2, 3]]),
        ({"sizes": np.array([0.5]), "flag": np.True_}, {"sizes": [0.5], "flag": True}),
        (np.float32("nan"), None),
        (np.datetime64("2020-01-02", "ns"), datetime.datetime(2020, 1, 2)),
    ],
    ids=repr,
)
def test_numpy_value_becomes_a_plain_value(value, expected):
    assert repr(to_example("row", {"field": value}).field) == repr(expected)


def test_array_stays_an_array_where_forward_asks_for_one():
    class Program(dspy.Module):
        def forward(self, vector: np.ndarray):
            return vector

    [example] = ProgramInputs(Program()).read_examples("trainset", [{"vector": np.ones(2)}])
    assert isinstance(example.vector, np.ndarray)


@pytest.mark.slow
@pytest.mark.parametrize("num_threads", [1, 4])
def test_async_program_and_metric_compile_under_a_running_event_loop(num_threads):
    async def compile_in_notebook():
        options = {"instructions": [GOOD_INSTRUCTION], "num_demo_sets": 2, "max_metric_calls": 80}
        return CompileHarness(AsyncProgram(), metric=async_metric, num_threads=num_threads, **options).run()

    run = asyncio.run(compile_in_notebook())
    assert not run.result.failures
    assert run.program.step.predict.signature.instructions == GOOD_INSTRUCTION
    assert run.result.usage.lm_calls == len(run.requests)


@pytest.mark.slow
def test_documented_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "programs.md").read_text()
    namespace = {"__name__": "__main__", "trainset": create_rows(40)}
    with dspy.context(lm=create_scripted_lm()):
        for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(code, namespace)
            result = namespace["optimizer"].result
            assert result.metric_calls > 0
            assert not result.failures
