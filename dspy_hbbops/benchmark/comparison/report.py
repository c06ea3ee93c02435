"""The result of a comparison: its table, its programs and its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import dspy
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import stdtrit

from dspy_hbbops.benchmark.comparison.optimizer_names import HBBOPS, MIPRO
from dspy_hbbops.benchmark.comparison.plot import plot_comparison
from dspy_hbbops.benchmark.comparison.run_store import OptimizerRun
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.statistics import CONFIDENCE, Interval, compute_mean_interval
from dspy_hbbops.core.text import escape_control_characters
from dspy_hbbops.reporting.formatting import format_count, format_score

SCORE_COLUMNS = ("test_score", "low", "high")


@dataclass(frozen=True)
class ScoredRun:
    """An optimizer's run on one seed, with the test of its program.

    Attributes:
        scores: One for each test example, with NaN where the program or the metric failed.
        input_tokens_per_call: The mean over the test examples.
    """

    optimizer: str
    seed: int
    run: OptimizerRun
    program_path: Path
    scores: np.ndarray
    input_tokens_per_call: float

    def get_costs(self) -> dict[str, float]:
        usage = self.run.usage
        reflection_calls = np.nan if self.run.reflection_calls is None else self.run.reflection_calls
        return {
            "metric_calls": self.run.metric_calls,
            "lm_calls": usage.lm_calls,
            "task_calls": usage.lm_calls - reflection_calls,
            "reflection_calls": reflection_calls,
            "tokens": usage.tokens,
            "cost": np.nan if usage.known_cost is None else usage.cost,
            "seconds": self.run.seconds,
            "input_tokens_per_call": self.input_tokens_per_call,
        }


@dataclass(repr=False)
class Comparison:
    """What `compare` returns. docs/comparison.md describes the columns of its tables."""

    runs: Sequence[ScoredRun]
    settings: Mapping[str, Any]
    output_directory: Path
    notes: Sequence[str]
    mlflow_run_id: str | None = None
    mlflow_uri: str | None = None

    @property
    def programs(self) -> dict[str, dict[int, dspy.Module]]:
        """The returned programs, by optimizer and then by seed."""
        programs: dict[str, dict[int, dspy.Module]] = {}
        for scored_run in self.runs:
            programs.setdefault(scored_run.optimizer, {})[scored_run.seed] = scored_run.run.program
        return programs

    @property
    def by_seed(self) -> pd.DataFrame:
        """One row for each optimizer and seed."""
        return pd.DataFrame(
            {"optimizer": run.optimizer, "seed": run.seed, "test_score": scores.mean(), **run.get_costs()}
            for run, scores in zip(self.runs, self._scores, strict=True)
        )

    @property
    def table(self) -> pd.DataFrame:
        """Means over the seeds. `low` and `high` bound the test score's 95% interval."""
        table = self.by_seed.drop(columns="seed").groupby("optimizer", sort=False).mean()
        intervals = [_compute_interval(self._get_scores(name), *self._score_range) for name in table.index]
        table.insert(1, "low", [interval.low for interval in intervals])
        table.insert(2, "high", [interval.high for interval in intervals])
        return table

    @property
    def verdict(self) -> str:
        """One sentence that names the winner, or the optimizers that the test set cannot tell apart."""
        scores = self.table["test_score"].sort_values(ascending=False, kind="stable")
        labels = {name: f"{name} ({format_score(score)})" for name, score in scores.items()}
        best_name, *other_names = scores.index
        tied_names = [name for name in other_names if self._compute_difference(best_name, name).low <= 0]
        if not tied_names:
            lead = _format_difference(self._compute_difference(best_name, other_names[0]))
            return f"{labels[best_name]} won: it is better than every other, and leads {other_names[0]} by {lead}."
        *leading_labels, last_label = (labels[name] for name in tied_names)
        alternatives = f"{', '.join(leading_labels)} or {last_label}" if leading_labels else last_label
        return f"The data cannot tell whether {labels[best_name]} is better than {alternatives}."

    def difference(self, other: str = MIPRO) -> Interval:
        """Compare HbBoPs with another optimizer.

        Args:
            other: A name in the table's index.

        Returns:
            HbBoPs's test score minus the other's, with a 95% interval that is paired by example and seed.

        Raises:
            InputError: The comparison has no such optimizer.
        """
        if other not in self.programs:
            raise InputError(f"other must be one of {', '.join(self.programs)}, got {other!r}.")
        return self._compute_difference(HBBOPS, other)

    def plot(self) -> Figure:
        """Plot the test score against the cost of optimizing and against the cost of serving."""
        return plot_comparison(self.table, self.by_seed, [(run.optimizer, run.run) for run in self.runs])

    def save_results(self) -> None:
        self.by_seed.to_csv(self.output_directory / "comparison.csv", index=False)
        self.plot().savefig(self.output_directory / "comparison.png", dpi=110)

    def __repr__(self) -> str:
        table = self.table
        formats = {
            **dict.fromkeys(table.columns, "{:,.0f}".format),
            **dict.fromkeys(SCORE_COLUMNS, format_score),
            "cost": "${:,.4f}".format,
        }
        seed_count, example_count = self._get_scores(HBBOPS).shape
        mode = "on one pool" if self.settings["fixed_pool"] else "end to end"
        lines = [
            f"Means over {format_count(seed_count, 'seed')}, {mode}, on {example_count:,} test examples.",
            "The test score's 95% interval runs from low to high.",
            table.to_string(formatters=formats, na_rep="unknown", index_names=False),
        ]
        for other in table.index.drop(HBBOPS):
            difference = self.difference(other)
            lines.append(
                f"{HBBOPS} against {other}: {_format_difference(difference)}, {_classify_difference(difference)}"
            )
        lines += [f"Note: {note}" for note in self.notes]
        lines.append(f"The programs, the plot and each seed's results are in {self.output_directory}.")
        if self.mlflow_run_id:
            lines.append(f"MLflow run {self.mlflow_run_id}, in {self.mlflow_uri}")
        lines.append(self.verdict)
        return escape_control_characters("\n".join(lines))

    @cached_property
    def _scores(self) -> np.ndarray:
        """Of shape (runs, examples). A failure scores 0, or the lowest score if that is negative."""
        scores = np.array([run.scores for run in self.runs])
        return np.nan_to_num(scores, nan=float(np.nanmin(scores, initial=0)))

    @property
    def _score_range(self) -> tuple[float, float]:
        if np.ptp(self._scores):
            return self._scores.min(), self._scores.max()
        return self._scores.min(initial=0), self._scores.max(initial=1)

    def _get_scores(self, optimizer: str) -> np.ndarray:
        return self._scores[[run.optimizer == optimizer for run in self.runs]]

    def _compute_difference(self, optimizer: str, other: str) -> Interval:
        minimum, maximum = self._score_range
        span = maximum - minimum
        return _compute_interval(self._get_scores(optimizer) - self._get_scores(other), -span, span)


def _compute_interval(values: np.ndarray, minimum: float, maximum: float) -> Interval:
    """For `values` of shape (seeds, examples). Both are samples, so their errors add in quadrature."""
    example_interval = compute_mean_interval(values.mean(axis=0), minimum, maximum)
    seed_count = len(values)
    seed_margin = 0.0
    if seed_count > 1:
        standard_error = values.mean(axis=1).std(ddof=1) / np.sqrt(seed_count)
        seed_margin = stdtrit(seed_count - 1, (1 + CONFIDENCE) / 2) * standard_error
    mean = example_interval.mean
    low = mean - float(np.hypot(mean - example_interval.low, seed_margin))
    high = mean + float(np.hypot(example_interval.high - mean, seed_margin))
    return Interval(mean, max(minimum, low), min(maximum, high))


def _format_difference(difference: Interval) -> str:
    mean, low, high = (format_score(value, signed=True) for value in (difference.mean, difference.low, difference.high))
    return f"{mean} ({low} to {high})"


def _classify_difference(difference: Interval) -> str:
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "no clear difference"
