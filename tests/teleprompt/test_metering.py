"""Every LM call of a job is counted, limited and sent once, and no error of a service goes unreported."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dspy
import pytest
import tqdm
from dspy import lm15

from dspy_hbbops.runtime.attempt import Attempt, JobCancelled
from dspy_hbbops.runtime.failures import ServiceFailure
from dspy_hbbops.teleprompt.metering import get_token_prices
from tests.support.compiling import CompileHarness
from tests.support.evaluating import EXAMPLE, FunctionProgram, JobHarness, record_checked_errors, reply_odd
from tests.support.scripted import create_examples, create_program, create_scripted_lm, format_xml_reply


def vote_in_thread_pool(self, number):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda _: self.step(number=number), range(3)))[-1]


def vote_in_batch(self, number):
    return self.step.batch([{"number": number}] * 3, num_threads=3, disable_progress_bar=True)[0]


def vote_with_own_tracker(self, number):
    with dspy.track_usage():
        return [self.step(number=number) for _ in range(3)][-1]


def vote_in_tasks(self, number):
    async def gather_votes():
        return await asyncio.gather(*(self.step.acall(number=number) for _ in range(3)))

    return asyncio.run(gather_votes())[0]


def raise_server_error(count):
    raise lm15.ServerError("overloaded")


@pytest.mark.parametrize("forward", [vote_in_thread_pool, vote_in_batch, vote_with_own_tracker, vote_in_tasks])
def test_meter_counts_the_calls_of_a_programs_threads(forward):
    harness = JobHarness(FunctionProgram(forward), lm=create_scripted_lm(reply_odd, cost=0.5), max_history_size=1)
    attempt = Attempt()
    outcome = harness.evaluate(attempt=attempt)
    assert outcome.score == 1
    assert outcome.usage.lm_calls == len(harness.requests) == 3
    assert outcome.usage.known_cost == 1.5
    assert attempt.usage.cost == 1.5


def test_meter_counts_direct_calls_of_a_programs_lm_in_a_thread():
    def forward(self, number):
        with ThreadPoolExecutor(1) as pool:
            return dspy.Prediction(answer=pool.submit(self.helper_lm, number).result()[0])

    helper_lm = dspy.utils.DummyLM([{"answer": "odd"}])
    assert JobHarness(FunctionProgram(forward, helper_lm=helper_lm)).evaluate().usage.lm_calls == 1
    assert len(helper_lm.history) == 1


def test_thread_keeps_the_lm_that_it_sets():
    other_lm = create_scripted_lm(reply_odd)

    def ask_other_lm(step, number):
        with dspy.context(lm=other_lm):
            return step(number=number)

    def forward(self, number):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ask_other_lm, self.step, number).result()

    assert JobHarness(FunctionProgram(forward)).evaluate().usage.lm_calls == 1
    assert len(other_lm.engine.requests) == 1


def test_limit_stops_the_calls_of_a_programs_threads():
    class ExhaustedAttempt(Attempt):
        def start_lm_call(self):
            raise JobCancelled

    harness = JobHarness(FunctionProgram(vote_in_thread_pool))
    with pytest.raises(JobCancelled):
        harness.evaluate(attempt=ExhaustedAttempt())
    assert not harness.requests


def test_job_waits_for_a_call_that_its_program_left_running():
    started = threading.Event()
    scored = threading.Event()

    def wait_for_score(count):
        started.set()
        scored.wait()

    def forward(self, number):
        threading.Thread(target=self.step, kwargs={"number": number}).start()
        started.wait()

    lm = create_scripted_lm(reply_odd, before=wait_for_score)
    harness = JobHarness(FunctionProgram(forward), lambda example, prediction: scored.set() is None, lm)
    assert harness.evaluate().usage.lm_calls == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_collision_of_two_batch_calls_in_tqdm_is_retried_and_not_scored(monkeypatch):
    # Another job's `batch` clears the set at this point of the constructor.
    monkeypatch.setattr(tqdm.tqdm, "_get_free_pos", classmethod(lambda cls, instance: cls._instances.clear()))
    harness = JobHarness(FunctionProgram(vote_in_batch))
    with pytest.raises(ServiceFailure, match="tqdm") as raised:
        harness.evaluate()
    assert raised.value.outcome.usage.lm_calls == len(harness.requests)


@pytest.mark.slow
def test_compile_counts_the_calls_of_a_programs_threads():
    run = CompileHarness(FunctionProgram(vote_in_batch), max_metric_calls=40).run()
    assert not run.result.failures
    assert len(run.scored) >= 3 * run.result.metric_calls
    assert run.result.usage.lm_calls == len(run.requests)


@pytest.mark.parametrize("owner", ["settings", "predictor", "context", "judge"])
def test_lm_call_is_not_retried_by_dspy(owner):
    failing_lm = create_scripted_lm(before=raise_server_error, num_retries=3)
    predictor = create_program()
    predictor.lm = failing_lm

    def forward(self, number):
        with dspy.context(lm=failing_lm):
            return self.step(number=number)

    arguments = {
        "settings": {"lm": failing_lm},
        "predictor": {"program": predictor},
        "context": {"program": FunctionProgram(forward)},
        "judge": {"metric": lambda example, prediction: predictor(number="1")},
    }
    with pytest.raises(ServiceFailure):
        JobHarness(**arguments[owner]).evaluate()
    assert len(failing_lm.engine.requests) == 1
    assert failing_lm.num_retries == 3


def test_cancellation_ends_the_retries_of_an_lm_that_the_job_cannot_replace():
    attempt = Attempt()

    def cancel_and_fail(count):
        attempt.is_cancelled = True
        raise lm15.RateLimitError("slow down", retry_after=0)

    lms = {"judge": create_scripted_lm(before=cancel_and_fail, num_retries=3)}
    with pytest.raises(JobCancelled):
        JobHarness(metric=lambda example, prediction: lms["judge"]("Grade.")).evaluate(attempt=attempt)
    assert len(lms["judge"].engine.requests) == 1


def test_retry_bypasses_the_response_cache_for_program_and_judge():
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    # A dict in a closure hides the judge from the job, as a global variable does.
    lms = {name: create_scripted_lm(reply_odd, name=name, cache=True) for name in ("task", "judge")}

    def judge(example, prediction):
        return bool(lms["judge"](lm15.Request("judge", (lm15.Message.user("Grade."),), system="<answer>")))

    harness = JobHarness(metric=judge, lm=lms["task"])
    attempts = [Attempt(), Attempt(), Attempt(bypasses_cache=True)]
    assert [harness.evaluate(attempt=attempt).usage.lm_calls for attempt in attempts] == [2, 0, 2]


@pytest.mark.parametrize(
    ("error", "expected_names"),
    [
        (lm15.ServerError("overloaded"), ["LMServerError"]),
        (lm15.UnsupportedModelError("no such model"), ["LMUnsupportedModelError"]),
        (None, ["EmptyReplyError"]),
    ],
)
def test_error_that_a_judge_catches_is_reported(error, expected_names):
    def respond(system, turns):
        if error is not None:
            raise error
        return " "

    lms = {"judge": create_scripted_lm(respond)}

    def judge(example, prediction):
        with suppress(Exception):
            lms["judge"](lm15.Request("scripted", (lm15.Message.user("Grade."),), system="Judge."))
        return 0

    with record_checked_errors() as errors:
        JobHarness(metric=judge).evaluate()
    assert [type(item).__name__ for item in errors] == expected_names


def test_rejected_request_is_not_reported_after_the_same_lm_answers():
    def reject_first_request(count):
        if count == 1:
            raise lm15.InvalidRequestError("unsupported parameter")

    def forward(self, number):
        with suppress(Exception):
            self.step(number=number)
        return self.step(number=number)

    with record_checked_errors() as errors:
        JobHarness(FunctionProgram(forward), lm=create_scripted_lm(reply_odd, before=reject_first_request)).evaluate()
    assert not errors


@pytest.mark.parametrize("create_step", [dspy.Predict, dspy.ChainOfThought])
@pytest.mark.parametrize(("replies", "expected_names"), [(["?"], ["AdapterParseError"]), (["?", "valid"], [])])
def test_caught_unparsable_reply_is_reported_unless_a_later_one_is_parsed(create_step, replies, expected_names):
    current_replies = []

    def forward(self, number):
        for reply in replies:
            current_replies.append(reply)
            with suppress(Exception):
                self.ask(number=number)
        return dspy.Prediction(answer="unknown")

    lm = create_scripted_lm(lambda *request: reply_odd(*request) if current_replies[-1] == "valid" else "?")
    with record_checked_errors() as errors:
        JobHarness(FunctionProgram(forward, ask=create_step("number -> answer")), lm=lm).evaluate()
    assert [type(item).__name__ for item in errors] == expected_names


def test_cancelled_task_of_an_async_metric_is_reported_and_does_not_end_the_run():
    async def await_cancelled_task(example, prediction):
        task = asyncio.ensure_future(asyncio.Event().wait())
        task.cancel()
        await task

    with record_checked_errors() as errors:
        outcome = JobHarness(metric=await_cancelled_task).evaluate()
    assert outcome.failure.kind == "metric"
    assert len(errors) == 1


@pytest.mark.parametrize(("argument", "expected_types"), [(7, [ConnectionError]), ("seven", [])])
def test_react_tool_error_is_reported_unless_the_model_wrote_bad_arguments(argument, expected_types):
    def look_up(number: int) -> str:
        raise ConnectionError("the index is unreachable")

    def respond(system, turns):
        call = {"name": "look_up", "args": {"number": argument}}
        if "Turn 1 of" not in turns[-1]:
            call = {"name": "submit", "args": {"answer": "odd"}}
        return format_xml_reply(next_thought="Hm.", tool_calls=json.dumps({"tool_calls": [call]}))

    with record_checked_errors() as errors:
        outcome = JobHarness(dspy.ReAct("number -> answer", [look_up]), lm=create_scripted_lm(respond)).evaluate()
    assert outcome.score == 1
    assert list(map(type, errors)) == expected_types


class CachingEngine:
    """Records each request's cache setting, and reports 80 cached tokens."""

    def __init__(self):
        self.cache_settings = []

    def complete(self, request):
        self.cache_settings.append(request.config.cache)
        usage = lm15.Usage(input_tokens=100, output_tokens=5, cache_read_tokens=80)
        reply = lm15.Message.assistant(format_xml_reply(answer="odd"))
        return lm15.Response(None, request.model, reply, "stop", usage)


