import threading
from pathlib import Path

import mlflow
import pytest
from alembic import command
from mlflow.telemetry import client as telemetry_client
from mlflow.telemetry import track

from dspy_hbbops.core.preload import submit_preload
from dspy_hbbops.tracking.startup import create_sqlite_store
from tests.support.compiling import run_python_script
from tests.support.reports import run_search
from tests.tracking.helpers import read_artifacts

FIRST_RUN_SCRIPT = """
import io, logging, os, sys, threading
from dspy_hbbops import select_prompt
from dspy_hbbops.core.child_process import ChildProcess
from dspy_hbbops.tracking import connection, run

assert not {"mlflow", "matplotlib", "pandas", "torch"} & set(sys.modules)
os.environ.pop("MLFLOW_TRACKING_URI", None)
log = io.StringIO()
logging.basicConfig(level=logging.INFO, stream=log)
handler = logging.NullHandler()
user_logger = logging.getLogger("sqlalchemy.engine")
user_logger.setLevel(logging.ERROR)
user_logger.addHandler(handler)
connection.REQUEST_TIMEOUT_SECONDS = connection.TRANSFER_TIMEOUT_SECONDS = run.WAIT_TIMEOUT_SECONDS = 300
first_call = threading.Event()
start_process = ChildProcess._start_process

def start_process_after_first_call(child):
    assert first_call.wait(300), "The first call waited for MLflow."
    start_process(child)

ChildProcess._start_process = start_process_after_first_call

class UserValue:
    def __str__(self):
        return "a value of the script's own class"

def score(prompt, example):
    first_call.set()
    return prompt.instruction_index

result = select_prompt(["a", "b"], [[], [{"x": UserValue()}]], range(20), score, 80, original=(0, 0), mlflow=True)
print(result)
assert not {"mlflow", "matplotlib", "pandas", "torch"} & set(sys.modules)
result.register_prompt("winner")
result.plots()
assert "matplotlib.pyplot" not in sys.modules
assert (user_logger.level, user_logger.handlers, user_logger.propagate) == (logging.ERROR, [handler], True)
assert logging.getLogger("alembic").propagate
assert not log.getvalue(), log.getvalue()
"""


class RecordingTelemetryClient:
    config = None

    def __init__(self):
        self.event_names = []

    def add_record(self, record):
        self.event_names.append(record.event_name)


@pytest.mark.slow
def test_first_run_creates_default_store_and_preserves_loggers():
    output = run_python_script(FIRST_RUN_SCRIPT)
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs("0")
    files = read_artifacts(client, run.info.run_id)
    assert run.info.status == "FINISHED"
    assert run.data.tags["mlflow.source.name"] == "script.py"
    assert files["report.html"].count(b"<img") == 5
    assert b"the script's own class" in files["tables/leaderboard.json"]
    assert run.info.run_id in output
    assert uri in output
    assert sorted(path.name for path in Path().iterdir()) == ["mlflow.db", "mlruns", "script.py"]


@pytest.mark.slow
def test_interrupted_migration_leaves_no_store(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "upgrade", interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_sqlite_store("sqlite:///new.db")
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_telemetry_records_only_users_calls(client, without_report, monkeypatch):
    recorder = RecordingTelemetryClient()
    monkeypatch.setattr(track, "is_telemetry_disabled", lambda: False)
    monkeypatch.setattr(telemetry_client, "_MLFLOW_TELEMETRY_CLIENT", recorder)
    run_search(mlflow=True).register_prompt("winner")
    assert recorder.event_names == []
    client.create_run("0")
    assert recorder.event_names == ["create_run"]


def test_preload_runs_tasks_in_order_on_one_thread():
    is_released = threading.Event()
    first = submit_preload(lambda: is_released.wait() and threading.current_thread())
    failing = submit_preload(lambda: 1 / 0)
    last = submit_preload(lambda: first.done() and threading.current_thread())
    is_released.set()
    assert last.result() is first.result()
    assert isinstance(failing.exception(), ZeroDivisionError)
