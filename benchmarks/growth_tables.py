"""The published tables on growing pools. Each builder takes the directory of the raw results."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from benchmarks.published_tables import Column, read_rows, summarize_rows
from dspy_hbbops.reporting.formatting import format_count

PLANTED_WORLD = "planted"


def build_simulator_table(directory: Path) -> pd.DataFrame:
    """Gains are in points. The error of their mean over the worlds is over seeds."""
    rows = read_rows(directory / "simulator/results.jsonl")
    rows["is_regression"] = rows["gain"] < -1
    seed_means = rows.groupby(["optimizer", "seed"], sort=False)[["gain", "cost", "is_regression"]].mean()
    gains = rows.pivot(index=["optimizer", "seed"], columns="world", values="gain")
    columns = [
        Column("cost", "Cost"),
        *(Column(world, world, ".1f") for world in rows["world"].unique()),
        Column("gain", "Mean gain", ".1f", has_error=True),
        Column("is_regression", "Over a point worse", ".1%"),
    ]
    table = summarize_rows(seed_means.join(gains).reset_index(), {"optimizer": "Optimizer"}, columns)
    table["Seeds"] = rows.groupby("optimizer")["seed"].nunique().astype(str)
    return table.rename(index="`{}`".format)


def build_live_table(directory: Path) -> pd.DataFrame:
    """Only a task and seed that every optimizer has finished counts, so that all rows average the same runs."""
    rows = read_rows(directory / "live/results.jsonl")
    optimizer_counts = rows.groupby(["task", "seed"])["optimizer"].transform("nunique")
    rows = rows[optimizer_counts == rows["optimizer"].nunique()].copy()
    seed_counts = rows.groupby("task", sort=False)["seed"].nunique()
    rows["tokens"] = rows["input_tokens"] + rows["output_tokens"]
    mean_columns = [
        Column("test_score", "Mean", ".2f"),
        Column("lm_calls", "LM calls"),
        Column("tokens", "Tokens"),
        Column("input_tokens_per_call", "Input tokens a call"),
    ]
    task_means = rows.groupby(["optimizer", "task"], sort=False)[[column.field for column in mean_columns]].mean()
    task_scores = task_means["test_score"].unstack()
    task_columns = [
        Column(task, f"{task} ({format_count(count, 'seed')})", ".2f") for task, count in seed_counts.items()
    ]
    means = task_means.groupby("optimizer", sort=False).mean().join(task_scores).reset_index()
    return summarize_rows(means, {"optimizer": "Optimizer"}, task_columns + mean_columns).rename(index="`{}`".format)


def build_ablation_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "simulator/ablation.jsonl")
    is_planted = rows["world"] == PLANTED_WORLD
    rows["is_found"] = (rows["gain"] > 1).astype(float).where(is_planted)
    rows["is_regression"] = (rows["gain"] < -1).astype(float).mask(is_planted)
    rows["gain"] = rows["gain"].mask(is_planted)
    seed_means = rows.groupby(["variant", "seed"], sort=False)[["gain", "is_regression", "is_found"]].mean()
    columns = [
        Column("gain", "Mean gain", ".1f", has_error=True),
        Column("is_regression", "Over a point worse", ".1%"),
        Column("is_found", "Planted rewrite found", ".0%"),
    ]
    return summarize_rows(seed_means.reset_index(), {"variant": "Variant"}, columns)


def build_warm_start_table(directory: Path) -> pd.DataFrame:
    columns = [
        Column("metric_calls", "Metric calls"),
        Column("reflection_calls", "Reflection calls"),
        Column("gain", "Gain", ".1f", has_error=True),
    ]
    return summarize_rows(read_rows(directory / "warm_start.jsonl"), {"change": "Change", "start": "Start"}, columns)


GROWTH_TABLE_BUILDERS: dict[str, Callable[[Path], pd.DataFrame]] = {
    "simulator": build_simulator_table,
    "ablation": build_ablation_table,
    "warm-start": build_warm_start_table,
    "live": build_live_table,
}
