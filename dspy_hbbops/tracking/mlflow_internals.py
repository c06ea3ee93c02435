"""Every use of a private or undocumented MLflow name, so that a new MLflow release is checked in one file."""

import functools
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

PARENT_RUN_TAG = "mlflow.parentRunId"
DESCRIPTION_TAG = "mlflow.note.content"
# The UI shows the artifacts that are listed in this tag as tables.
TABLES_TAG = "mlflow.loggedArtifacts"
DATASET_CONTEXT_TAG = "mlflow.data.context"
# Importing MLflow replaces the level, the handlers and `propagate` of these loggers and of its own.
RECONFIGURED_LOGGERS = ("sqlalchemy.engine", "alembic", "huey")
MIGRATION_LOGGERS = ("mlflow.store.db.utils", "alembic.runtime.migration", "alembic.runtime.plugins")

_is_telemetry_suppressed = ContextVar("is_telemetry_suppressed", default=False)


def get_imported_mlflow() -> ModuleType | None:
    """Return None if MLflow is not imported, or another thread is still importing it."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or getattr(mlflow.__spec__, "_initializing", False):
        return None
    return mlflow


def get_active_experiment_id() -> str | None:
    """Return the ID that `mlflow.set_experiment` set. It makes no request."""
    from mlflow.tracking import fluent

    return fluent._active_experiment_id


def resolve_experiment_id() -> str:
    """Return the experiment that `mlflow.start_run` would use. It may make requests."""
    from mlflow.tracking import fluent

    return fluent._get_experiment_id()


def add_context_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Add the user, the source file and the Git commit, as `mlflow.start_run` does."""
    from mlflow.tracking.context.registry import resolve_tags

    return resolve_tags(dict(tags))


def set_run_status(client: Any, run_id: str, status: str) -> None:
    """`client.set_terminated` would print the server's URL with its password, and stop the user's async logging."""
    from mlflow.entities import RunStatus

    end_time = None if status == "RUNNING" else int(1000 * time.time())
    client._tracking_client.store.update_run_info(run_id, RunStatus.from_string(status), end_time, None)


def build_empty_store() -> bytes:
    """Run MLflow's schema migrations in memory, and return the content of the SQLite file."""
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    engine = sqlalchemy.create_engine("sqlite://")
    try:
        _initialize_tables(engine)
        database: Any = engine.raw_connection().driver_connection
        return database.serialize()
    finally:
        engine.dispose()


@contextmanager
def suppress_telemetry() -> Iterator[None]:
    """Record no usage event for the MLflow calls in this block. Other threads keep the user's setting."""
    _install_telemetry_switch()
    token = _is_telemetry_suppressed.set(True)
    try:
        yield
    finally:
        _is_telemetry_suppressed.reset(token)


@functools.cache
def _install_telemetry_switch() -> None:
    # MLflow's only public switch is an environment variable, which would apply to the whole process.
    from mlflow.telemetry import track

    get_client = track.get_telemetry_client
    track.get_telemetry_client = lambda: None if _is_telemetry_suppressed.get() else get_client()
