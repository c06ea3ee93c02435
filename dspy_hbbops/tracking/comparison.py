"""A comparison of optimizers in MLflow: one parent run, and a child run for each optimizer and seed."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from dspy_hbbops.core.secrets import iter_secrets
from dspy_hbbops.reporting.html_report import render_png
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.tracking.artifacts import upload_program, upload_tables
from dspy_hbbops.tracking.connection import TRANSFER_TIMEOUT_SECONDS, WAIT_TIMEOUT_SECONDS, Connection
from dspy_hbbops.tracking.report_files import format_table
from dspy_hbbops.tracking.run_writer import RunWriter
from dspy_hbbops.tracking.store_requests import MetricPoint, StoredRun
from dspy_hbbops.tracking.tracking_uri import redact_uri

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CURVE_METRIC = "best_validation_score"


@dataclass(frozen=True)
class ChildRun:
    """One optimizer with one seed.

    Attributes:
        curve: Metric calls, and the validation score of the best program so far.
        program_state: The returned program as JSON data.
        report: The report of our own optimizer. `metrics` replace its totals of the same name.
    """

    name: str
    params: Mapping[str, Any]
    metrics: Mapping[str, float]
    curve: Sequence[tuple[int, float]]
    program_state: Any = None
    report: RunReport | None = None


def log_comparison(
    name: str,
    params: Mapping[str, Any],
    runs: Sequence[ChildRun],
    table: "pd.DataFrame",
    figure: "Figure",
    metrics: Mapping[str, float] | None = None,
    verdict: str = "",
    secrets: frozenset[str] = frozenset(),
) -> tuple[str, str] | None:
    """Return the parent run's ID and the tracking URI, or None after one warning if MLflow fails."""
    logged_run_ids: list[str] = []
    # Rendered here, so that the caller's figure is not in use after an abandoned wait.
    image = render_png(figure)
    # The UI's table view drops the index.
    has_default_index = table.index.dtype.kind == "i" and table.index.name is None
    flat_table = table if has_default_index else table.reset_index()

    def log_runs() -> None:
        with _open_run(connection, name, parent_run_id=None) as parent_run_id:
            connection.log_params(parent_run_id, params)
            connection.log_metrics(parent_run_id, _create_points(metrics or {}))
            safe_table = flat_table.map(lambda value: connection.format_value(value) if type(value) is str else value)
            upload_tables(connection, parent_run_id, {"comparison.json": format_table(safe_table)})
            connection.upload_files(parent_run_id, {"comparison.png": image})
            child_run_ids = [_log_child_run(connection, parent_run_id, run) for run in runs]
            text = f"{verdict}\n\n{safe_table.to_string(index=False, float_format='{:.4g}'.format)}".lstrip("\n")
            links = _format_links(connection, child_run_ids, has_curves=any(run.curve for run in runs))
            connection.set_description(parent_run_id, text, markdown=links)
        logged_run_ids.append(parent_run_id)

    param_secrets = itertools.chain(iter_secrets(params), *(iter_secrets(run.params) for run in runs))
    connection = Connection(log_runs, secrets.union(param_secrets))
    connection.start()
    connection.wait(WAIT_TIMEOUT_SECONDS + TRANSFER_TIMEOUT_SECONDS * len(runs))
    return (logged_run_ids[0], redact_uri(connection.tracking_uri)) if logged_run_ids else None


@contextmanager
def _open_run(connection: Connection, name: str, parent_run_id: str | None) -> Iterator[str]:
    run_id = connection.create_run(name, parent_run_id)
    status = "FAILED"
    try:
        yield run_id
        status = "FINISHED"
    finally:
        connection.set_status(run_id, status)


def _log_child_run(connection: Connection, parent_run_id: str, run: ChildRun) -> str:
    with _open_run(connection, run.name, parent_run_id) as run_id:
        connection.log_params(run_id, run.params)
        timestamp = time.time()
        curve_points = [MetricPoint(CURVE_METRIC, score, calls, timestamp) for calls, score in dict(run.curve).items()]
        connection.log_metrics(run_id, curve_points)
        if run.program_state is not None:
            upload_program(connection, run_id, run.program_state)
        if run.report is None:
            connection.log_metrics(run_id, _create_points(run.metrics))
        else:
            _log_search(connection, run_id, run.report, run.metrics)
    return run_id


def _log_search(connection: Connection, run_id: str, report: RunReport, metrics: Mapping[str, float]) -> None:
    writer = RunWriter(connection, StoredRun(run_id))
    writer.series.set_max_level(report.max_level)
    for rung in report.state.rungs:
        writer.add_rung(rung, time.time())
    writer.log_totals(report, overrides={point.key: point.value for point in _create_points(metrics)})
    writer.log_summary(report)
    with connection.suppress_errors():
        writer.log_report(report)


def _create_points(metrics: Mapping[str, float | None]) -> list[MetricPoint]:
    timestamp = time.time()
    return [MetricPoint(key, value, 0, timestamp) for key, value in metrics.items() if value is not None]


def _format_links(connection: Connection, run_ids: Sequence[str], has_curves: bool) -> str:
    """The run list hides children until they are expanded and selected one by one."""
    view = {
        "runs": run_ids,
        "experiments": [connection.experiment_id],
        "metric": CURVE_METRIC,
        "plot_metric_keys": [CURVE_METRIC],
    }
    query = urlencode({name: json.dumps(value) for name, value in view.items()}, quote_via=quote)
    links = [f"[Runs, side by side](#/compare-runs?{query})"]
    if has_curves:
        links.append(f"[Curves, overlaid](#/metric?{query}&x_axis=step)")
    return " | ".join(links)
