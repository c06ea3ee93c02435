"""The optimizers under comparison. All draw demos from the same `trainset` and score on the same `valset`."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import dspy
import numpy as np

from benchmarks.live.tasks import Task, match_words
from dspy_hbbops import HbBoPsOptimizer
from dspy_hbbops.surrogates.encoders import Encoder

MAX_METRIC_CALLS = 300
NUM_THREADS = 16
NEIGHBOR_COUNT = 4


class Compiled(NamedTuple):
    program: dspy.Module
    metric_calls: int = 0
    details: dict[str, Any] | None = None


class NearestDemos(dspy.Module):
    """Written without the project's retrieval code, so that it is an independent baseline."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.predict = task.program
        self._trainset = task.trainset
        self._encoder = Encoder()
        self._vectors = self._encoder.embed_texts([example.input for example in task.trainset])
        self._encoder.embed_texts([example.input for example in task.testset])

    def forward(self, input: str) -> dspy.Prediction:
        similarities = self._vectors @ self._encoder.embed_texts([input])[0]
        demos = [self._trainset[index] for index in np.argsort(similarities)[-NEIGHBOR_COUNT:]]
        return self.predict(input=input, demos=demos)


def compile_labeled(task: Task, prompt_model: dspy.LM, seed: int) -> Compiled:
    return Compiled(dspy.LabeledFewShot(16).compile(task.program, trainset=task.trainset))


def compile_nearest(task: Task, prompt_model: dspy.LM, seed: int) -> Compiled:
    return Compiled(NearestDemos(task))


def compile_mipro(task: Task, prompt_model: dspy.LM, seed: int) -> Compiled:
    scored_examples = []

    def count_metric_call(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
        scored_examples.append(example)
        return match_words(example, prediction)

    optimizer = dspy.MIPROv2(
        count_metric_call, prompt_model=prompt_model, auto="light", num_threads=NUM_THREADS, seed=seed, max_errors=10**6
    )
    program = optimizer.compile(task.program, trainset=task.trainset, valset=task.valset)
    return Compiled(program, len(scored_examples), {"demos": len(program.demos)})


def compile_hbbops(task: Task, prompt_model: dspy.LM, seed: int, retrieval: bool | None) -> Compiled:
    with tempfile.TemporaryDirectory() as run_directory:
        optimizer = HbBoPsOptimizer(
            match_words,
            max_metric_calls=MAX_METRIC_CALLS,
            prompt_model=prompt_model,
            retrieval=retrieval,
            num_threads=NUM_THREADS,
            seed=seed,
            mlflow=False,
            progress=False,
            run_dir=run_directory,
        )
        program = optimizer.compile(task.program, trainset=task.trainset, valset=task.valset)
    result = optimizer.result
    [prompt] = result.report.prompts.values()
    details = {
        "demos": len(prompt.demos),
        "retrieved_demos": prompt.retrieval_count,
        "offers_retrieval": result.retrieval_program is not None,
    }
    return Compiled(program, result.metric_calls, details)


OPTIMIZERS: dict[str, Callable[[Task, dspy.LM, int], Compiled]] = {
    "labeled-16": compile_labeled,
    "nearest-4": compile_nearest,
    "miprov2-light": compile_mipro,
    "hbbops": functools.partial(compile_hbbops, retrieval=None),
    "hbbops-retrieval": functools.partial(compile_hbbops, retrieval=True),
}
