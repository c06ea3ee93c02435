"""Service failures, costs and credentials, over real HTTP."""

import json
import logging
import traceback
from contextlib import suppress
from pathlib import Path

import dspy
import pytest

from dspy_hbbops import InputError, ServiceError
from dspy_hbbops.runtime import worker_pool
from tests.support.chat_server import API_KEY, start_chat_server
from tests.support.compiling import GROWING, CompileHarness, read_journal_calls
from tests.support.scripted import (
    GOOD_INSTRUCTION,
    create_examples,
    create_program,
    create_scripted_lm,
    hash_to_unit_interval,
    metric,
)
from tests.support.waiting import join_workers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remove_retry_delays")]

# Dollars for a token of gpt-4o-mini.
INPUT_PRICE = 0.15e-6
OUTPUT_PRICE = 0.6e-6


@pytest.fixture
def server():
    with start_chat_server() as chat_server:
        yield chat_server


@pytest.fixture
def without_grace_period(monkeypatch):
    monkeypatch.setattr(worker_pool, "JOB_GRACE_SECONDS", 0)
    monkeypatch.setattr(worker_pool, "REPLY_GRACE_SECONDS", 0)


def get_billed_costs(server):
    return [INPUT_PRICE * input_tokens + OUTPUT_PRICE * output_tokens for input_tokens, output_tokens in server.billed]


