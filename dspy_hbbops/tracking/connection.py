"""MLflow behind a background thread, so that it can neither delay nor end a run."""

import contextvars
import logging
import math
import os
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from dspy_hbbops.core.child_process import ChildProcess
from dspy_hbbops.core.secrets import get_environment_secrets, redact_text
from dspy_hbbops.core.text import sanitize_text
from dspy_hbbops.runtime.failures import format_error
from dspy_hbbops.tracking import mlflow_internals, store_requests
from dspy_hbbops.tracking.startup import create_sqlite_store, load_tracking_uri
from dspy_hbbops.tracking.store_requests import MetricPoint
from dspy_hbbops.tracking.tracking_uri import get_uri_secrets, redact_uri, remove_user_info

logger = logging.getLogger(__name__)

T = TypeVar("T")

THREAD_NAME = "dspy-hbbops-mlflow"
# MLflow retries an unreachable server for minutes, so `Connection.wait` abandons a request that is older than this.
REQUEST_TIMEOUT_SECONDS = 10.0
TRANSFER_TIMEOUT_SECONDS = 30.0
# A very short search also waits for the imports and for a new store.
WAIT_TIMEOUT_SECONDS = 90.0
POLL_INTERVAL_SECONDS = 0.05
# MLflow's limits.
MAX_METRICS_PER_BATCH = 1_000
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 5_000


# A child process serves one connection at a time, and keeps its imports for the next.
_idle_processes: list[ChildProcess] = []


