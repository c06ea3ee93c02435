"""A compiled program, saved or logged and then loaded, sends the prompt that was measured."""

import datetime
import decimal
import enum
import json
import re

import dspy
import PIL.Image
import pydantic
import pytest

from dspy_hbbops import load_program, save_program
from tests.support.compiling import CompileHarness, create_reply_function, get_first_request
from tests.support.scripted import GOOD_INSTRUCTION, create_examples, create_scripted_lm, format_xml_reply, get_parity

PROTOCOL = "When the final answer is ready, call `submit`"


class Kind(enum.Enum):
    ODD, EVEN = "odd", "even"


class Item(pydantic.BaseModel):
    value: int
    date: datetime.date


class Verdict(pydantic.BaseModel):
    kind: Kind
    words: list[str]


class Typed(dspy.Signature):
    number: str = dspy.InputField()
    item: Item = dspy.InputField()
    tags: list[str] = dspy.InputField()
    verdict: Verdict = dspy.OutputField()
    answer: str = dspy.OutputField()


def compute_remainder(number: int) -> int:
    """Divide by two."""
    return number % 2


def generate_answer(system, turns, is_teacher=False):
    """The student is right only with demos, so that the winner has some."""
    *demo_numbers, number = map(int, re.findall(r"<number>\s*(\d+)", "".join(turns)))
    is_first_turn = "Turn 1 of" in turns[-1]
    answer = get_parity(number if is_teacher or demo_numbers else number + 1)
    if "tool_calls" in system:
        name, arguments = ("compute_remainder", {"number": number}) if is_first_turn else ("submit", {"answer": answer})
        return format_xml_reply(
            next_thought="Hm.", tool_calls=json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
        )
    extras = {"plan": "Hm.", "verdict": json.dumps({"kind": answer, "words": ["число", "数"]})}
    return format_xml_reply(**{name: text for name, text in extras.items() if f"<{name}>" in system}, answer=answer)


reply_as_student = create_reply_function(generate_answer)


def create_typed_row(number):
    verdict = Verdict(kind=Kind(get_parity(number)), words=["число"])
    item = Item(value=number, date=datetime.date(2020, 1, 1 + number % 28))
    return {"number": str(number), "item": item, "tags": ["a", "数"], "verdict": verdict, "answer": get_parity(number)}


def create_image_row(number):
    return {
        "number": str(number),
        "picture": dspy.Image(PIL.Image.new("L", (2, 2), number)),
        "answer": get_parity(number),
    }


def create_react():
    return dspy.ReAct(dspy.Signature("number -> answer", "Answer."), [compute_remainder])


def create_plain_row(number):
    return {"number": str(number), "answer": get_parity(number)}


class ChatProgram(dspy.Module):
    """Builds a History and an Image in `forward`."""

    def __init__(self):
        self.reply = dspy.Predict("number, history: dspy.History, picture: dspy.Image -> answer")

    def forward(self, number):
        history = dspy.History(messages=[{"answer": "noted"}])
        return self.reply(number=number, history=history, picture=create_image_row(int(number))["picture"])


PROGRAMS = {
    "Predict": (lambda: dspy.Predict("number -> answer"), create_plain_row),
    "ChainOfThought": (lambda: dspy.ChainOfThought("number -> answer"), create_plain_row),
    "ReAct": (create_react, create_plain_row),
    "Pydantic": (lambda: dspy.Predict(Typed), create_typed_row),
    "History": (ChatProgram, create_plain_row),
    "Image": (lambda: dspy.Predict("number, picture: dspy.Image -> answer"), create_image_row),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROGRAMS)
def test_saved_logged_and_resumed_programs_send_the_measured_prompt(kind, client, disable_plots):
    create_student, create_row = PROGRAMS[kind]
    teacher = create_scripted_lm(lambda system, turns: generate_answer(system, turns, is_teacher=True))

    def run_compile(**options):
        options |= {"max_metric_calls": 80, "max_labeled_demos": 0, "teacher_settings": {"lm": teacher}}
        return CompileHarness(
            create_student(),
            map(create_row, range(50)),
            lm=create_scripted_lm(reply_as_student),
            run_dir="run",
            **options,
        ).run()

    def get_request(program):
        lm = create_scripted_lm(reply_as_student)
        return get_first_request(program, lm, **inputs), repr(lm.history[0]["request"].messages)

    is_logged = kind == "Pydantic"  # Logging takes longer than the compile, and this kind has the most types.
    run = run_compile(mlflow=is_logged)
    zero_shot_turns = min((turns for _, turns in run.scored), key=len)
    first_number = int(re.search(r"<number>\s*(\d+)", zero_shot_turns[-1])[1])
    inputs = {name: value for name, value in create_row(first_number).items() if name not in ("answer", "verdict")}
    assert run.program.predictors()[0].demos
    assert not run.result.failures
    assert get_request(run.program)[0] in run.requests
    run.program.save("saved.json")
    paths = ["saved.json"]
    if is_logged:
        paths.append(client.download_artifacts(run.result.mlflow_run_id, "program.json"))
    for path in paths:
        loaded = create_student()
        loaded.load(path)
        assert get_request(loaded) == get_request(run.program)
    resumed = run_compile()
    assert not resumed.requests
    assert get_request(resumed.program) == get_request(run.program)


@pytest.mark.slow
def test_react_keeps_its_tool_protocol_once_through_two_compiles():
    first = CompileHarness(
        create_react(),
        create_examples(40),
        lm=create_scripted_lm(reply_as_student),
        instructions=[GOOD_INSTRUCTION],
        max_metric_calls=60,
    ).run()
    second = CompileHarness(
        first.program, create_examples(40), lm=create_scripted_lm(reply_as_student), max_metric_calls=60
    ).run()
    assert any(GOOD_INSTRUCTION in system for system, _ in first.scored)
    assert {system.count(PROTOCOL) for system, _ in first.scored + second.scored} == {1}


@pytest.mark.parametrize(
    "value", [decimal.Decimal("1.50"), datetime.timedelta(days=1), {"a"}, (1, 2), b"text"], ids=repr
)
def test_provided_demo_with_a_value_that_json_lacks_is_saved_as_it_is_prompted(value):
    program = dspy.Predict("number, extra -> answer")
    program.demos = [{"number": "1", "extra": value, "answer": "odd"}]
    save_program(program, "program.json")
    loaded = load_program("program.json", dspy.Predict("number, extra -> answer"))
    assert get_first_request(loaded, number="2", extra="") == get_first_request(program, number="2", extra="")
    assert program.demos[0]["extra"] is value
