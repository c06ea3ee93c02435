"""The keys and values of an MLflow run's metrics."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import RungScored, Step
from dspy_hbbops.reporting.levels import group_steps_by_level
from dspy_hbbops.reporting.run_report import RunReport

LEVEL_KEY = re.compile(r"fidelity_(\d+)_examples/")


class SeriesValue(NamedTuple):
    key: str
    value: float
    metric_calls: int


class FidelitySeries:
    """Converts rungs to one pair of series for each fidelity level.

    Args:
        stored_metrics: The last value of each metric that a resumed run already has in MLflow.
    """

    def __init__(self, stored_metrics: Mapping[str, float]) -> None:
        self._stored_metrics = stored_metrics
        # A resumed run keeps its keys, even if its highest level now has more digits.
        stored_widths = [len(match[1]) for key in stored_metrics if (match := LEVEL_KEY.match(key))]
        self._level_width = min(stored_widths, default=None)
        self._converted_steps: set[tuple[Candidate, int]] = set()
        self._best_scores: dict[int, float] = {}
        self._last_calls: dict[int, int] = {}

    def set_max_level(self, max_level: int) -> None:
        self._level_width = self._level_width or len(str(max_level))

    def format_level_key(self, level: int, name: str) -> str:
        """The UI groups charts by what precedes the slash, and sorts the groups as text."""
        return f"fidelity_{level:0{self._level_width or 1}}_examples/{name}"

    def convert_rung(self, rung: RungScored) -> Iterator[SeriesValue]:
        if rung.estimate is not None:
            yield SeriesValue("best_so_far/estimated_score", rung.estimate, rung.metric_calls)
        yield from self._convert_steps(rung.steps, rung.metric_calls)

    def convert_missing_steps(self, steps: Sequence[Step]) -> Iterator[SeriesValue]:
        """Convert the steps that no rung reported, such as those of an earlier start with mlflow=False."""
        missing_steps = (
            step for step in steps if self.format_level_key(step.level, "score") not in self._stored_metrics
        )
        for metric_calls, rung_steps in itertools.groupby(missing_steps, lambda step: step.metric_calls):
            yield from self._convert_steps(list(rung_steps), metric_calls)

    def count_level_candidates(self, steps: Sequence[Step]) -> dict[str, float]:
        counts: dict[str, float] = {}
        for level, entries in group_steps_by_level(steps).items():
            counts[self.format_level_key(level, "candidates")] = len(entries)
            counts[self.format_level_key(level, "promoted")] = sum(entry.is_promoted for entry in entries)
        return counts

    def _convert_steps(self, steps: Sequence[Step], metric_calls: int) -> Iterator[SeriesValue]:
        new_steps = [step for step in steps if (step.candidate, step.level) not in self._converted_steps]
        # A chart shows one value for each x, so the candidates of a rung take its last call counts, one each.
        for calls, step in enumerate(new_steps, start=metric_calls - len(new_steps) + 1):
            level = step.level
            self._converted_steps.add((step.candidate, level))
            # Under new limits a resumed run replays nothing, so its best score so far is the one in MLflow.
            stored_best = self._stored_metrics.get(self.format_level_key(level, "best_score"), step.mean)
            self._best_scores[level] = max(step.mean, self._best_scores.get(level, stored_best))
            self._last_calls[level] = max(calls, self._last_calls.get(level, 0) + 1)
            yield SeriesValue(self.format_level_key(level, "score"), step.mean, self._last_calls[level])
        for level in {step.level for step in new_steps}:
            key = self.format_level_key(level, "best_score")
            yield SeriesValue(key, self._best_scores[level], self._last_calls[level])


def build_totals(report: RunReport) -> dict[str, float]:
    """Return the metrics that have one value for a run. Unknown values are left out."""
    usage = report.usage
    totals: dict[str, float | None] = {
        "metric_calls": report.metric_calls,
        "reflection_calls": report.reflection_calls,
        "lm_calls": usage.lm_calls,
        "tokens": usage.tokens,
        "cached_tokens": usage.cached_tokens,
        "cost": usage.known_cost,
        "seconds": report.seconds,
        "failures": sum(count for count, _ in report.failures),
        "pool_size": report.state.space.size,
        "prompts_tried": len(report.evaluated_candidates),
    }
    if input_tokens := report.input_tokens:
        name = "input_tokens_per_call" if input_tokens.is_measured else "estimated_input_tokens_per_call"
        totals[name] = input_tokens.winner
        totals[f"{name}_original"] = input_tokens.original
    if measured := report.measured:
        totals["validation_score"] = measured.mean
        totals["validation_score_examples"] = measured.examples
    if dataset_score := report.dataset_score:
        totals["validation_dataset_score"] = dataset_score.mean
    if retrieval := report.retrieval:
        totals |= {f"retrieval_gain_{name}": value for name, value in asdict(retrieval.comparison.difference).items()}
    if test := report.test:
        totals |= {"test_score": test.winner, "test_score_original": test.original}
        totals |= {f"test_gain_{name}": value for name, value in asdict(test.difference).items()}
        totals |= {"test_examples": test.examples, "test_calls": report.test_calls}
    return {key: value for key, value in totals.items() if value is not None}
