"""The calls of an `MlflowClient`. They take and return plain data, so that a child process can make them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

from dspy_hbbops.core.text import redact_json
from dspy_hbbops.tracking import mlflow_internals
from dspy_hbbops.tracking.startup import create_client

T = TypeVar("T")


class MetricPoint(NamedTuple):
    key: str
    value: float
    step: int
    timestamp: float


class DatasetSummary(NamedTuple):
    name: str
    digest: str
    profile: str


class StoredRun(NamedTuple):
    """What a run already holds. `metrics` and `last_steps` describe the last point of each series."""

    run_id: str
    params: Mapping[str, str] = {}
    metrics: Mapping[str, float] = {}
    last_steps: Mapping[str, int] = {}
    tags: Mapping[str, str] = {}


def run_request(tracking_uri: str, request: Callable[..., T], arguments: Sequence[Any]) -> T:
    with create_client(tracking_uri) as client:
        return request(client, *arguments)


def open_store(client: Any) -> None:
    """Creating the client opens a database."""


def find_experiment_id(client: Any, parent_run_id: str | None) -> str:
    if parent_run_id:
        return client.get_run(parent_run_id).info.experiment_id
    return mlflow_internals.resolve_experiment_id()


def create_run(
    client: Any, experiment_id: str, name: str, start_time: float, parent_run_id: str | None, secrets: Collection[str]
) -> str:
    parent_tags = {mlflow_internals.PARENT_RUN_TAG: parent_run_id} if parent_run_id else {}
    tags = redact_json(mlflow_internals.add_context_tags(parent_tags), secrets)
    return client.create_run(experiment_id, start_time=int(1000 * start_time), tags=tags, run_name=name).info.run_id


def find_run(client: Any, run_id: str) -> StoredRun | None:
    """Return None if the run was deleted or is in another store."""
    from mlflow import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    if run.info.lifecycle_stage != "active":
        return None
    last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
    return StoredRun(run_id, run.data.params, run.data.metrics, last_steps, run.data.tags)


def log_metrics(client: Any, run_id: str, points: Sequence[MetricPoint]) -> None:
    from mlflow.entities import Metric

    metrics = [Metric(point.key, point.value, int(1000 * point.timestamp), point.step) for point in points]
    client.log_batch(run_id, metrics, synchronous=True)


def log_params(client: Any, run_id: str, params: Mapping[str, str]) -> None:
    from mlflow.entities import Param

    client.log_batch(run_id, params=[Param(*item) for item in params.items()], synchronous=True)


def set_tags(client: Any, run_id: str, tags: Mapping[str, str]) -> None:
    from mlflow.entities import RunTag

    client.log_batch(run_id, tags=[RunTag(*item) for item in tags.items()], synchronous=True)


def log_datasets(client: Any, run_id: str, datasets: Sequence[DatasetSummary]) -> None:
    from mlflow import MlflowException
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = [
        DatasetInput(
            Dataset(name, digest, source_type="code", source="{}", profile=profile),
            [InputTag(mlflow_internals.DATASET_CONTEXT_TAG, name)],
        )
        for name, digest, profile in datasets
    ]
    try:
        client.log_inputs(run_id, inputs)
    except MlflowException:
        # Two runs that register one dataset at once collide. On the retry it exists.
        client.log_inputs(run_id, inputs)


def log_files(client: Any, run_id: str, files: Mapping[str, str | bytes]) -> None:
    with TemporaryDirectory() as directory:
        for relative_path, content in files.items():
            path = Path(directory, relative_path)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        client.log_artifacts(run_id, directory)
