import shutil

import pytest

from dspy_hbbops.tracking.run_writer import RunWriter
from tests.tracking.helpers import start_mlflow_server


@pytest.fixture(scope="package")
def server_url(empty_store, tmp_path_factory):
    """The URL of `mlflow ui`, which is a tracking server too."""
    directory = tmp_path_factory.mktemp("server")
    store_uri = f"sqlite:///{shutil.copy(empty_store, directory / 'store.db')}"
    with start_mlflow_server(["ui", "--backend-store-uri", store_uri], directory) as url:
        yield url


@pytest.fixture
def get_warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("dspy_hbbops")]


@pytest.fixture
def without_report(monkeypatch):
    """Drawing the plots is most of a small run's time."""
    monkeypatch.setattr(RunWriter, "log_report", lambda *_: None)
