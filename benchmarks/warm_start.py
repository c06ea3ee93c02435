"""A warm start with half the calls against a new run: `python -m benchmarks.warm_start SIMULATOR_DIRECTORY SEEDS`.

An earlier run has 400 calls on 150 training and 100 validation examples. Then either both sets grow by 30%, or the task
model changes. Another model has new errors and demo effects, and keeps a correlation of 0.7 in the quality of rewrites.
"""

import dataclasses
import importlib
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import dspy

from dspy_hbbops import HbBoPsOptimizer

RESULTS_PATH = Path(__file__).with_suffix(".jsonl")
WORLD_NAMES = ("instruction-led", "demo-led")
FULL_CALLS = 400
REWRITE_CORRELATION = 0.7


def measure_compile(
    simulation: ModuleType, world: Any, data: dict[str, Any], model_name: str, **options: Any
) -> dict[str, Any]:
    task_lm = dspy.LM(model_name, engine=world.make_lm("task").engine, cache=False)
    optimizer = HbBoPsOptimizer(
        simulation.score_answer,
        task_model=task_lm,
        prompt_model=world.make_lm("reflection"),
        retrieval=False,
        num_threads=1,
        mlflow=False,
        progress=False,
        **options,
    )
    program = optimizer.compile(simulation.make_program(), **data)
    assert optimizer.result is not None
    return {
        "gain": world.get_true_score(program) - world.get_true_score(simulation.make_program()),
        "metric_calls": optimizer.result.metric_calls,
        "reflection_calls": optimizer.result.reflection_calls,
    }


def create_changed_world(simulation: ModuleType, world: Any) -> Any:
    changed_world = simulation.World(world.parameters, f"{world.seed} changed")
    deviation = math.sqrt(1 - REWRITE_CORRELATION**2) * world.parameters.rewrite_sd
    for name, revision in world.revisions.items():
        if revision.parent is not None:
            quality = REWRITE_CORRELATION * revision.quality + deviation * changed_world.draw_normal("transfer", name)
            changed_world.revisions[name] = dataclasses.replace(revision, quality=quality)
    return changed_world


def iter_rows(simulation: ModuleType, world_name: str, seed: int, directory: Path) -> Iterator[dict[str, Any]]:
    world = simulation.World(simulation.WORLDS[world_name], seed)
    data = {"trainset": simulation.make_examples(0, 150), "valset": simulation.make_examples(150, 250)}
    earlier_directory = directory / "earlier"
    measure_compile(simulation, world, data, "first", seed=seed, max_metric_calls=FULL_CALLS, run_dir=earlier_directory)
    larger_data = {
        "trainset": data["trainset"] + simulation.make_examples(250, 295),
        "valset": data["valset"] + simulation.make_examples(295, 325),
    }
    changes = {
        "30% more data": (world, larger_data, "first"),
        "Another model": (create_changed_world(simulation, world), data, "second"),
    }
    starts = {
        "New run": {"max_metric_calls": FULL_CALLS},
        "Warm start": {"max_metric_calls": FULL_CALLS // 2, "warm_start": earlier_directory},
    }
    for change, arguments in changes.items():
        for start, options in starts.items():
            run_directory = directory / f"{change} {start}"
            measurement = measure_compile(simulation, *arguments, seed=seed + 1, run_dir=run_directory, **options)
            yield {"world": world_name, "seed": seed, "change": change, "start": start, **measurement}


def main(simulator_directory: str, seed_count: str) -> None:
    sys.path.insert(0, simulator_directory)
    simulation = importlib.import_module("world")
    with RESULTS_PATH.open("w") as results_file:
        for seed in range(int(seed_count)):
            for world_name in WORLD_NAMES:
                with tempfile.TemporaryDirectory() as directory:
                    rows = list(iter_rows(simulation, world_name, seed, Path(directory)))
                print(*map(json.dumps, rows), sep="\n", file=results_file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
