"""A scripted LM for a synthetic task, in which the prompt decides how often the answer is right."""

import re
import threading
import zlib

import dspy
from dspy import lm15

GOOD_INSTRUCTION = "Think about parity."


def hash_to_unit_interval(*parts):
    """A number in [0, 1) that depends only on the parts."""
    return zlib.crc32(repr(parts).encode()) * 2654435761 % 2**32 / 2**32


def get_parity(number):
    return "odd" if int(number) % 2 else "even"


def create_rows(count, start=0):
    return [{"number": str(n), "answer": get_parity(n)} for n in range(start, start + count)]


def create_examples(count, start=0):
    return [dspy.Example(**row).with_inputs("number") for row in create_rows(count, start)]


def metric(example, prediction, trace=None):
    return prediction.answer == example.answer


def create_program():
    return dspy.Predict(dspy.Signature("number -> answer", "Answer."))


def format_xml_reply(**fields):
    return "\n\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in fields.items())


def generate_reply(system, turns):
    """Right 30% of the time, 40 points more with the good instruction, and up to 20 more with demos."""
    if "current_instruction" in system:
        is_good = hash_to_unit_interval(turns[-1]) < 0.6 and GOOD_INSTRUCTION not in turns[-1]
        variant = f"Reply in the style of variant {int(1000 * hash_to_unit_interval(turns))}."
        return format_xml_reply(proposed_instruction=GOOD_INSTRUCTION if is_good else variant)
    if "proposed_instruction" in system:
        tip = re.search(r"<tip>\s*(.*?)\s*</tip>", turns[-1], re.S)
        text = (
            GOOD_INSTRUCTION
            if tip and "concise" in tip[1]
            else f"Variant {int(1000 * hash_to_unit_interval(turns[-1]))}."
        )
        return format_xml_reply(proposed_instruction=text)
    if "observations" in system:
        return format_xml_reply(observations="Whole numbers.")
    number = re.search(r"<number>\s*(\d+)", turns[-1])[1]
    accuracy = 0.3 + 0.4 * (GOOD_INSTRUCTION in system) + 0.2 * hash_to_unit_interval(turns[:-1]) * (len(turns) > 1)
    is_correct = hash_to_unit_interval(system, turns) < accuracy
    # ChainOfThought's `reasoning` is called `plan` in the prompt.
    reasoning = {name: "Hm." for name in ("reasoning", "plan") if f"<{name}>" in system}
    return format_xml_reply(**reasoning, answer=get_parity(int(number) + (0 if is_correct else 1)))


class Engine:
    """Records each request. `before(count)` runs first, and may raise or sleep."""

    def __init__(self, respond=generate_reply, before=None, cost=None):
        self.respond, self.before, self.cost = respond, before, cost
        self.requests = []
        self._lock = threading.Lock()

    def __reduce__(self):
        return Engine, (self.respond, self.before, self.cost)

    def complete(self, request):
        turns = tuple("".join(getattr(part, "text", "<media>") for part in m.parts) for m in request.messages)
        with self._lock:
            self.requests.append((request.system, turns))
            count = len(self.requests)
        if self.before:
            self.before(count)
        text = self.respond(request.system, turns)
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(text),
            finish_reason="stop",
            usage=lm15.Usage(input_tokens=len(request.system + "".join(turns)) // 4, output_tokens=len(text) // 4),
            provider_data=None if self.cost is None else {"_hidden_params": {"response_cost": self.cost}},
        )


def create_scripted_lm(respond=generate_reply, before=None, cost=None, name="scripted", **settings):
    return dspy.LM(name, engine=Engine(respond, before, cost), **{"cache": False, "num_retries": 0, **settings})