class Connection:
    """Create it in the caller's thread, which has the active run. `task` runs in another once MLflow is imported.

    Attributes:
        secrets: The credentials that are redacted from everything that is logged.
        is_abandoned: Whether the caller has stopped waiting for `task`.
        has_warned: Whether anything has failed. Only the first failure is logged.
    """

    def __init__(self, task: Callable[[], None], secrets: Iterable[str]) -> None:
        self.tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        self.experiment_id: str | None = None
        self.secrets = get_environment_secrets().union(secrets)
        self.is_abandoned = False
        self.has_warned = False
        self._parent_run_id = os.environ.get("MLFLOW_RUN_ID")
        self._process: ChildProcess | None = None
        self._start_time = time.time()
        self._request_deadline = math.inf
        # A daemon, so that an unreachable server cannot keep the process alive.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run_task, task), name=THREAD_NAME, daemon=True
        )

    def start(self) -> None:
        with self.suppress_errors():
            # Until MLflow is imported, only the environment can configure it.
            if mlflow := mlflow_internals.get_imported_mlflow():
                self.tracking_uri = mlflow.get_tracking_uri()
                self.experiment_id = mlflow_internals.get_active_experiment_id()
                if active_run := mlflow.active_run():
                    self._parent_run_id = active_run.info.run_id
            self._thread.start()

    def wait(self, timeout_seconds: float) -> None:
        """Wait for the task until `timeout_seconds` have passed or its current request has timed out."""
        deadline = time.monotonic() + timeout_seconds
        try:
            while self._thread.is_alive() and time.monotonic() < min(deadline, self._request_deadline):
                self._thread.join(POLL_INTERVAL_SECONDS)
        finally:
            self.is_abandoned = self._thread.is_alive()
        if self.is_abandoned:
            self.warn_once("it did not finish in time")

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Turn an exception in this block into a warning."""
        try:
            yield
        except Exception as error:
            self.warn_once(format_error(error, self.secrets))

    def call_function(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` in the process that imports MLflow."""
        return self._process.call_function(function, *arguments) if self._process else function(*arguments)

    def send_request(self, request: Callable[..., T], *arguments: Any, timeout_seconds: float | None = None) -> T:
        """Call `request` with an `MlflowClient` and `arguments`, under a deadline that `wait` observes."""
        self._request_deadline = time.monotonic() + (timeout_seconds or REQUEST_TIMEOUT_SECONDS)
        try:
            return self.call_function(store_requests.run_request, self.tracking_uri, request, arguments)
        finally:
            self._request_deadline = math.inf

    def create_run(self, name: str, parent_run_id: str | None = None) -> str:
        """Create a run under `parent_run_id`, or under the caller's active run, and return its ID."""
        parent_run_id = parent_run_id or self._parent_run_id
        if parent_run_id or not self.experiment_id:
            self.experiment_id = self.send_request(store_requests.find_experiment_id, parent_run_id)
        run_name = self.format_value(name)
        return self.send_request(
            store_requests.create_run, self.experiment_id, run_name, self._start_time, parent_run_id, self.secrets
        )

    def log_metrics(self, run_id: str, points: Sequence[MetricPoint]) -> None:
        keys = {key: self.format_key(key) for key in {point.key for point in points}}
        points = [MetricPoint(keys[key], float(value), int(step), timestamp) for key, value, step, timestamp in points]
        for start in range(0, len(points), MAX_METRICS_PER_BATCH):
            self.send_request(store_requests.log_metrics, run_id, points[start : start + MAX_METRICS_PER_BATCH])

    def log_params(self, run_id: str, params: Mapping[str, Any]) -> None:
        self.send_request(store_requests.log_params, run_id, self.format_items(params))

    def set_tags(self, run_id: str, tags: Mapping[str, Any]) -> None:
        self.send_request(store_requests.set_tags, run_id, self.format_items(tags))

    def upload_files(self, run_id: str, files: Mapping[str, str | bytes]) -> None:
        """Upload contents that are already redacted, by relative path."""
        self.send_request(store_requests.log_files, run_id, files, timeout_seconds=TRANSFER_TIMEOUT_SECONDS)

    def set_description(self, run_id: str, text: str, markdown: str = "") -> None:
        """Indent `text` as a Markdown code block, so that users' text is not rendered as markup."""
        code_block = textwrap.indent(text, "    ")
        self.set_tags(run_id, {mlflow_internals.DESCRIPTION_TAG: f"{markdown}\n\n{code_block}"})

    def set_status(self, run_id: str, status: str) -> None:
        self.send_request(mlflow_internals.set_run_status, run_id, status)

    def format_items(self, items: Mapping[str, Any]) -> dict[str, str]:
        return {self.format_key(name): self.format_value(value) for name, value in items.items()}

    def format_key(self, name: str) -> str:
        """MLflow refuses most punctuation in a key, and any key that is not a normalized relative path."""
        parts = re.sub(r"[^\w./ -]", "_", redact_text(name, self.secrets))[:MAX_KEY_LENGTH].split("/")
        return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:MAX_KEY_LENGTH]

    def format_value(self, value: Any) -> str:
        return sanitize_text(str(value), self.secrets, MAX_VALUE_LENGTH)

    def warn_once(self, reason: str) -> None:
        if self.has_warned:
            return
        self.has_warned = True
        logger.warning(
            "Logging to MLflow (%s) is incomplete: %s. The result is not affected.",
            redact_uri(self.tracking_uri) or "the default store",
            sanitize_text(remove_user_info(reason), self.secrets),
        )

    def _run_task(self, task: Callable[[], None]) -> None:
        with self.suppress_errors(), self._acquire_process():
            self.tracking_uri = self.call_function(load_tracking_uri, self.tracking_uri)
            self.secrets |= get_uri_secrets(self.tracking_uri)
            if self.is_abandoned:
                return
            self.call_function(create_sqlite_store, self.tracking_uri)
            self.send_request(store_requests.open_store, timeout_seconds=TRANSFER_TIMEOUT_SECONDS)
            if not self.is_abandoned:
                task()

    @contextmanager
    def _acquire_process(self) -> Iterator[None]:
        """Only a SQLite store goes to a child process: a server may need this one's TLS or credential settings."""
        is_sqlite = not self.tracking_uri or self.tracking_uri.startswith("sqlite:")
        if not is_sqlite or "mlflow" in sys.modules:
            yield
            return
        try:
            self._process = _idle_processes.pop()
        except IndexError:
            self._process = ChildProcess()
        try:
            yield
        finally:
            _idle_processes.append(self._process)