@pytest.mark.parametrize(
    ("model", "own_setting", "demos", "expected"),
    [
        ("anthropic/claude", None, create_examples(2), lm15.CacheConfig(prefix_until_index=3)),
        ("anthropic/claude", None, [], lm15.CacheConfig()),
        ("anthropic/claude", None, lambda inputs: create_examples(2), lm15.CacheConfig()),
        ("anthropic/claude", lm15.CacheConfig(mode="off"), create_examples(2), lm15.CacheConfig(mode="off")),
        ("openai/gpt", None, create_examples(2), None),
    ],
    ids=["demos", "no demos", "retrieved demos", "turned off", "automatic"],
)
def test_prompt_cache_marks_the_shared_prefix_where_a_provider_needs_it(model, own_setting, demos, expected):
    harness = JobHarness(lm=dspy.LM(model, engine=CachingEngine(), cache=False, prompt_cache=own_setting))
    usage = harness.evaluator.evaluate_example([("Answer.", demos)], EXAMPLE).usage
    assert harness.lm.engine.cache_settings == [expected]
    assert harness.lm.kwargs.get("prompt_cache") == own_setting
    assert usage.cached_tokens == 80


@pytest.mark.parametrize(
    ("model", "prefixed_model"),
    [("claude-sonnet-4-5", "anthropic/claude-sonnet-4-5"), ("openai:gpt-4o-mini", "openai/gpt-4o-mini")],
)
def test_token_prices_are_known_for_every_spelling_that_dspy_resolves(model, prefixed_model):
    prices = get_token_prices(dspy.LM(model))
    assert prices is not None
    assert prices == get_token_prices(dspy.LM(prefixed_model))


def test_token_prices_of_an_unknown_model_are_none():
    assert get_token_prices(dspy.LM("no-such-model")) is None
