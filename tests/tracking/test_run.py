import itertools
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import mlflow
import pytest

from dspy_hbbops.core.events import RungScored
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.tracking import connection, report_files
from dspy_hbbops.tracking import run as run_module
from tests.support.reports import build_grown_result, replace_fields, run_search
from tests.tracking.helpers import read_artifacts, read_series

pytestmark = pytest.mark.slow


def create_raising_callback(rung_number, error_type):
    rung_numbers = itertools.count(1)

    def handle_event(event):
        if isinstance(event, RungScored) and next(rung_numbers) == rung_number:
            raise error_type

    return handle_event


def log_result(result, params=(), datasets=(), program_state=None, **options):
    run = run_module.MlflowRun(RunMetadata(Journal(None)), dict(params), dict(datasets), **options)
    run.finish(result.report, "FINISHED", lambda: program_state)
    return run.run_id


def list_tracking_threads():
    return [thread for thread in threading.enumerate() if thread.name == connection.THREAD_NAME]


def test_run_has_params_totals_and_artifacts(client, get_warnings):
    result = run_search(mlflow=True)
    run = client.get_run(result.mlflow_run_id)
    files = read_artifacts(client, result.mlflow_run_id)
    assert get_warnings() == []
    assert run.info.status == "FINISHED"
    assert run.data.params.items() >= {"method": "pooled", "max_metric_calls": "300"}.items()
    assert "pool_size" not in run.data.params
    expected_metrics = {"metric_calls": result.metric_calls, "validation_score": result.score, "pool_size": 12}
    assert run.data.metrics.items() >= expected_metrics.items()
    assert "best_so_far/estimated_score" in run.data.metrics
    assert [item.dataset.profile for item in run.inputs.dataset_inputs] == ['{"num_rows": 60}']
    assert json.loads(files["result.json"]) == result.to_dict()
    assert files["diff.txt"].decode() == result.diff()
    assert files["plots/grid.png"].startswith(b"\x89PNG")
    assert files["report.html"].count(b"<img") == 5
    assert len(client.load_table("0", "tables/fidelity_levels.json")) == len(result.tables()["fidelity_levels"])


@pytest.mark.parametrize("method", ["pooled", "hyperband"])
def test_run_has_every_fidelity_level(client, without_report, method):
    result = run_search(mlflow=True, method=method)
    metrics = client.get_run(result.mlflow_run_id).data.metrics
    series = read_series(client, result.mlflow_run_id)
    table = result.tables()["fidelity_levels"]
    assert table.examples.nunique() > 1
    assert max(step for points in series.values() for step, _ in points) <= result.metric_calls
    for level, rows in table.groupby("examples"):
        prefix = f"fidelity_{level:02}_examples"
        assert sorted(value for _, value in series[f"{prefix}/score"]) == sorted(rows.measured_mean)
        assert metrics[f"{prefix}/best_score"] == rows.measured_mean.max()
        assert metrics[f"{prefix}/candidates"] == len(rows)
        assert metrics[f"{prefix}/promoted"] == len(set(rows.prompt) & set(table.prompt[table.examples > level]))


def test_run_has_levels_of_earlier_untracked_start(client, without_report):
    run_search(max_calls=100, run_dir="run")
    result = run_search(max_calls=300, run_dir="run", mlflow=True)
    series = read_series(client, result.mlflow_run_id)
    for level, rows in result.tables()["fidelity_levels"].groupby("examples"):
        assert len(series[f"fidelity_{level:02}_examples/score"]) == len(rows)


def test_run_has_name_and_totals_of_grown_search(client, without_report, get_warnings):
    result = replace_fields(build_grown_result(), usage=Usage(40, 300, 20, 0.25, cached_tokens=100))
    params = {"steps[0].name=@": "x" * 9_000, "../odd//": 1}
    datasets = {"train": [dspy.Example(q=["a"]), {"q": object()}, 3], "test": []}
    run = client.get_run(log_result(result, params, datasets, run_name="Triage HbBoPs seed=3"))
    expected_metrics = {
        **{"lm_calls": 40, "tokens": 320, "cached_tokens": 100, "cost": 0.25, "reflection_calls": 3, "pool_size": 16},
        **{"input_tokens_per_call": 250, "input_tokens_per_call_original": 50, "retrieval_gain_mean": -0.5},
        **{"test_score": 0.6, "test_score_original": 0.4, "test_gain_low": result.test.difference.low},
    }
    assert get_warnings() == []
    assert run.info.run_name == "Triage HbBoPs seed=3"
    assert run.data.metrics.items() >= expected_metrics.items()
    assert run.data.params.keys() == {"steps_0_.name__", "_/odd/_/_"}
    assert [item.dataset.name for item in run.inputs.dataset_inputs] == ["train"]


