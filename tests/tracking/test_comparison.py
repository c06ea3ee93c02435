import json

import mlflow
import pandas as pd
import pytest
from matplotlib.figure import Figure

from dspy_hbbops.tracking.comparison import ChildRun, log_comparison
from tests.support.reports import run_search
from tests.tracking.helpers import read_artifacts, read_series

pytestmark = pytest.mark.slow

CHILD_RUNS = [
    ChildRun("HbBoPs", {"seed": 0}, {"test_score": 0.7}, [(50, 0.4), (90, 0.8)], program_state={"demos": [1]}),
    ChildRun("MIPROv2", {"seed": 0}, {"test_score": 0.6}, [(100, 0.5)], program_state={"demos": [2]}),
]
TABLE = pd.DataFrame({"test_score": [0.7, 0.6]}, pd.Index(["HbBoPs", "MIPROv2"], name="optimizer"))


def get_child_runs(client, parent_run_id):
    return {run.info.run_name: run for run in client.search_runs("0", f"tags.mlflow.parentRunId = '{parent_run_id}'")}


def test_parent_has_summary_metrics_table_and_verdict(client):
    metrics = {"HbBoPs/test_score": 0.7}
    run_id, uri = log_comparison("antonyms", {"seeds": 1}, CHILD_RUNS, TABLE, Figure(), metrics, verdict="HbBoPs won.")
    parent = client.get_run(run_id)
    assert uri == client.tracking_uri
    assert parent.info.status == "FINISHED"
    assert parent.data.params == {"seeds": "1"}
    assert parent.data.metrics == metrics
    assert "    HbBoPs won." in parent.data.tags["mlflow.note.content"]
    assert "comparison.png" in read_artifacts(client, run_id)
    pd.testing.assert_frame_equal(client.load_table("0", "comparison.json"), TABLE.reset_index())


def test_children_have_metrics_curve_and_program(client):
    parent_run_id, _ = log_comparison("antonyms", {}, CHILD_RUNS, TABLE, Figure())
    children = get_child_runs(client, parent_run_id)
    for expected in CHILD_RUNS:
        child = children[expected.name]
        curve = client.get_metric_history(child.info.run_id, "best_validation_score")
        assert child.info.status == "FINISHED"
        assert child.data.metrics["test_score"] == expected.metrics["test_score"]
        assert [(point.step, point.value) for point in curve] == expected.curve
        assert json.loads(read_artifacts(client, child.info.run_id)["program.json"]) == expected.program_state


def test_own_child_has_levels_and_report_of_lone_run(client):
    result = run_search(mlflow=True)
    child_run = ChildRun("HbBoPs", {}, {"metric_calls": 7}, curve=[], report=result.report)
    parent_run_id, _ = log_comparison("antonyms", {}, [child_run], TABLE, Figure())
    child = get_child_runs(client, parent_run_id)["HbBoPs"]
    assert read_series(client, child.info.run_id) == read_series(client, result.mlflow_run_id)
    assert read_artifacts(client, child.info.run_id).keys() == read_artifacts(client, result.mlflow_run_id).keys()
    assert child.data.metrics["metric_calls"] == 7


def test_failure_warns_once_and_leaves_no_run_open(client, monkeypatch, get_warnings):
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", lambda *_, **__: 1 / 0)
    assert log_comparison("antonyms", {}, CHILD_RUNS, TABLE, Figure()) is None
    assert len(get_warnings()) == 1
    assert {run.info.status for run in client.search_runs("0")} == {"FAILED"}
