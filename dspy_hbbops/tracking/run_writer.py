"""What a search logs to its MLflow run, in a compile and in a comparison alike."""

import dataclasses
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dspy_hbbops.core.events import RungScored
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.reporting.summary import build_summary_rows, format_rows
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.tracking import artifacts, store_requests
from dspy_hbbops.tracking.connection import Connection
from dspy_hbbops.tracking.metrics import FidelitySeries, SeriesValue, build_totals
from dspy_hbbops.tracking.report_files import load_renderers
from dspy_hbbops.tracking.store_requests import DatasetSummary, MetricPoint, StoredRun

REPORT_DIGEST_TAG = "report_digest"


class RunWriter:
    """Use it in the connection's thread. What `stored_run` holds is not logged again."""

    def __init__(self, connection: Connection, stored_run: StoredRun) -> None:
        self.run_id = stored_run.run_id
        self.series = FidelitySeries(stored_run.metrics)
        self._connection = connection
        self._stored_params = stored_run.params
        self._stored_report_digest = stored_run.tags.get(REPORT_DIGEST_TAG)
        self._last_steps = dict(stored_run.last_steps)
        self._pending_points: list[MetricPoint] = []

    def log_params(self, params: Mapping[str, Any]) -> None:
        """A param cannot change, so a resumed run's new value goes in a tag."""
        connection = self._connection
        stored_params = self._stored_params
        values = connection.format_items(params)
        connection.log_params(self.run_id, {key: value for key, value in values.items() if key not in stored_params})
        changed_values = {key: value for key, value in values.items() if stored_params.get(key, value) != value}
        if changed_values:
            connection.set_tags(self.run_id, {f"resumed.{key}": value for key, value in changed_values.items()})

    def log_datasets(self, datasets: Mapping[str, Sequence[Any]]) -> None:
        summaries = [
            DatasetSummary(name, compute_digest(list(rows))[-8:], json.dumps({"num_rows": len(rows)}))
            for name, rows in datasets.items()
            if len(rows)
        ]
        self._connection.send_request(store_requests.log_datasets, self.run_id, summaries)

    def add_rung(self, rung: RungScored, timestamp: float) -> None:
        self._add_values(self.series.convert_rung(rung), timestamp)

    def flush_metrics(self) -> None:
        """Points that fail are sent again by the next call. MLflow ignores exact repeats."""
        self._connection.log_metrics(self.run_id, self._pending_points)
        self._pending_points = []

    def log_totals(self, report: RunReport, overrides: Mapping[str, float] | None = None) -> None:
        timestamp = time.time()
        steps = report.state.steps
        self.series.set_max_level(report.max_level)
        self._add_values(self.series.convert_missing_steps(steps), timestamp)
        totals = {**build_totals(report), **self.series.count_level_candidates(steps), **(overrides or {})}
        # A total has one point for each start of the run, and MLflow shows the last.
        start_index = self._last_steps.get("seconds", -1) + 1
        self._pending_points += [MetricPoint(key, value, start_index, timestamp) for key, value in totals.items()]
        self.flush_metrics()

    def log_summary(self, report: RunReport) -> None:
        report = self._add_secrets(report)
        with self._connection.suppress_errors():
            self._connection.set_description(self.run_id, format_rows(build_summary_rows(report), report.secrets))
        with self._connection.suppress_errors():
            artifacts.upload_result(self._connection, self.run_id, report)

    def log_report(self, report: RunReport) -> None:
        """Drawing is most of the time that reopening a finished run takes, so an unchanged report is skipped."""
        digest = compute_digest({**report.to_dict(), "seconds": None})
        if digest == self._stored_report_digest:
            return
        self._connection.call_function(load_renderers)
        if not self._connection.is_abandoned:
            artifacts.upload_report(self._connection, self.run_id, self._add_secrets(report))
            self._connection.set_tags(self.run_id, {REPORT_DIGEST_TAG: digest})

    def _add_secrets(self, report: RunReport) -> RunReport:
        return dataclasses.replace(report, secrets=report.secrets | self._connection.secrets)

    def _add_values(self, values: Iterable[SeriesValue], timestamp: float) -> None:
        for key, value, metric_calls in values:
            if metric_calls > self._last_steps.get(key, -1):
                self._last_steps[key] = metric_calls
                self._pending_points.append(MetricPoint(key, value, metric_calls, timestamp))