def test_run_holds_no_credential_or_terminal_escape(client, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", 'env"<secret>-98765')
    result = build_grown_result('env"<secret>-98765 param-98765 lm-key-98765 redis://me:url-98765@host \x1b[2J\x9b')
    run_id = log_result(result, {"lm": {"api_key": "param-98765"}}, secrets=frozenset({"lm-key-98765"}))
    files = read_artifacts(client, run_id)
    assert files["report.html"].count(b"<img") == 6
    text = "".join(content.decode() for name, content in files.items() if not name.endswith(".png"))
    text += client.get_run(run_id).data.tags["mlflow.note.content"]
    assert "-98765" not in text
    assert b"-98765" not in Path("store.db").read_bytes()
    assert not {"\x1b", "\x9b"} & set(text)


def test_program_is_never_redacted(client, without_report, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "password")
    state = {"demos": [{"keywords": "part sk-10442-blue-xxxxxxxx", "text": "Reset the password=hunter22 \x1b"}]}
    run_id = log_result(build_grown_result(), program_state=state)
    assert json.loads(read_artifacts(client, run_id)["program.json"]) == state


@pytest.mark.parametrize(
    "state", [{"instructions": 'Send lm-"key"-12345.'}, {"p": {"lm": {"extra_headers": {"x-auth": "header-12345"}}}}]
)
def test_program_with_credential_is_left_out(client, without_report, get_warnings, state):
    run_id = log_result(build_grown_result(), program_state=state, secrets=frozenset({'lm-"key"-12345'}))
    assert read_artifacts(client, run_id).keys() == {"result.json", "diff.txt"}
    assert "program.json was left out" in get_warnings()[0]


def test_run_nests_under_active_run_and_changes_no_global(client, without_report):
    experiment = mlflow.set_experiment("mine")
    with mlflow.start_run() as parent:
        environment = dict(os.environ)
        child = client.get_run(run_search(mlflow=True).mlflow_run_id)
        assert dict(os.environ) == environment
        assert mlflow.active_run().info.run_id == parent.info.run_id
        assert client.get_run(parent.info.run_id).info.status == "RUNNING"
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.info.experiment_id == experiment.experiment_id


def test_run_goes_to_active_experiment(client, without_report):
    experiment = mlflow.set_experiment("mine")
    run = client.get_run(run_search(mlflow=True).mlflow_run_id)
    assert run.info.experiment_id == experiment.experiment_id
    assert "mlflow.parentRunId" not in run.data.tags
    assert mlflow.active_run() is None


def test_concurrent_searches_log_to_separate_runs(client, get_warnings):
    def run_nested_search(seed):
        with mlflow.start_run() as parent:
            return parent.info.run_id, run_search(mlflow=True, seed=seed)

    with ThreadPoolExecutor(2) as executor:
        for seed, (parent_run_id, result) in enumerate(executor.map(run_nested_search, [0, 1])):
            data = client.get_run(result.mlflow_run_id).data
            assert data.tags["mlflow.parentRunId"] == parent_run_id
            assert data.params["seed"] == str(seed)
            assert "report.html" in read_artifacts(client, result.mlflow_run_id)
    assert get_warnings() == []


@pytest.mark.parametrize(("error_type", "status"), [(KeyboardInterrupt, "KILLED"), (RuntimeError, "FAILED")])
def test_resume_continues_run_without_repeats(client, without_report, monkeypatch, error_type, status):
    monkeypatch.setattr(run_module, "INTERRUPT_TIMEOUT_SECONDS", 60)
    with pytest.raises(error_type) as caught:
        run_search(mlflow=True, run_dir="run", callbacks=[create_raising_callback(6, error_type)])
    run_id = caught.value.result.mlflow_run_id
    assert client.get_run(run_id).info.status == status
    assert read_series(client, run_id)

    result = run_search(mlflow=True, run_dir="run")
    run = client.get_run(run_id)
    assert result.mlflow_run_id == run_id
    assert run.info.status == "FINISHED"
    assert run.data.metrics["metric_calls"] == result.metric_calls
    assert len(run.inputs.dataset_inputs) == 1
    assert read_series(client, run_id) == read_series(client, run_search(mlflow=True).mlflow_run_id)


def test_larger_budget_keeps_earlier_levels_and_params(client, get_warnings):
    run_id = run_search(mlflow=True, max_calls=100, run_dir="run").mlflow_run_id
    first_series = read_series(client, run_id)
    result = run_search(mlflow=True, max_calls=300, run_dir="run")
    data = client.get_run(run_id).data
    second_series = read_series(client, run_id)
    assert get_warnings() == []
    assert data.params["max_metric_calls"] == "100"
    assert data.tags["resumed.max_metric_calls"] == "300"
    assert second_series != first_series
    assert {key: second_series[key][: len(points)] for key, points in first_series.items()} == first_series
    assert len(client.load_table("0", "tables/fidelity_levels.json")) == len(result.report.state.steps)


def test_reopening_does_not_draw_unchanged_report(client, monkeypatch, get_warnings):
    run_id = run_search(mlflow=True, run_dir="run").mlflow_run_id
    monkeypatch.delattr(report_files, "render_report")
    assert run_search(mlflow=True, run_dir="run").mlflow_run_id == run_id
    assert "report.html" in read_artifacts(client, run_id)
    assert get_warnings() == []


def test_resume_replaces_deleted_run(client, without_report, get_warnings):
    deleted_run_id = run_search(mlflow=True, run_dir="run").mlflow_run_id
    client.delete_run(deleted_run_id)
    run_id = run_search(mlflow=True, run_dir="run").mlflow_run_id
    assert run_id != deleted_run_id
    assert read_series(client, run_id)
    assert get_warnings() == []


@pytest.mark.parametrize("method_name", ["create_run", "log_batch", "log_inputs", "log_artifacts"])
def test_mlflow_error_warns_once_and_changes_no_result(client, monkeypatch, get_warnings, without_report, method_name):
    def raise_error(*_, **__):
        raise OSError("cannot reach postgresql://me:hunter2@db/mlflow")

    monkeypatch.setattr(mlflow.MlflowClient, method_name, raise_error)
    assert run_search(mlflow=True).report.state.rungs == run_search().report.state.rungs
    [warning] = get_warnings()
    assert "cannot reach" in warning
    assert "hunter2" not in warning
    assert [run.info.status for run in client.search_runs("0")] == ([] if method_name == "create_run" else ["FINISHED"])


def test_interrupt_marks_run_without_waiting_for_report(client, monkeypatch):
    is_released = threading.Event()
    is_result_uploaded = threading.Event()
    log_summary = run_module.RunWriter.log_summary
    wait = connection.Connection.wait

    def log_summary_and_signal(writer, report):
        log_summary(writer, report)
        is_result_uploaded.set()

    def wait_after_upload(self, timeout_seconds):
        is_result_uploaded.wait(60)
        wait(self, timeout_seconds)

    monkeypatch.setattr(report_files, "_load_renderers", is_released.wait)
    monkeypatch.setattr(run_module, "INTERRUPT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(run_module.RunWriter, "log_summary", log_summary_and_signal)
    monkeypatch.setattr(connection.Connection, "wait", wait_after_upload)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_search(mlflow=True, callbacks=[create_raising_callback(3, KeyboardInterrupt)])
        thread = list_tracking_threads()[-1]
    finally:
        is_released.set()
    thread.join()
    [run] = client.search_runs("0")
    assert run.info.status == "KILLED"
    assert read_artifacts(client, run.info.run_id).keys() == {"result.json", "diff.txt"}


def test_unresponsive_server_times_out(track_to, monkeypatch, get_warnings):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        track_to(f"http://me:hunter2@127.0.0.1:{listener.getsockname()[1]}")
        result = run_search(mlflow=True)
        blocked_thread = list_tracking_threads()[-1]
    blocked_thread.join()
    [warning] = get_warnings()
    assert result.winner == (1, 2)
    assert result.mlflow_run_id is None
    assert "did not finish in time" in warning
    assert "hunter2" not in warning
