"""One search as one MLflow run. The search only queues its events, and the connection's thread logs them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dspy_hbbops.core.events import Event, RungScored, SearchStarted
from dspy_hbbops.core.secrets import iter_secrets
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.tracking import store_requests
from dspy_hbbops.tracking.artifacts import upload_program
from dspy_hbbops.tracking.connection import WAIT_TIMEOUT_SECONDS, Connection
from dspy_hbbops.tracking.report_files import preload_renderers
from dspy_hbbops.tracking.run_writer import RunWriter
from dspy_hbbops.tracking.tracking_uri import redact_uri

FLUSH_INTERVAL_SECONDS = 2.0
INTERRUPT_TIMEOUT_SECONDS = 3.0
# The pool grows during a search, so its size is a metric. A param cannot change.
METRIC_SETTINGS = ("pool_size",)


class RunEnd(NamedTuple):
    report: RunReport
    status: str
    program_state: Any


class MlflowRun:
    """A callback that creates the run, or continues the one that `metadata` names."""

    def __init__(
        self,
        metadata: RunMetadata,
        params: Mapping[str, Any],
        datasets: Mapping[str, Sequence[Any]],
        secrets: frozenset[str] = frozenset(),
        run_name: str = RunReport.run_name,
    ) -> None:
        self.run_id: str | None = None
        self._metadata = metadata
        self._params = dict(params)
        self._datasets = datasets
        self._run_name = run_name
        self._events: deque[tuple[SearchStarted | RungScored, float]] = deque()
        self._has_ended = threading.Event()
        self._end: RunEnd | None = None
        self._connection = Connection(self._log_run, secrets.union(iter_secrets(params)))
        self._connection.start()

    def __call__(self, event: Event) -> None:
        if isinstance(event, SearchStarted | RungScored):
            self._events.append((event, time.time()))

    @property
    def tracking_uri(self) -> str | None:
        return redact_uri(self._connection.tracking_uri) if self.run_id else None

    def finish(self, report: RunReport, status: str, get_program_state: Callable[[], Any] | None) -> None:
        """Log the report and wait for MLflow. `status` is FINISHED, KILLED or FAILED."""
        try:
            program_state = None
            with self._connection.suppress_errors():
                program_state = get_program_state and get_program_state()
            self._end = RunEnd(report, status, program_state)
        finally:
            self._has_ended.set()
        self._connection.wait(INTERRUPT_TIMEOUT_SECONDS if status == "KILLED" else WAIT_TIMEOUT_SECONDS)

    def _log_run(self) -> None:
        connection = self._connection
        writer = self._open_run()
        with connection.suppress_errors():
            writer.log_params(self._params)
        with connection.suppress_errors():
            self._flush_events(writer)
        with connection.suppress_errors():
            writer.log_datasets(self._datasets)
        connection.call_function(preload_renderers)
        while not self._has_ended.wait(FLUSH_INTERVAL_SECONDS):
            with connection.suppress_errors():
                self._flush_events(writer)
        if self._end is None:
            return
        # The report comes last, so that a timeout or a failed plot cannot lose the rest.
        self._close_run(writer, self._end)
        if not connection.is_abandoned:
            writer.log_report(self._end.report)

    def _open_run(self) -> RunWriter:
        connection = self._connection
        stored_run_id = self._metadata.mlflow_run_id
        if stored_run_id and (stored_run := connection.send_request(store_requests.find_run, stored_run_id)):
            self.run_id = stored_run_id
            connection.set_status(stored_run_id, "RUNNING")
            return RunWriter(connection, stored_run)
        self.run_id = connection.create_run(self._run_name)
        with connection.suppress_errors():
            self._metadata.mlflow_run_id = self.run_id
        return RunWriter(connection, store_requests.StoredRun(self.run_id))

    def _flush_events(self, writer: RunWriter) -> None:
        self._convert_events(writer)
        writer.flush_metrics()

    def _convert_events(self, writer: RunWriter) -> None:
        while self._events:
            event, timestamp = self._events.popleft()
            if isinstance(event, RungScored):
                writer.add_rung(event, timestamp)
                continue
            settings = event.settings
            writer.series.set_max_level(max([settings["validation_examples"], *settings["fidelity_levels"]]))
            excluded_names = {*self._params, *METRIC_SETTINGS}
            new_params = {name: value for name, value in settings.items() if name not in excluded_names}
            # A search that restarts after a diverged replay sends its settings again.
            self._params |= new_params
            with self._connection.suppress_errors():
                writer.log_params(new_params)

    def _close_run(self, writer: RunWriter, end: RunEnd) -> None:
        connection = self._connection
        with connection.suppress_errors():
            self._convert_events(writer)
            writer.log_totals(end.report)
        with connection.suppress_errors():
            connection.set_status(writer.run_id, end.status)
        if end.program_state is not None:
            with connection.suppress_errors():
                upload_program(connection, writer.run_id, end.program_state)
        writer.log_summary(end.report)
