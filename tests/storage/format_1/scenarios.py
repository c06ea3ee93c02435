"""The calls that wrote the format 1 journals in this directory, at commit 7af4480.

A journal stores a fingerprint of the metric and the score function, so their code must not change.
`winners.json` holds the winner of each call when it is not interrupted.
"""

import re
import zlib

import dspy
from dspy import lm15

from dspy_hbbops import HbBoPsOptimizer, select_prompt
from dspy_hbbops.parts import UCB, GaussianProcess, Hyperband, ModelProposer, Pooled, rbf, separate

GOOD_INSTRUCTION = "Think about parity."


def hash_to_unit_interval(*parts):
    return zlib.crc32(repr(parts).encode()) * 2654435761 % 2**32 / 2**32


def match_answer(example, prediction):
    return example.answer == prediction.answer


class RequestLog:
    """Records every paid request, and raises KeyboardInterrupt in place of request `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        self._interrupt_at = interrupt_at
        self._requests = []

    def __deepcopy__(self, memo):
        return self

    @property
    def requests(self):
        return self._requests

    def add_request(self, request):
        if len(self._requests) == self._interrupt_at:
            raise KeyboardInterrupt
        self._requests.append(request)


class ParityEngine(RequestLog):
    def complete(self, request):
        turns = tuple("".join(part.text for part in message.parts) for message in request.messages)
        self.add_request((request.system, turns))
        if "proposed_instruction" in request.system:
            instruction = GOOD_INSTRUCTION if "concise" in turns[-1] else "Give an answer to the number."
            text = f"<proposed_instruction>{instruction}</proposed_instruction>"
        elif "observations" in request.system:
            text = "<observations>Whole numbers.</observations>"
        else:
            number = int(re.search(r"<number>\s*(\d+)", turns[-1])[1])
            accuracy = 0.1 + 0.4 * (GOOD_INSTRUCTION in request.system) + 0.5 * (len(turns) == 5)
            is_correct = hash_to_unit_interval(request.system, turns) < accuracy
            text = f"<answer>{('odd', 'even')[(number + is_correct) % 2]}</answer>"
        usage = lm15.Usage(input_tokens=100, output_tokens=10)
        message = lm15.Message.assistant(text)
        return lm15.Response(id=None, model=request.model, message=message, finish_reason="stop", usage=usage)


class TableScore(RequestLog):
    def __call__(self, prompt, example):
        request = (prompt.instruction_index, prompt.demo_set_index, example)
        self.add_request(request)
        accuracy = 0.1 + 0.45 * (prompt.instruction_index == 2) + 0.4 * (prompt.demo_set_index == 1)
        return hash_to_unit_interval(*request) < accuracy


def create_examples(start, stop):
    rows = [{"number": str(number), "answer": ("even", "odd")[number % 2]} for number in range(start, stop)]
    return [dspy.Example(**row).with_inputs("number") for row in rows]


def encode_lengths(texts):
    return [[len(text), text.count("a"), zlib.crc32(text.encode()) % 7] for text in texts]


class Router(dspy.Module):
    """DSPy lists only `draft`, and so did that commit."""

    def __init__(self):
        self.draft = dspy.Predict(dspy.Signature("number -> answer", "Answer."))
        self.routes = {"default": [dspy.Predict("number -> answer")]}

    def forward(self, number):
        return self.draft(number=number)


def run_compile(engine, run_dir, testset=None, program=None, **options):
    options = {"max_metric_calls": 160, "num_instructions": 3, "num_demo_sets": 7, **options}
    optimizer = HbBoPsOptimizer(match_answer, run_dir=run_dir, num_threads=1, mlflow=False, progress=False, **options)
    program = program or dspy.Predict(dspy.Signature("number -> answer", "Answer."))
    with dspy.context(lm=dspy.LM("scripted", engine=engine, cache=False, num_retries=0)):
        optimizer.compile(program, create_examples(0, 60), testset=testset)
    return optimizer.result


def run_selection(score, run_dir, method, **options):
    demo_sets = [[{"question": "a" * (index + 1)}] for index in range(3)]
    instructions = ["One.", "Second a.", "A third, a longer."]
    return select_prompt(instructions, demo_sets, range(40), score, 200, method, run_dir=run_dir, **options)


COMPOSED_METHOD = Hyperband(ModelProposer(GaussianProcess(separate, kernel=rbf), UCB(kappa=1.0)), b_min=5, eta=3)

# By name: the class of the request log, the call, and the request at which the stored run was interrupted.
SCENARIOS = {
    "compile_finished": (ParityEngine, run_compile, None),
    "compile_tested": (ParityEngine, lambda *args: run_compile(*args, create_examples(100, 106)), None),
    "compile_interrupted": (ParityEngine, run_compile, 70),
    "compile_interrupted_before_search": (ParityEngine, run_compile, 12),
    "compile_method_object": (ParityEngine, lambda *args: run_compile(*args, method=Pooled(eta=3)), None),
    "compile_nested": (ParityEngine, lambda *args: run_compile(*args, program=Router()), None),
    "selection_finished": (TableScore, lambda *args: run_selection(*args, "pooled", original=(0, 0)), None),
    "selection_interrupted": (TableScore, lambda *args: run_selection(*args, "triple-sh"), 90),
    "selection_method_object": (
        TableScore,
        lambda *args: run_selection(*args, COMPOSED_METHOD, encoder=encode_lengths),
        None,
    ),
}
