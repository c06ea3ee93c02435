"""The published tables. Each builder takes the directory of the raw results, and returns a DataFrame of strings."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dspy_hbbops.benchmark.comparison.optimizer_names import HBBOPS, MIPRO
from dspy_hbbops.benchmark.replay.bench import RESULTS_FILE_NAME, Row, read_results
from dspy_hbbops.benchmark.replay.report import format_mean_and_error, summarize_column
from dspy_hbbops.benchmark.replay.table_replay import VALIDATION_SIZE


class Column(NamedTuple):
    """The mean of a field of the raw results. With `has_error`, its standard error over the rows follows."""

    field: str
    heading: str
    format_spec: str = ",.0f"
    has_error: bool = False

    def format_mean(self, values: pd.Series) -> str:
        if values.isna().all():
            return ""
        text = format(values.mean(), self.format_spec)
        if self.has_error and values.count() > 1:
            return f"{text} ± {format(values.sem(), self.format_spec)}"
        return text


def read_rows(path: Path) -> pd.DataFrame:
    return pd.DataFrame(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def read_replay_results(directory: Path) -> pd.DataFrame:
    """Read the output of `dspy-hbbops bench`. Each directory in tables/ is named for its group of score tables."""
    groups = [path.parent.name for path in sorted(directory.glob(f"tables/*/{RESULTS_FILE_NAME}"))]
    return pd.DataFrame({**row, "group": group} for group in groups for row in read_latest_release(directory, group))


def read_latest_release(directory: Path, group: str) -> list[Row]:
    rows = read_results(directory / "tables" / group / RESULTS_FILE_NAME)
    return [row for row in rows if row["release"] == rows[-1]["release"]]


def summarize_rows(rows: pd.DataFrame, headings: Mapping[str, str], columns: Sequence[Column]) -> pd.DataFrame:
    """Average over the rows that agree in the fields of `headings`, which maps those fields to their headings."""
    groups = rows.groupby(list(headings), sort=False)
    texts = pd.DataFrame({column.heading: groups[column.field].apply(column.format_mean) for column in columns})
    table = texts.reset_index().astype(str).rename(columns=headings)
    return table.set_index(table.columns[0])


def build_shortfall_table(directory: Path, group: str) -> pd.DataFrame:
    rows = pd.DataFrame(read_latest_release(directory, group))
    rows = rows[rows["examples"] == VALIDATION_SIZE]
    summary = summarize_column(rows, "shortfall")
    texts = summary.apply(lambda row: format_mean_and_error(row["mean"], row["sem"], digits=2), axis="columns")
    table = texts.unstack(fill_value="").loc[summary.index.unique("method")].rename(columns="{:,}".format)
    table["Seeds"] = rows.groupby("method")["seed"].nunique().astype(str)
    table["Release"] = rows["release"].iloc[0]
    return table.rename(index="`{}`".format).rename_axis(index="Method")


def build_compile_time_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "timings/compile.jsonl").sort_values("threads", kind="stable")
    our_seconds = rows[rows["optimizer"] == HBBOPS].groupby("threads")["seconds"].mean()
    rows["time_ratio"] = rows["seconds"] / rows["threads"].map(our_seconds)
    columns = [
        Column("seconds", "Seconds"),
        Column("time_ratio", "Times ours", ".1f"),
        Column("task_calls", "Task calls"),
        Column("reflection_calls", "Reflection calls"),
        Column("busy_fraction", "Busy", ".0%"),
        Column("search_busy_fraction", "Busy in the search", ".0%"),
    ]
    return summarize_rows(rows, {"threads": "Threads", "optimizer": "Optimizer"}, columns)


def build_overhead_table(directory: Path) -> pd.DataFrame:
    columns = [
        Column("lm_calls", "LM calls"),
        Column("milliseconds_per_call", "Milliseconds a call", ".1f"),
        Column("program_milliseconds_per_call", "The returned program alone", ".1f"),
    ]
    rows = read_rows(directory / "timings/overhead.jsonl")
    return summarize_rows(rows, {"optimizer": "Optimizer", "case": "Settings"}, columns)


def build_reopening_table(directory: Path) -> pd.DataFrame:
    columns = [
        Column("compile_cpu_seconds", "`compile`"),
        Column("resume_cpu_seconds", "Resuming", ".1f"),
        Column("load_result_cpu_seconds", "`load_result`", ".1f"),
    ]
    return summarize_rows(read_rows(directory / "timings/reopening.jsonl"), {"metric_calls": "Metric calls"}, columns)


def build_scaling_table(directory: Path) -> pd.DataFrame:
    columns = [
        Column("metric_calls", "Metric calls"),
        Column("row_count", "Rows"),
        Column("demo_set_count", "Demo sets at first"),
        Column("cpu_seconds", "CPU seconds", ".1f"),
        Column("peak_megabytes", "Peak MB"),
        Column("child_megabytes", "MB in child processes"),
    ]
    return summarize_rows(read_rows(directory / "timings/scaling.jsonl"), {"case": "Size"}, columns)


def build_input_cost_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "timings/input_cost.jsonl")
    costs = rows[["input_cost", "input_cost_with_repeats"]]
    rows[costs.columns] = costs / costs[rows["optimizer"] == MIPRO].mean()
    columns = [
        Column("input_tokens", "Input tokens"),
        Column("cached_tokens", "Of which cached"),
        Column("input_cost", "Relative input cost", ".2f"),
        Column("input_cost_with_repeats", "With DSPy's cache off", ".2f"),
    ]
    return summarize_rows(rows, {"optimizer": "Optimizer"}, columns)


def build_fabolas_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "baselines/fabolas.jsonl")
    regrets = rows.pivot(index=["problem", "seed"], columns="method", values="regret").reset_index()
    columns = [Column(method, f"`{method}`", ".1f", has_error=True) for method in rows["method"].unique()]
    return summarize_rows(regrets, {"problem": "Problem"}, columns)


def build_orthobo_table(directory: Path) -> pd.DataFrame:
    columns = [
        Column("variance_saved", "Variance saved", has_error=True),
        Column("ceiling", "Ceiling"),
        Column("agreement_plain", "Agreement, plain"),
        Column("agreement_orthogonal", "Agreement, OrthoBO"),
        Column("flips_plain", "Flips, plain"),
        Column("flips_orthogonal", "Flips, OrthoBO"),
    ]
    rows = read_rows(directory / "baselines/orthobo.jsonl")
    return summarize_rows(rows, {"max_deviation": "Cap", "function": "Function"}, columns)


TABLE_BUILDERS: dict[str, Callable[[Path], pd.DataFrame]] = {
    **{group: functools.partial(build_shortfall_table, group=group) for group in ("grids", "pools", "held-out")},
    "compile-time": build_compile_time_table,
    "overhead": build_overhead_table,
    "reopening": build_reopening_table,
    "scaling": build_scaling_table,
    "input-cost": build_input_cost_table,
    "fabolas": build_fabolas_table,
    "orthobo": build_orthobo_table,
}
