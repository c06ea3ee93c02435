"""Compare HbBoPs, GEPA and MIPROv2 at `light` on the same data, with one local model as task LM and reflection LM.

usage: python -m benchmarks.reflection.comparison OUTPUT_DIRECTORY
The same command resumes an interrupted comparison. OUTPUT_DIRECTORY/results.jsonl has one row for each run.
"""

import argparse
from pathlib import Path

import pandas as pd

from benchmarks.reflection.models import THREAD_COUNT, add_model_arguments, configure_models
from benchmarks.reflection.tasks import TASKS, create_task, score_with_feedback
from dspy_hbbops import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=2)
    add_model_arguments(parser)
    arguments = parser.parse_args()
    reflection_lm = configure_models(arguments)
    tables = []
    for name in arguments.tasks:
        task = create_task(name)
        comparison = compare(
            task.program,
            score_with_feedback,
            task.trainset,
            valset=task.valset,
            testset=task.testset,
            seeds=arguments.seeds,
            gepa=True,
            output=arguments.output_directory / name,
            auto="light",
            prompt_model=reflection_lm,
            reflection_lm=reflection_lm,
            num_threads=THREAD_COUNT,
            mlflow=False,
        )
        print(name, comparison, sep="\n", flush=True)
        tables.append(comparison.by_seed.assign(task=name, model=arguments.model, dtype=arguments.dtype))
        pd.concat(tables).to_json(arguments.output_directory / "results.jsonl", orient="records", lines=True)


if __name__ == "__main__":
    main()
