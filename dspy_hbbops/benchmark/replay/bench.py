"""Replaying every method on every table, in parallel, into a results file that a later run continues."""

import functools
import json
import multiprocessing
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from dspy_hbbops.benchmark.output_directory import create_output_directory
from dspy_hbbops.benchmark.replay.score_tables import Table
from dspy_hbbops.benchmark.replay.table_replay import BUDGETS, VALIDATION_SIZE, Answer, Replay, check_table_budget
from dspy_hbbops.benchmark.replay.variants import get_variant
from dspy_hbbops.core.budget import MAX_METRIC_CALLS
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import validate_integer
from dspy_hbbops.methods.registry import DEFAULT_METHOD
from dspy_hbbops.runtime.resume_policy import get_package_version

FORMAT_VERSION = 1
RESULTS_FILE_NAME = "results.jsonl"
# Another release may search differently, so its results are kept but not reused.
RELEASE = get_package_version()
MIPRO = "miprov2"
MIPRO_PRESET = "miprov2-preset"
DEFAULT_METHODS = (DEFAULT_METHOD, "random", "hyperband", "triple-sh", "paper", MIPRO)
# Against a preset of MIPROv2, the default method gets the preset's calls divided by each of these.
PRESET_DIVISORS = (5, 4, 3, 2)
KEY_COLUMNS = ("release", "table", "checksum", "method", "seed", "examples", "budget")

Row = dict[str, Any]


@dataclass(frozen=True)
class BenchmarkRun:
    """One method on one table and seed. It gives one row for each budget."""

    table: Table
    method: str
    seed: int
    budgets: tuple[int, ...]
    example_count: int = VALIDATION_SIZE

    def get_key(self, budget: int) -> tuple[Any, ...]:
        """Return the values of KEY_COLUMNS."""
        return RELEASE, self.table.name, self.table.checksum, self.method, self.seed, self.example_count, budget


def plan_runs(
    tables: Sequence[Table],
    methods: Sequence[str] = DEFAULT_METHODS,
    seeds: Iterable[int] = range(40),
    budgets: Sequence[int] = BUDGETS,
) -> list[BenchmarkRun]:
    """List the runs seed by seed, so that an interrupted benchmark is a smaller balanced one."""
    budgets = tuple(sorted({validate_integer("a budget", budget, 1, MAX_METRIC_CALLS) for budget in budgets}))
    for name in set(methods) - {MIPRO, MIPRO_PRESET}:
        for table in tables:
            check_table_budget(get_variant(name).method, table, VALIDATION_SIZE, budgets[0])
    whole_pool_methods = [name for name in dict.fromkeys(methods) if name != MIPRO_PRESET]
    runs = []
    for seed in seeds:
        for table in tables:
            runs += [BenchmarkRun(table, name, seed, budgets) for name in whole_pool_methods]
            if MIPRO_PRESET in methods and table.space.allowed is None:
                runs += _plan_preset_runs(table, seed)
    return runs


def run_benchmark(runs: Sequence[BenchmarkRun], output_directory: Path, process_count: int) -> list[Row]:
    """Return one row for each run and budget. Rows in the directory's results file are not computed again."""
    process_count = validate_integer("processes", process_count, minimum=1)
    create_output_directory(output_directory)
    path = output_directory / RESULTS_FILE_NAME
    try:
        with filelock.FileLock(output_directory / "results.lock", timeout=0), path.open("a") as results_file:
            rows_by_key = {_get_row_key(row): row for row in read_results(path)}
            pending_runs = [run for run in runs if any(run.get_key(calls) not in rows_by_key for calls in run.budgets)]
            console = Console(stderr=True)
            row_batches = _execute_runs(pending_runs, process_count)
            for rows in track(
                row_batches, "Replaying", len(pending_runs), console=console, disable=not console.is_terminal
            ):
                rows_by_key.update({_get_row_key(row): row for row in rows})
                # The line break comes first, to end a line that a killed run left incomplete.
                print("", *map(json.dumps, rows), sep="\n", end="", file=results_file, flush=True)
    except filelock.Timeout:
        raise InputError(f"Another benchmark is writing to {output_directory}.") from None
    return [{**rows_by_key[run.get_key(budget)], "group": run.table.group} for run in runs for budget in run.budgets]


def read_results(path: Path) -> list[Row]:
    """Return the complete rows of a results file."""
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]
    for row in rows:
        if row["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {row['format_version']}, and this release reads version {FORMAT_VERSION}. "
                "Upgrade dspy-hbbops, or choose another --output."
            )
    return rows


def _plan_preset_runs(table: Table, seed: int) -> Iterator[BenchmarkRun]:
    from dspy_hbbops.benchmark.replay.mipro_replay import MIPRO_PRESETS

    for calls, preset in MIPRO_PRESETS.items():
        yield BenchmarkRun(table, MIPRO_PRESET, seed, budgets=(calls,), example_count=preset.example_count)
        budgets = tuple(calls // divisor for divisor in PRESET_DIVISORS)
        yield BenchmarkRun(table, DEFAULT_METHOD, seed, budgets=budgets, example_count=preset.example_count)


def _execute_runs(runs: Sequence[BenchmarkRun], process_count: int) -> Iterator[list[Row]]:
    if process_count == 1 or len(runs) < 2:
        yield from map(_execute_run, runs)
        return
    executor = ProcessPoolExecutor(
        max_workers=process_count,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=functools.partial(threadpool_limits, 1),
    )
    try:
        for future in as_completed([executor.submit(_execute_run, run) for run in runs]):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)


def _execute_run(run: BenchmarkRun) -> list[Row]:
    replay = Replay.draw(run.table, run.seed, run.example_count)
    answers = _generate_answers(run, replay)
    rows = []
    start_time = time.process_time()
    for budget, answer in zip(run.budgets, answers, strict=True):
        rows.append(
            {
                "format_version": FORMAT_VERSION,
                **dict(zip(KEY_COLUMNS, run.get_key(budget), strict=True)),
                "calls": answer.calls,
                "shortfall": replay.compute_shortfall(answer.candidate),
                "normalized_error": replay.compute_normalized_error(answer.candidate),
                "cpu_seconds": round(time.process_time() - start_time, 3),
            }
        )
        start_time = time.process_time()
    return rows


def _generate_answers(run: BenchmarkRun, replay: Replay) -> Iterable[Answer]:
    if run.method not in (MIPRO, MIPRO_PRESET):
        variant = get_variant(run.method)
        return replay.generate_answers(variant.method, run.budgets, variant.load_encoder())
    from dspy_hbbops.benchmark.replay.mipro_replay import generate_mipro_answers, run_mipro_preset

    if run.method == MIPRO:
        return generate_mipro_answers(replay, run.budgets)
    return (run_mipro_preset(replay, budget) for budget in run.budgets)


def _get_row_key(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in KEY_COLUMNS)
