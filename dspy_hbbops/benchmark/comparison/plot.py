"""The plot of a comparison."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dspy_hbbops.benchmark.comparison.optimizer_names import ALL_NAMES, HBBOPS, ORIGINAL
from dspy_hbbops.benchmark.comparison.run_store import OptimizerRun

COLORS = {name: "gray" if name == ORIGINAL else f"C{index - 1}" for index, name in enumerate(ALL_NAMES)}
# The markers differ too, because the baselines all have a cost of 0 and can overlap.
MARKERS = dict(zip(ALL_NAMES, "soD^vP*", strict=True))
# In order of preference. The first that is known for every run and not always 0 is plotted.
COST_LABELS = {"cost": "Dollars to optimize", "tokens": "Tokens to optimize", "lm_calls": "LM calls to optimize"}


def plot_comparison(table: pd.DataFrame, by_seed: pd.DataFrame, runs: Sequence[tuple[str, OptimizerRun]]) -> Figure:
    """The panel of progress is drawn only if two optimizers scored programs on the whole validation set."""
    has_progress = len({name for name, run in runs if run.curve}) > 1
    panel_count = 3 if has_progress else 2
    figure = Figure(figsize=(4.4 * panel_count + 1.6, 4.2), layout="constrained")
    panels = figure.subplots(1, panel_count)
    cost_column = next((name for name in COST_LABELS if by_seed[name].sum(skipna=False) > 0), "lm_calls")
    _plot_test_scores(panels[0], table, by_seed, cost_column)
    panels[0].set(title="Test score against cost", xlabel=COST_LABELS[cost_column])
    _plot_test_scores(panels[1], table, by_seed, "input_tokens_per_call")
    panels[1].set(title="Test score against prompt length", xlabel="Input tokens a call of the returned program")
    if has_progress:
        _plot_curves(panels[2], runs)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _plot_test_scores(axes: Axes, table: pd.DataFrame, by_seed: pd.DataFrame, x_column: str) -> None:
    for name, row in table.iterrows():
        color = COLORS[name]
        seed_rows = by_seed[by_seed["optimizer"] == name]
        axes.vlines(row[x_column], row["low"], row["high"], color, alpha=0.7)
        axes.plot(row[x_column], row["test_score"], MARKERS[name], color=color, markersize=9, label=name)
        axes.plot(seed_rows[x_column], seed_rows["test_score"], "x", color=color, alpha=0.5)
    axes.set_ylabel("Test score: mean, 95% interval, seeds (x)")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.25)


def _plot_curves(axes: Axes, runs: Sequence[tuple[str, OptimizerRun]]) -> None:
    for name, run in runs:
        if run.curve:
            calls, scores = zip(*run.curve, strict=True)
            axes.step([*calls, run.metric_calls], [*scores, scores[-1]], where="post", color=COLORS[name], alpha=0.8)
            axes.plot(calls, scores, MARKERS[name], color=COLORS[name], markersize=4)
    if not any(run.curve for name, run in runs if name == HBBOPS):
        note = f"{HBBOPS} scored no program on the whole set"
        axes.annotate(note, (0.98, 0.08), xycoords="axes fraction", ha="right", fontsize="small", color=COLORS[HBBOPS])
    axes.set(title="Best score on the whole validation set", xlabel="Metric calls", ylabel="Score (biased upward)")
    axes.grid(alpha=0.25)
