"""A benchmark's rows as Markdown tables and curves."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dspy_hbbops.benchmark.replay.bench import MIPRO_PRESET, Row
from dspy_hbbops.benchmark.replay.table_replay import VALIDATION_SIZE
from dspy_hbbops.core.text import escape_control_characters
from dspy_hbbops.methods.registry import DEFAULT_METHOD

# Matplotlib has this many colors, after which the marker changes.
COLOR_COUNT = 10
MARKERS = "osD"


def write_report(rows: Sequence[Row], output_directory: Path) -> str:
    """Write report.md and curves.png, and return the report."""
    results = pd.DataFrame(rows)
    results["group"] = results["group"].map(escape_control_characters)
    report = format_report(results)
    (output_directory / "report.md").write_text(report + "\n", encoding="utf-8")
    plot_curves(results).savefig(output_directory / "curves.png", dpi=110)
    return f"{report}\n\nThe report, the curves and every run's result are in {output_directory}."


def format_report(results: pd.DataFrame) -> str:
    return "\n\n".join(
        block for group, group_results in results.groupby("group") for block in _format_group(str(group), group_results)
    )


def summarize_column(results: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the mean over tables and seeds for each method and budget, with its standard error over seeds."""
    seed_means = results.groupby(["method", "budget", "seed"], sort=False)[column].mean()
    return seed_means.groupby(["method", "budget"], sort=False).agg(["mean", "sem", "count"])


def format_calls_to_match(curve: pd.Series, shortfall: float) -> str:
    """Return the budget at which `curve` first reaches `shortfall`, interpolated in the logarithm of the budget."""
    budgets = curve.index.to_numpy()
    values = curve.to_numpy()
    matching_indices = np.flatnonzero(values <= shortfall)
    if not matching_indices.size:
        return f"over {budgets[-1]:,}"
    index = matching_indices[0]
    if index == 0:
        return f"{budgets[0]:,} or fewer"
    neighbors = [index, index - 1]
    return f"{math.exp(np.interp(shortfall, values[neighbors], np.log(budgets[neighbors]))):,.0f}"


def plot_curves(results: pd.DataFrame) -> Figure:
    """Plot shortfall against budget, with one panel for each group of tables."""
    results = results[results["examples"] == VALIDATION_SIZE]
    groups = list(results.groupby("group"))
    methods = list(results["method"].unique())
    figure = Figure(figsize=(4.2 * len(groups) + 2, 4), layout="constrained")
    legend_handles: dict[str, Artist] = {}
    for panel_number, (group, group_results) in enumerate(groups, start=1):
        axes = figure.add_subplot(1, len(groups), panel_number)
        _plot_group(axes, group_results, methods)
        axes.set_title(f"{group} ({group_results['table'].nunique()} tables)", parse_math=False)
        handles, labels = axes.get_legend_handles_labels()
        legend_handles.update(zip(labels, handles, strict=True))
    if groups:
        figure.legend(legend_handles.values(), legend_handles.keys(), loc="outside right upper", frameon=False)
    return figure


def format_mean_and_error(mean: float, standard_error: float, digits: int) -> str:
    """The error of a single seed is NaN, and is omitted."""
    if math.isnan(standard_error):
        return f"{mean:.{digits}f}"
    return f"{mean:.{digits}f} ± {standard_error:.{digits}f}"


def format_markdown_table(table: pd.DataFrame) -> str:
    """Format a table of strings, with the index as its first column."""
    header = [str(table.index.name or ""), *table.columns]
    lines = [header, ["---"] * len(header), *table.itertuples()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _plot_group(axes: Axes, results: pd.DataFrame, methods: list[str]) -> None:
    for method, curve in summarize_column(results, "shortfall").sort_index().groupby("method"):
        marker_index, color_index = divmod(methods.index(method), COLOR_COUNT)
        axes.errorbar(
            curve.index.get_level_values("budget"),
            curve["mean"],
            curve["sem"],
            label=method,
            color=f"C{color_index}",
            linewidth=3 if method == DEFAULT_METHOD else 1.3,
            marker=MARKERS[marker_index % len(MARKERS)],
            markersize=3,
        )
    budgets = sorted(results["budget"].unique())
    axes.set(xscale="log", xlabel="Metric calls", ylabel="Shortfall, in points (lower is better)", ylim=(0, None))
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def _format_group(group: str, results: pd.DataFrame) -> Iterator[str]:
    yield f"## {group}: {results['table'].nunique()} tables, {results['seed'].nunique()} seeds"
    is_whole_pool = results["examples"] == VALIDATION_SIZE
    if is_whole_pool.any():
        yield from _format_whole_pool_results(results[is_whole_pool])
    for example_count, preset_results in results[~is_whole_pool].groupby("examples"):
        yield from _format_preset_results(preset_results, example_count)


def _format_whole_pool_results(results: pd.DataFrame) -> Iterator[str]:
    shortfall = summarize_column(results, "shortfall")
    yield "Shortfall in points, by metric calls, with standard errors:"
    yield _format_summary(shortfall, digits=2)
    yield "Normalized validation error:"
    yield _format_summary(summarize_column(results, "normalized_error"), digits=3)
    means = shortfall["mean"].unstack().loc[shortfall.index.unique("method")]
    yield f"Calls that each row needs to match each column at {means.columns[-1]:,} calls:"
    calls_to_match = {
        other: {method: format_calls_to_match(curve.dropna(), target) for method, curve in means.iterrows()}
        for other, target in means.iloc[:, -1].dropna().items()
    }
    yield format_markdown_table(pd.DataFrame(calls_to_match))


def _format_preset_results(results: pd.DataFrame, example_count: int) -> Iterator[str]:
    shortfall = summarize_column(results, "shortfall")
    preset_results = results[results["method"] == MIPRO_PRESET]
    calls = format_calls_to_match(shortfall["mean"][DEFAULT_METHOD], preset_results["shortfall"].mean())
    yield (
        f"Against MIPROv2 on a random part of the grid, with {example_count} examples. It pays for "
        f"{preset_results['calls'].mean():,.0f} distinct evaluations, "
        f"and {DEFAULT_METHOD} matches it with {calls} calls:"
    )
    yield _format_summary(shortfall, digits=2)


def _format_summary(summary: pd.DataFrame, digits: int) -> str:
    texts = summary.apply(lambda row: format_mean_and_error(row["mean"], row["sem"], digits), axis="columns")
    table = texts.unstack(fill_value="").loc[summary.index.unique("method")]
    return format_markdown_table(table.rename(columns="{:,}".format))
