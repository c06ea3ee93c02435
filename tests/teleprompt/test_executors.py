"""Jobs on thread pools, process pools and Dask."""

import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import dspy
import pytest
from dspy import lm15

from dspy_hbbops import ServiceError, select_prompt
from tests.support.chat_server import API_KEY, start_chat_server
from tests.support.compiling import CompileHarness
from tests.support.evaluating import EXAMPLE, JobHarness, reply_odd
from tests.support.scripted import create_program, create_scripted_lm, generate_reply


@pytest.fixture(autouse=True, scope="module")
def pickle_by_value():
    """Send this module's functions as those of a script or a notebook are sent."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("dask").get_executor()
        return
    with {"threads": ThreadPoolExecutor, "processes": ProcessPoolExecutor}[request.param](2) as pool:
        yield pool


def claim_marker(path):
    """Return True for the first caller in any process."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def create_worker_killing_lm(marker):
    def kill_worker_once(count):
        if count > 15 and claim_marker(marker):
            os.kill(os.getpid(), signal.SIGKILL)

    return create_scripted_lm(before=kill_worker_once)


@pytest.mark.slow
def test_executor_receives_settings_returns_usage_and_repeats_a_failed_call(executor, reference_run, tmp_path):
    def respond(system, turns):
        assert dspy.settings.custom_setting == "carried"
        if claim_marker(tmp_path / "failed"):
            raise ConnectionError("connection reset")
        return generate_reply(system, turns)

    with dspy.context(custom_setting="carried"), dspy.track_usage() as tracker:
        run = CompileHarness(lm=create_scripted_lm(respond), executor=executor).run()
    assert run.outcome == reference_run.outcome
    assert run.result.usage == reference_run.result.usage
    assert tracker.get_total_tokens()["scripted"]["total_tokens"] == reference_run.result.usage.tokens


@pytest.mark.slow
def test_executor_uses_a_predictors_http_lm_and_returns_its_cost(executor, reference_run):
    with start_chat_server() as service:
        student = create_program()
        student.set_lm(service.lm())
        student(number="1")  # An LM that has been used holds connections and a history.
        run = CompileHarness(student, lm=student.lm, executor=executor, max_cost=1).run()
    assert run.outcome == reference_run.outcome
    assert run.result.usage.input_tokens == sum(input_tokens for input_tokens, _ in service.billed[1:])
    assert run.result.usage.known_cost > 0


@pytest.mark.slow
def test_executor_runs_a_lambda_from_select_prompt(executor):
    arguments = (["a", "b", "c"], [], range(20), lambda prompt, example: prompt.instruction == "b", 40)
    assert select_prompt(*arguments, executor=executor).best.instruction == "b"


@pytest.mark.slow
def test_dask_worker_logs_no_key(dask):
    def reject_key(count):
        raise lm15.AuthError(f"Wrong key: {API_KEY}")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ServiceError, match=r"Wrong key: \[redacted\]"):
        patch.setenv("SOME_API_KEY", API_KEY)
        CompileHarness(lm=create_scripted_lm(before=reject_key), executor=dask.get_executor()).run()
    assert API_KEY not in repr([dask.get_worker_logs(), dask.get_scheduler_logs()])


@pytest.mark.slow
def test_dask_worker_that_is_killed_does_not_change_the_result(dask, reference_run, tmp_path):
    run = CompileHarness(lm=create_worker_killing_lm(tmp_path / "killed"), executor=dask.get_executor()).run()
    assert Path("killed").exists()
    assert run.outcome == reference_run.outcome


@pytest.mark.slow
def test_process_pool_that_loses_a_worker_stops_and_a_new_one_resumes(reference_run, tmp_path):
    lm = create_worker_killing_lm(tmp_path / "killed")
    with ProcessPoolExecutor(2) as pool, pytest.raises(ServiceError, match=r"(?s)lost a worker.*To resume"):
        CompileHarness(lm=lm, executor=pool, run_dir="run").run()
    with ProcessPoolExecutor(2) as pool:
        assert CompileHarness(lm=lm, executor=pool, run_dir="run").run().outcome == reference_run.outcome


def test_payload_holds_no_environment_secret_and_no_lm_history(monkeypatch):
    monkeypatch.setenv("UNRELATED_DATABASE_PASSWORD", "canary-0123456789")
    student = create_program()
    student.lm = create_scripted_lm(reply_odd)
    default_lm = create_scripted_lm(reply_odd)
    judge_lm = create_scripted_lm(reply_odd)
    for lm in (student.lm, default_lm, judge_lm):
        create_program()(number="private question", lm=lm)
    harness = JobHarness(student, lambda example, prediction: judge_lm.model == "scripted", default_lm)
    payload = pickle.dumps(harness.evaluator)
    assert b"canary" not in payload
    assert b"private question" not in payload
    assert len(judge_lm.history) == 1
    assert pickle.loads(payload).evaluate_example(harness.binding, EXAMPLE).score == 1
