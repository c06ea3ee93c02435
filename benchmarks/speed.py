"""Time HbBoPs beside its peers, and write the raw results to benchmarks/timings/SUITE.jsonl. Use an idle machine.

    python -m benchmarks.speed --simulator DIRECTORY [SUITE ...]

Each case runs in a new process and an empty directory. Only the suite `compile` needs the simulator, whose
DIRECTORY holds world.py.
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from dspy_hbbops.benchmark.comparison.optimizer_names import GEPA, HBBOPS, MIPRO, PARALLEL_GEPA
from dspy_hbbops.runtime.resume_policy import get_package_version

SUITES = ("compile", "overhead", "reopening", "scaling", "input_cost")
THREAD_COUNTS = (16, 64)
MINIMAL_OPTIONS = {"mlflow": False, "retrieval": False}
CPU_COUNT = os.cpu_count() or 1
# These arguments of a case describe how it was started, and are left out of its row.
UNRECORDED_ARGUMENTS = ("simulator", "overrides")


class Batch(NamedTuple):
    """Cases of one function of `speed_cases`, of which `process_count` run at a time."""

    function_name: str
    cases: list[dict[str, Any]]
    process_count: int


def plan_batches(suite: str, simulator: Path | None, seed_count: int, is_quick: bool) -> Iterator[Batch]:
    """A case runs alone, unless it mostly sleeps."""
    overrides = {"overrides": MINIMAL_OPTIONS if is_quick else {}}
    preset = {"preset": "light" if is_quick else "medium"}
    latency = {"latency_scale": 0.01 if is_quick else 1.0}
    size_divisor = 10 if is_quick else 1

    def list_cases(**values: Sequence[Any]) -> list[dict[str, Any]]:
        combinations = itertools.product(range(seed_count), *values.values())
        return [dict(zip(["seed", *values], items, strict=True)) | preset | overrides for items in combinations]

    if suite == "compile":
        arguments = {"simulator": str(simulator), **latency}
        cases = [case | arguments for case in list_cases(optimizer=[HBBOPS], threads=THREAD_COUNTS)]
        yield Batch("measure_compile", cases, process_count=1)
        cases = [case | arguments for case in list_cases(optimizer=[MIPRO, GEPA, PARALLEL_GEPA], threads=THREAD_COUNTS)]
        # A peer uses about 3% of a core. Each row has its cpu_seconds.
        yield Batch("measure_compile", cases, process_count=min(len(cases), 9 * CPU_COUNT))
    elif suite == "overhead":
        cases = [{"case": "defaults", "optimizer": name, "seed": 0, **preset, **overrides} for name in (MIPRO, HBBOPS)]
        cases.append({**cases[-1], "case": "no MLflow or retrieval", "overrides": MINIMAL_OPTIONS})
        yield Batch("measure_overhead", cases, process_count=1)
    elif suite == "reopening":
        yield Batch("measure_reopening", [{"max_calls": 20_000 // size_divisor, **overrides}], process_count=1)
    elif suite == "scaling":
        usual_sizes = {"max_calls": 1_500 // size_divisor, "row_count": 1_000 // size_divisor, "demo_set_count": 50}
        scaled_names = {"10 x budget": "max_calls", "10 x data": "row_count", "10 x pool": "demo_set_count"}
        cases = [{"case": "usual", **usual_sizes, **overrides}]
        cases += [{**cases[0], "case": case, name: 10 * usual_sizes[name]} for case, name in scaled_names.items()]
        yield Batch("measure_scaling", cases, process_count=1)
    else:
        cases = [case | latency for case in list_cases(optimizer=[HBBOPS, MIPRO])]
        yield Batch("measure_input_cost", cases, process_count=1)


def run_case(function_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    from benchmarks import speed_cases

    logging.disable(logging.INFO)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        measurements = getattr(speed_cases, function_name)(**arguments)
    recorded_arguments = {name: value for name, value in arguments.items() if name not in UNRECORDED_ARGUMENTS}
    return {"release": get_package_version(), "cpu_count": CPU_COUNT, **recorded_arguments, **measurements}


def run_batch(batch: Batch) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(batch.process_count, context, max_tasks_per_child=1) as executor:
        yield from executor.map(run_case, itertools.repeat(batch.function_name), batch.cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"Of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--simulator", type=Path, help="The directory of the simulator's world.py.")
    parser.add_argument("--seeds", type=int, default=2, help="The number of seeds of compile and input_cost.")
    parser.add_argument("--output", type=Path, help="Default: benchmarks/timings.")
    parser.add_argument("--quick", action="store_true", help="Check the script with small budgets and latencies.")
    arguments = parser.parse_args()
    suites = arguments.suites or SUITES
    if unknown_suites := set(suites).difference(SUITES):
        parser.error(f"unknown suites {sorted(unknown_suites)}")
    if "compile" in suites and not Path(arguments.simulator or "", "world.py").is_file():
        parser.error("the suite compile needs --simulator, a directory with world.py")
    if arguments.quick and arguments.output is None:
        parser.error("--quick needs --output, so that it does not replace the published results")
    output_directory = arguments.output or Path(__file__).with_name("timings")
    output_directory.mkdir(parents=True, exist_ok=True)
    simulator = arguments.simulator and arguments.simulator.absolute()
    for suite in suites:
        start_time = time.monotonic()
        lines = []
        for batch in plan_batches(suite, simulator, arguments.seeds, arguments.quick):
            for row in run_batch(batch):
                lines.append(json.dumps(row) + "\n")
                print(lines[-1], end="", flush=True)
        (output_directory / f"{suite}.jsonl").write_text("".join(lines))
        print(f"The suite {suite} took {time.monotonic() - start_time:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
