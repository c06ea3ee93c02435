"""Runs optimizers on the simulator and appends one JSON line for each run. Runs already in the file are skipped.

usage: record.py SIMULATOR_DIRECTORY OUTPUT_FILE SEED_COUNT OPTIMIZER:BUDGET ...

The simulator is not part of this repository. SIMULATOR_DIRECTORY holds its `run.py` and `world.py`.
"""

import argparse
import importlib
import itertools
import json
import logging
import sys
from pathlib import Path


def read_finished_runs(output_file: Path) -> set[tuple[str, str, int]]:
    lines = output_file.read_text().splitlines() if output_file.exists() else []
    return {(row["optimizer"], row["world"], row["seed"]) for row in map(json.loads, lines)}


def record_runs(simulator_directory: Path, output_file: Path, seeds: range, optimizers: list[str]) -> None:
    sys.path.insert(0, str(simulator_directory))
    simulator = importlib.import_module("run")
    finished_runs = read_finished_runs(output_file)
    for optimizer, seed, world in itertools.product(optimizers, seeds, simulator.WORLDS):
        if (optimizer, world, seed) in finished_runs:
            continue
        gain, task_calls, reflection_calls, program = simulator.run_optimizer(optimizer, simulator.WORLDS[world], seed)
        row = {
            "optimizer": optimizer,
            "world": world,
            "seed": seed,
            "gain": round(gain, 4),
            "task_calls": task_calls,
            "reflection_calls": reflection_calls,
            "cost": task_calls + simulator.REFLECTION_COST * reflection_calls,
            "demo_count": len(program.predictors()[0].demos),
        }
        with output_file.open("a") as file:
            file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator_directory", type=Path)
    parser.add_argument("output_file", type=Path)
    parser.add_argument("seed_count", type=int)
    parser.add_argument("optimizers", nargs="+")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    seed_range = range(arguments.first_seed, arguments.first_seed + arguments.seed_count)
    record_runs(arguments.simulator_directory, arguments.output_file, seed_range, arguments.optimizers)