def test_scattered_service_errors_leave_result_unchanged(server, reference_run):
    faults = [(429, "rate_limit_exceeded"), (500, "server_error"), (408, "timeout"), "drop", "truncated"]
    faults_by_count = {count: faults[count // 9 % len(faults)] for count in range(9, 200, 9)}
    server.get_fault = lambda count, body: faults_by_count.get(count)
    run = CompileHarness(lm=server.lm()).run()
    assert run.outcome == reference_run.outcome
    assert not run.result.failures


@pytest.mark.parametrize("fault", ["empty", (404, "no healthy upstream"), (400, "usage limit reached")], ids=str)
def test_short_outage_leaves_result_unchanged(server, reference_run, fault):
    server.get_fault = lambda count, body: fault if 60 <= count < 75 else None
    run = CompileHarness(lm=server.lm()).run()
    assert run.outcome == reference_run.outcome
    assert not run.result.failures


FATAL_FAULTS = [
    (401, "invalid_api_key"),
    (400, "API key expired"),
    (429, "insufficient_quota"),
    (400, "Your credit balance is too low"),
    (404, "model_not_found"),
]


@pytest.mark.parametrize("fault", FATAL_FAULTS, ids=str)
def test_invalid_key_or_spent_credit_stops_at_once(server, fault):
    server.get_fault = lambda count, body: fault if count > 10 else None
    run = CompileHarness(lm=server.lm(), run_dir="run", num_threads=4)
    with pytest.raises(ServiceError, match=r"(?s)refused.*run_dir='.*run'"):
        run.run()
    assert server.request_count <= 10 + 4
    assert not run.result.failures


def test_new_key_resumes_without_repeating_calls(server, reference_run):
    server.get_fault = lambda count, body: FATAL_FAULTS[0] if count > 90 else None
    with pytest.raises(ServiceError):
        CompileHarness(lm=server.lm(), run_dir="run").run()
    server.get_fault = lambda count, body: None
    assert CompileHarness(lm=server.lm(api_key="another-key"), run_dir="run").run().outcome == reference_run.outcome
    assert len(server.billed) == len(reference_run.requests)


class ErrorCatchingProgram(dspy.Module):
    def __init__(self):
        self.step = create_program()

    def forward(self, number):
        with suppress(Exception):
            return self.step(number=number)
        return dspy.Prediction(answer="unknown")


@pytest.mark.parametrize("create_student", [create_program, ErrorCatchingProgram])
def test_lasting_outage_is_not_scored_and_nothing_is_sent_after_it(server, reference_run, create_student):
    server.get_fault = lambda count, body: (503, "overloaded") if count > 60 else None
    run = CompileHarness(create_student(), lm=server.lm(num_retries=3), outage_seconds=0.2)
    with pytest.raises(ServiceError, match="keeps failing"):
        run.run()
    request_count = server.request_count
    join_workers()
    assert server.request_count == request_count
    assert run.outcome[2].items() <= reference_run.outcome[2].items()
    assert len(read_journal_calls(run.result.run_dir)) == 60


@pytest.mark.parametrize("role", ["prompt_model", "reflection_lm"])
def test_prompt_or_reflection_lm_that_is_down_ends_run(server, role):
    server.get_fault = lambda count, body: (400, "usage limit reached")
    run = CompileHarness(**{role: server.lm()}, **GROWING, outage_seconds=0.1, run_dir="run")
    with pytest.raises(ServiceError, match="usage limit reached"):
        run.run()
    assert "usage limit" not in str(read_journal_calls("run"))


def test_service_that_never_replies_ends_run(server, without_grace_period):
    server.get_fault = lambda count, body: "hang"
    with pytest.raises(ServiceError, match="call_timeout"):
        CompileHarness(lm=server.lm(), call_timeout=0.1, num_threads=2).run()


@pytest.mark.parametrize("code", ["context_length_exceeded", "content_filter"])
def test_rejected_prompt_is_a_failure_of_that_candidate(server, code):
    server.get_fault = lambda count, body: (400, code) if "Too much." in json.dumps(body) else None
    run = CompileHarness(lm=server.lm(), instructions=["Too much.", GOOD_INSTRUCTION], demo_sets=[]).run()
    assert run.program.signature.instructions == GOOD_INSTRUCTION
    [(failure_count, _)] = run.result.failures
    assert failure_count == len(run.result.report.state.history.evaluations[1, 0])


@pytest.mark.parametrize("fault", [(403, "forbidden"), (429, "Request too large"), (500, "model_error")], ids=str)
def test_error_of_one_example_does_not_end_run(server, fault):
    rejected_turns = []

    def reject_first_example(count, body):
        rejected_turns.append(body["messages"][-1])
        return fault if rejected_turns[-1] == rejected_turns[0] else None

    server.get_fault = reject_first_example
    options = {"instructions": [GOOD_INSTRUCTION], "demo_sets": [], "outage_seconds": 0.4, "num_threads": 1}
    run = CompileHarness(lm=server.lm(), max_metric_calls=60, **options).run()
    evaluations = run.result.report.state.history.evaluations
    assert {index for row in evaluations.values() for index, outcome in row.items() if outcome.failure} == {0}


def test_usage_matches_bill_and_cache_hits_are_free(server):
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    first_run = CompileHarness(lm=server.lm(cache=True), num_threads=16, max_cost=5)
    estimated_cost = first_run.plan().estimated_cost
    usage = first_run.run().result.usage
    assert usage[:3] == (len(server.billed), *map(sum, zip(*server.billed, strict=True)))
    assert usage.known_cost == pytest.approx(sum(get_billed_costs(server)))
    assert estimated_cost == pytest.approx(usage.known_cost, rel=0.5)
    cached_run = CompileHarness(lm=server.lm(cache=True), max_cost=5).run()
    assert cached_run.outcome == first_run.outcome
    assert cached_run.result.usage.tokens == 0
    assert cached_run.result.usage.known_cost == 0


@pytest.mark.parametrize("settings", [{}, {"disable_history": True}])
def test_max_cost_holds_and_a_higher_one_continues(server, settings):
    for max_cost in (0.002, 0.004):
        with dspy.context(**settings):
            run = CompileHarness(lm=server.lm(), max_metric_calls=400, max_cost=max_cost, run_dir="run").run()
        costs = get_billed_costs(server)
        assert 0.6 * max_cost < sum(costs) <= max_cost + max(costs)
        assert run.result.usage.cost == pytest.approx(sum(costs))
        assert "max_cost" in run.result.stop_reason


def test_max_cost_covers_test_phase(server):
    run = CompileHarness(lm=server.lm(), max_cost=0.003, testset=create_examples(300, start=500)).run()
    costs = get_billed_costs(server)
    assert sum(costs) <= 0.003 + max(costs)
    assert 0 < run.result.test.examples < 300


def test_max_cost_with_unknown_price_is_refused(server):
    with pytest.raises(InputError, match="price of openai/home-made is unknown"):
        CompileHarness(lm=server.lm("openai/home-made"), max_cost=1).run()
    assert server.request_count == 0


def test_max_cost_with_unpriced_engine_is_refused_after_one_call():
    run = CompileHarness(max_cost=1)
    with pytest.raises(InputError, match="price of a call is unknown"):
        run.run()
    assert len(run.requests) == 1


@pytest.mark.parametrize("key_holder", ["settings", "predictor", "judge"])
def test_api_key_reaches_no_file_log_or_exception(server, client, disable_plots, caplog, capfd, key_holder):
    caplog.set_level(logging.DEBUG, "dspy_hbbops")
    lm = server.lm()
    student = create_program()
    student.lm = lm if key_holder == "predictor" else None
    judge = create_program()
    judge.lm = lm if key_holder == "judge" else None

    def judge_answer(example, prediction):
        judge(number=example.number)
        return metric(example, prediction)

    def run_compile():
        options = {"metric": judge_answer} if key_holder == "judge" else {}
        default_lm = lm if key_holder == "settings" else create_scripted_lm()
        return CompileHarness(student, lm=default_lm, run_dir="run", mlflow=True, max_metric_calls=60, **options).run()

    def reject_some_requests(count, body):
        return (400, "content_filter") if hash_to_unit_interval(body["messages"]) < 0.2 else None

    server.get_fault = lambda count, body: FATAL_FAULTS[0] if count > 30 else reject_some_requests(count, body)
    with pytest.raises(ServiceError) as raised:
        run_compile()
    server.get_fault = reject_some_requests
    result = run_compile().result
    assert "[redacted]" in result.failures[0][1].message
    client.download_artifacts(result.mlflow_run_id, "", ".")
    paths = [path for path in Path().rglob("*") if path.is_file()]
    assert {"journal.sqlite", "store.db", "program.json", "report.html"} <= {path.name for path in paths}
    assert [path for path in paths if API_KEY.encode() in path.read_bytes()] == []
    exception_texts = [*traceback.format_exception(raised.value), *traceback.format_exception(raised.value.cause)]
    assert API_KEY not in "".join([caplog.text, *capfd.readouterr(), *exception_texts])
