"""A synthetic task and scripted LM engines, for timing the optimizers. They say nothing about prompt quality."""

import itertools
import random
import re
import threading
import time
from typing import Any, NamedTuple

import dspy
from dspy import lm15

CHARACTERS_PER_TOKEN = 4
# The cache follows OpenAI's rules: prefixes of at least 1,024 tokens, in steps of 128, of requests that have completed.
MIN_CACHED_TOKENS = 1_024
CACHE_BLOCK_TOKENS = 128
CACHED_PRICE_FRACTION = 0.1
WORDS = ("amber", "bridge", "cloud", "delta", "ember", "forest", "granite", "harbor", "island", "juniper", "kernel")


class SharedEngine:
    """DSPy deep-copies LMs, and every copy must record into the same engine."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedEngine":
        return self


class ScriptedEngine(SharedEngine):
    """Answers at once, correctly with a probability that depends on the instruction and the demos."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._text_counter = itertools.count()

    def complete(self, request: lm15.Request) -> lm15.Response:
        system, *demos, question = get_request_texts(request)
        accuracy = 0.5 + 0.1 * self._draw_uniform(system) + 0.1 * self._draw_uniform(demos)
        answer = "yes" if self._draw_uniform(system, demos, question) < accuracy else "no"
        field_names = re.findall(
            r"`(\w+)`", re.split("All interactions|Output format", system.partition("output fields")[2])[0]
        )
        values = {name: answer if name == "answer" else self._generate_text() for name in field_names}
        text = "\n\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in values.items())
        usage = lm15.Usage(len("".join([system, *demos, question])) // CHARACTERS_PER_TOKEN, 10)
        return lm15.Response(None, request.model, lm15.Message.assistant(text), "stop", usage)

    def _draw_uniform(self, *key: Any) -> float:
        return random.Random(f"{self._seed}{key}").random()

    def _generate_text(self) -> str:
        return f"Read the question with care, and decide by rule {next(self._text_counter)}."


class CallInterval(NamedTuple):
    start_time: float
    end_time: float


class LatencyEngine(SharedEngine):
    """Delays another engine by a log-normal time, and records the interval of each call."""

    def __init__(self, engine: Any, median_seconds: float, sigma: float, seed: int) -> None:
        self.intervals: list[CallInterval] = []
        self._engine = engine
        self._median_seconds = median_seconds
        self._sigma = sigma
        self._rng = random.Random(seed)

    def complete(self, request: lm15.Request) -> lm15.Response:
        start_time = time.monotonic()
        time.sleep(self._median_seconds * self._rng.lognormvariate(0, self._sigma))
        response = self._engine.complete(request)
        self.intervals.append(CallInterval(start_time, time.monotonic()))
        return response


class BilledRequest(NamedTuple):
    """`is_repeat` means that an equal request came before, so that DSPy's own cache would have answered."""

    input_tokens: int
    cached_tokens: int
    is_repeat: bool

    @property
    def input_cost(self) -> float:
        """In units of the price of an uncached token."""
        return self.input_tokens - (1 - CACHED_PRICE_FRACTION) * self.cached_tokens


class PrefixCacheEngine(SharedEngine):
    """Bills the requests to another engine as a provider with a prefix cache would. Nothing is evicted."""

    def __init__(self, engine: Any) -> None:
        self.requests: list[BilledRequest] = []
        self._engine = engine
        self._prefix_hashes: set[int] = set()
        self._request_hashes: set[int] = set()
        self._lock = threading.Lock()

    def complete(self, request: lm15.Request) -> lm15.Response:
        prompt = "\n".join(get_request_texts(request))
        input_tokens = len(prompt) // CHARACTERS_PER_TOKEN
        prefix_lengths = range(MIN_CACHED_TOKENS, input_tokens + 1, CACHE_BLOCK_TOKENS)
        prefix_hashes = {length: hash(prompt[: length * CHARACTERS_PER_TOKEN]) for length in prefix_lengths}
        with self._lock:
            cached_lengths = [length for length, value in prefix_hashes.items() if value in self._prefix_hashes]
            is_repeat = hash(prompt) in self._request_hashes
            self.requests.append(BilledRequest(input_tokens, max(cached_lengths, default=0), is_repeat))
            self._request_hashes.add(hash(prompt))
        response = self._engine.complete(request)
        with self._lock:
            self._prefix_hashes.update(prefix_hashes.values())
        return response


def get_request_texts(request: lm15.Request) -> list[str]:
    """Return the system prompt, and then each message."""
    return [request.system or "", *("".join(part.text for part in message.parts) for message in request.messages)]


def create_lm(engine: Any, name: str = "scripted") -> dspy.LM:
    return dspy.LM(name, engine=engine, cache=False, num_retries=0)


def create_program() -> dspy.Predict:
    return dspy.Predict("question -> answer")


def create_examples(start: int, stop: int, word_count: int = 5) -> list[dspy.Example]:
    questions = (
        f"Is item {index} about {' '.join(random.Random(index).choices(WORDS, k=word_count))}?"
        for index in range(start, stop)
    )
    return [dspy.Example(question=question, answer="yes").with_inputs("question") for question in questions]


def match_answer(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return prediction.answer == example.answer
