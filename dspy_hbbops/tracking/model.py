"""Logging a program as an MLflow model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.tracking.artifacts import contains_credential
from dspy_hbbops.tracking.mlflow_internals import resolve_experiment_id
from dspy_hbbops.tracking.startup import import_mlflow, open_client

PINNED_PACKAGES = ("dspy-hbbops", "dspy")


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `Result.log_model` that decide the model's content."""

    create_student: Callable[[], Any] | None
    create_lm: Callable[[], Any] | None
    code_paths: Sequence[str | Path]
    input_example: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        for name, factory in (("create_student", self.create_student), ("create_lm", self.create_lm)):
            if factory is not None and not (callable(factory) and hasattr(factory, "__name__")):
                raise InputError(f"{name} must be a function or a class, got an instance of {type(factory).__name__}.")
        if isinstance(self.code_paths, str | Path) or not all(Path(path).exists() for path in self.code_paths):
            raise InputError(f"code_paths must be a list of existing files or directories, got {self.code_paths!r}.")


@dataclass(frozen=True)
class ModelFiles:
    """The `files`, by name, from which MLflow's `loader_module` builds the model, and one example of a call."""

    loader_module: str
    files: Mapping[str, str]
    input_example: Mapping[str, Any]
    output_example: Mapping[str, Any]


def log_model(report: RunReport, name: str, model_files: ModelFiles, code_paths: Sequence[str | Path]) -> str:
    """Return the model's URI. `mlflow.pyfunc.log_model` would need an active run, and would call the LM."""
    with open_client(report.mlflow_uri) as client, TemporaryDirectory() as temporary_directory:
        from mlflow.entities import LoggedModelOutput

        model_directory = _save_model(model_files, code_paths, Path(temporary_directory))
        _check_code_files(model_directory / "code", report.get_secrets())
        run_id = report.mlflow_run_id
        experiment_id = client.get_run(run_id).info.experiment_id if run_id else resolve_experiment_id()
        model_id = client.create_logged_model(experiment_id, name=name, source_run_id=run_id).model_id
        status = "FAILED"
        try:
            _set_model_source(model_directory / "MLmodel", model_id, run_id)
            client.log_model_artifacts(model_id, str(model_directory))
            status = "READY"
        finally:
            client.finalize_logged_model(model_id, status)
        if run_id:
            client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
    return f"models:/{model_id}"


def _save_model(model_files: ModelFiles, code_paths: Sequence[str | Path], directory: Path) -> Path:
    import pandas as pd

    mlflow = import_mlflow()
    data_directory = directory / "program"
    data_directory.mkdir()
    for file_name, text in model_files.files.items():
        (data_directory / file_name).write_text(text, encoding="utf-8")
    input_example = pd.DataFrame([model_files.input_example])
    model_directory = directory / "model"
    mlflow.pyfunc.save_model(
        str(model_directory),
        loader_module=model_files.loader_module,
        data_path=str(data_directory),
        code_paths=list(map(str, code_paths)) or None,
        signature=mlflow.models.infer_signature(input_example, [model_files.output_example]),
        input_example=input_example,
        pip_requirements=[f"{package}=={version(package)}" for package in PINNED_PACKAGES],
    )
    return model_directory


def _set_model_source(path: Path, model_id: str, run_id: str | None) -> None:
    metadata = import_mlflow().models.Model.load(str(path))
    metadata.model_id = model_id
    metadata.run_id = run_id
    metadata.save(str(path))


def _check_code_files(code_directory: Path, secrets: frozenset[str]) -> None:
    for path in code_directory.rglob("*"):
        if path.is_file() and contains_credential(path.read_text(encoding="utf-8", errors="replace"), secrets):
            raise InputError(f"Cannot log the model: {path.name} in code_paths contains a credential.")
