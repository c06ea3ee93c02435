import contextlib
import os
import shutil

# Set before MLflow and DSPy load, so that no test reaches beyond this machine and the model hub.
os.environ.update(
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_DISABLE_TELEMETRY="true",
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    TOKENIZERS_PARALLELISM="false",
)

import dspy
import pytest
from hypothesis import settings

from tests.support.waiting import WAIT_SECONDS, wait_for_preloads

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# A loaded machine can exceed these, so only a test that sets one of them may see it expire.
PRODUCT_TIMEOUTS = (
    "runtime.worker_pool.JOB_GRACE_SECONDS",
    "runtime.worker_pool.REPLY_GRACE_SECONDS",
    "teleprompt.candidates.retrieval_embedding.ENCODER_TIMEOUT_SECONDS",
    "tracking.connection.REQUEST_TIMEOUT_SECONDS",
    "tracking.connection.TRANSFER_TIMEOUT_SECONDS",
    "tracking.run.INTERRUPT_TIMEOUT_SECONDS",
    "tracking.run.WAIT_TIMEOUT_SECONDS",
)


@pytest.fixture(autouse=True, scope="session")
def extend_timeouts():
    with pytest.MonkeyPatch.context() as patch:
        for name in PRODUCT_TIMEOUTS:
            patch.setattr(f"dspy_hbbops.{name}", WAIT_SECONDS)
        yield


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Each test works in an empty directory, with DSPy's cache off and no import of an earlier test running."""
    wait_for_preloads()
    monkeypatch.chdir(tmp_path)
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)


@pytest.fixture
def remove_retry_delays(monkeypatch):
    monkeypatch.setattr("dspy_hbbops.runtime.confirmation.FIRST_RETRY_DELAY_SECONDS", 1e-4)
    monkeypatch.setattr("dspy_hbbops.runtime.service_health.MAX_OUTAGE_DELAY_SECONDS", 1e-4)


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    import mlflow

    directory = tmp_path_factory.mktemp("mlflow")
    with contextlib.chdir(directory):
        mlflow.MlflowClient(f"sqlite:///{directory}/empty.db")
    return directory / "empty.db"


@pytest.fixture
def track_to(monkeypatch):
    """Point MLflow at a URI for this test only."""
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.setenv(name, "restored afterwards, even if the test sets it")
        monkeypatch.delenv(name)
    return lambda uri: monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)


@pytest.fixture
def client(empty_store, tmp_path, track_to):
    import mlflow

    track_to(f"sqlite:///{shutil.copy(empty_store, tmp_path / 'store.db')}")
    return mlflow.MlflowClient()
