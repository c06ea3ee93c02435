"""Handing a comparison to the MLflow tracker."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from dspy_hbbops.benchmark.comparison.optimizer_names import HBBOPS
from dspy_hbbops.benchmark.comparison.report import Comparison
from dspy_hbbops.core.errors import HbBoPsError
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.result import load_result
from dspy_hbbops.tracking.comparison import ChildRun, log_comparison

logger = logging.getLogger(__name__)


def log_to_mlflow(
    comparison: Comparison, program_name: str, run_directories: Mapping[int, Path], secrets: frozenset[str]
) -> None:
    """Log the runs, and set the comparison's MLflow run id. `run_directories` has HbBoPs's journals by seed."""
    metric_rows = comparison.by_seed.drop(columns=["optimizer", "seed"]).iterrows()
    children = [
        ChildRun(
            name=f"{program_name} {run.optimizer} seed={run.seed}",
            params={"program": program_name, "optimizer": run.optimizer, "seed": run.seed},
            metrics=metrics.dropna().to_dict(),
            curve=run.run.curve,
            program_state=json.loads(run.program_path.read_bytes()),
            report=_load_report(run_directories[run.seed]) if run.optimizer == HBBOPS else None,
        )
        for run, (_, metrics) in zip(comparison.runs, metric_rows, strict=True)
    ]
    table = comparison.table
    logged_run = log_comparison(
        name=f"{program_name} comparison: {', '.join(table.index)}",
        params={"program": program_name, **comparison.settings},
        runs=children,
        table=table.round(4),
        figure=comparison.plot(),
        metrics=_get_summary_metrics(comparison),
        verdict=comparison.verdict,
        secrets=secrets,
    )
    if logged_run is not None:
        comparison.mlflow_run_id, comparison.mlflow_uri = logged_run


def _get_summary_metrics(comparison: Comparison) -> dict[str, float]:
    table = comparison.table
    metrics = {"best_test_score": table["test_score"].max()}
    for name, row in table.iterrows():
        metrics |= {f"{name}/{column}": value for column, value in row.dropna().items()}
        if name != HBBOPS:
            metrics[f"{HBBOPS}_minus_{name}"] = comparison.difference(name).mean
    return metrics


def _load_report(run_directory: Path) -> RunReport | None:
    try:
        return load_result(run_directory).report
    except HbBoPsError as error:
        logger.warning("The MLflow run of %s will have no report: %s", run_directory, error)
        return None
