"""Measure the process CPU time of the everyday features, on a small and a large input and an LM that answers at once.

python -m benchmarks.everyday
"""

import contextlib
import csv
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dspy

from benchmarks import scripted
from dspy_hbbops import HbBoPsOptimizer, load_result
from dspy_hbbops.cli.signature_task import create_signature_task

QUIET: dict[str, Any] = {"mlflow": False, "progress": False, "retrieval": False, "num_threads": 1}


class Size(NamedTuple):
    metric_calls: int
    training_rows: int
    test_rows: int
    provided_choices: int
    file_rows: int


WARM_UP = Size(metric_calls=60, training_rows=40, test_rows=5, provided_choices=2, file_rows=20)
SIZES = {
    "Small": Size(metric_calls=200, training_rows=200, test_rows=50, provided_choices=100, file_rows=1_000),
    "Large": Size(metric_calls=2_000, training_rows=2_000, test_rows=500, provided_choices=1_000, file_rows=100_000),
}


class AsyncProgram(dspy.Module):
    def __init__(self) -> None:
        self.step = scripted.create_program()

    async def aforward(self, question: str) -> dspy.Prediction:
        return await self.step.acall(question=question)


async def match_answer_asynchronously(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return scripted.match_answer(example, prediction)


def compute_accuracy(examples: list[dspy.Example], predictions: list[dspy.Prediction]) -> float:
    return sum(map(scripted.match_answer, examples, predictions)) / len(examples)


def run_compile(size: Size, program: dspy.Module | None = None, metric: Any = None, **options: Any) -> Any:
    optimizer = HbBoPsOptimizer(metric or scripted.match_answer, max_metric_calls=size.metric_calls, **QUIET, **options)
    trainset = scripted.create_examples(0, size.training_rows)
    testset = scripted.create_examples(-size.test_rows, 0)
    return optimizer.compile(program or scripted.create_program(), trainset, testset=testset)


def plan_with_constraints(size: Size) -> None:
    program = scripted.create_program()
    program.demos = scripted.create_examples(-size.provided_choices, 0)
    optimizer = HbBoPsOptimizer(scripted.match_answer, required_text="Never guess.", max_prompt_tokens=300, **QUIET)
    instructions = [f"Decide by rule {index}." for index in range(size.provided_choices)]
    demo_sets = [program.demos[index : index + 8] for index in range(size.provided_choices)]
    optimizer.plan(
        program, scripted.create_examples(0, size.training_rows), instructions=instructions, demo_sets=demo_sets
    )


def write_data_file(size: Size) -> Path:
    path = Path("data.csv")
    with path.open("w", newline="") as file:
        rows = ((f"Is item {index} in stock?", "yes") for index in range(size.file_rows))
        csv.writer(file).writerows([("question", "answer"), *rows])
    return path


def list_steps(size: Size) -> dict[str, Callable[[], Any]]:
    """The steps that reopen a run read the first step's directory."""
    compile_program = functools.partial(run_compile, size)
    data_path = write_data_file(size)
    return {
        "A plain compile": lambda: compile_program(run_dir="run"),
        "With GEPA's arguments and `detailed_results`": lambda: compile_program(
            track_stats=True, track_best_outputs=True, use_merge=False
        ).detailed_results.to_dict(),
        "With `required_text` and `max_prompt_tokens`": lambda: compile_program(
            required_text="Never guess.", max_prompt_tokens=300
        ),
        "With `dataset_metric`": lambda: compile_program(dataset_metric=compute_accuracy),
        "With an async program and metric": lambda: compile_program(AsyncProgram(), match_answer_asynchronously),
        "`plan` with constraints on provided choices": lambda: plan_with_constraints(size),
        "`compile` on the finished run": lambda: compile_program(run_dir="run"),
        "`load_result`": lambda: load_result("run"),
        "The same and every table, with `test_examples`": lambda: load_result("run").tables(),
        "The same and the HTML report": lambda: load_result("run")._repr_html_(),
        "Reading and splitting a CSV file": lambda: create_signature_task("question -> answer", data_path),
    }


def measure_steps(size: Size) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, run_step in list_steps(size).items():
            with dspy.context(lm=scripted.create_lm(scripted.ScriptedEngine())):
                start_time = time.process_time()
                run_step()
                seconds[name] = time.process_time() - start_time
    return seconds


def main() -> None:
    measure_steps(WARM_UP)  # Pays for the imports.
    columns = [measure_steps(size) for size in SIZES.values()]
    print(f"| Step | {' | '.join(SIZES)} |\n|---|---|---|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.2f}' for column in columns)} |")


if __name__ == "__main__":
    main()
