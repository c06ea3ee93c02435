"""Importing MLflow and creating its default store, without side effects on the user's process."""

import importlib
import logging
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from dspy_hbbops.core.preload import submit_preload
from dspy_hbbops.tracking import mlflow_internals
from dspy_hbbops.tracking.tracking_uri import resolve_tracking_uri

# Alembic keeps the running migration in a global variable.
_migration_lock = threading.Lock()


def import_mlflow() -> ModuleType:
    """Return MLflow, after the preload thread has imported it if necessary."""
    return mlflow_internals.get_imported_mlflow() or submit_preload(_import_with_loggers_preserved).result()


def load_tracking_uri(known_uri: str) -> str:
    """Import MLflow, and return `known_uri` or else the configured URI."""
    mlflow = import_mlflow()
    return known_uri or mlflow.get_tracking_uri()


@contextmanager
def open_client(redacted_uri: str | None) -> Iterator[Any]:
    """Yield an `MlflowClient` in the caller's thread, for a run's store or by default for the configured one."""
    tracking_uri = resolve_tracking_uri(redacted_uri, import_mlflow().get_tracking_uri())
    create_sqlite_store(tracking_uri)
    with create_client(tracking_uri) as client:
        yield client


@contextmanager
def create_client(tracking_uri: str) -> Iterator[Any]:
    """Yield an `MlflowClient` that sends no telemetry. MLflow caches the store, so only the first client is slow."""
    mlflow = import_mlflow()
    with mlflow_internals.suppress_telemetry():
        with mute_migration_logs():
            client = mlflow.MlflowClient(tracking_uri)
        yield client


def create_sqlite_store(tracking_uri: str) -> None:
    """Create a missing SQLite store atomically: an exit during MLflow's own migrations would leave it unusable."""
    match = re.fullmatch(r"sqlite:///([^?%:]+)", tracking_uri)
    if match is None:
        return
    path = Path(match[1])
    with _migration_lock, mute_migration_logs():
        if path.exists():
            return
        content = mlflow_internals.build_empty_store()
        temporary_path = path.with_name(f".{path.name}-{uuid.uuid4().hex}")
        # If another process was faster, or the file system has no hard links, MLflow opens or creates the store.
        with suppress(OSError):
            try:
                temporary_path.write_bytes(content)
                path.hardlink_to(temporary_path)
            finally:
                temporary_path.unlink()


def _import_with_loggers_preserved() -> ModuleType:
    loggers = [logging.getLogger(name) for name in mlflow_internals.RECONFIGURED_LOGGERS]
    mlflow_logger = logging.getLogger("mlflow")
    if mlflow_logger.level or mlflow_logger.handlers:
        loggers.append(mlflow_logger)
    settings = [(logger, logger.level, logger.handlers, logger.propagate) for logger in loggers]
    try:
        return importlib.import_module("mlflow")
    finally:
        for logger, level, handlers, propagate in settings:
            logger.setLevel(level)
            logger.handlers = handlers
            logger.propagate = propagate


@contextmanager
def mute_migration_logs() -> Iterator[None]:
    """Drop the INFO records that opening or creating a store emits in this thread."""
    thread_id = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread_id or record.levelno > logging.INFO

    loggers = [logging.getLogger(name) for name in mlflow_internals.MIGRATION_LOGGERS]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)
