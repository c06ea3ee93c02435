import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cloudpickle
import pytest

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.runtime import worker_pool
from dspy_hbbops.runtime.attempt import Attempt, JobCancelled, get_current_attempt
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.failures import classify_service_error
from dspy_hbbops.runtime.job import Execution, Job, Purpose
from dspy_hbbops.runtime.spending import SpendingLimits
from dspy_hbbops.storage.journal import Journal
from tests.support.waiting import WAIT_SECONDS, join_workers


def create_jobs(function, count, prefix="cell:0,0"):
    return [Job(JobKey.decode(f"{prefix}:{index}"), function, (index,)) for index in range(count)]


def make_lm_calls(count, request_log, send=lambda: None):
    """Act as a job that makes `count` LM calls of one dollar each."""
    attempt = get_current_attempt()
    for call_count in range(1, count + 1):
        attempt.start_lm_call()
        request_log.append(call_count)
        send()
        attempt.finish_lm_call(Usage(lm_calls=call_count, cost=float(call_count)))
    return Outcome(1.0, usage=attempt.usage)


@pytest.mark.parametrize("threads", [None, 4])
def test_dispatcher_enforces_max_calls_and_runs_each_job_once(threads):
    called_indices = []
    jobs = create_jobs(lambda index: called_indices.append(index) or Outcome(1), 9)
    with JobDispatcher(Budget(5), Journal(None), Concurrency(threads)) as dispatcher, pytest.raises(SearchStopped):
        dispatcher.run_jobs(2 * jobs)
    assert sorted(called_indices) == list(range(5))


def test_rate_limit_lowers_concurrency_and_counts_failed_usage():
    barrier = threading.Barrier(8)
    failed_indices = set()
    running_indices = set()
    running_counts = []

    def call(index):
        if index not in failed_indices:
            failed_indices.add(index)
            barrier.wait(WAIT_SECONDS)
            raise classify_service_error(ConnectionError(), (), Usage(1, 10))
        running_indices.add(index)
        running_counts.append(len(running_indices))
        threading.Event().wait(0.02)
        running_indices.remove(index)
        return Outcome(index)

    with JobDispatcher(Budget(8), Journal(None), Concurrency(8)) as dispatcher:
        outcomes = dispatcher.run_jobs(create_jobs(call, 8))
    assert [outcome.score for outcome in outcomes] == list(range(8))
    assert max(running_counts) < 8
    assert dispatcher.budget.calls == 8
    assert dispatcher.budget.usage.tokens == 80


@pytest.mark.parametrize("threads", [None, 16])
@pytest.mark.parametrize(("lm_calls_per_job", "expected_cost"), [(1, 30), (7, 28), (100, 30)])
def test_max_cost_holds_for_jobs_with_many_lm_calls(threads, lm_calls_per_job, expected_cost):
    request_log = []
    jobs = create_jobs(lambda index: make_lm_calls(lm_calls_per_job, request_log), 100)
    dispatcher = JobDispatcher(Budget(100, max_cost=30), Journal(None), Concurrency(threads))
    with dispatcher, pytest.raises(SearchStopped, match="max_cost"):
        dispatcher.run_jobs(jobs)
    assert len(request_log) == expected_cost
    assert dispatcher.budget.usage.cost == expected_cost
    assert len(dispatcher.journal.calls) == 30 // lm_calls_per_job


def test_running_jobs_count_toward_max_cost_at_the_highest_cost_so_far():
    limits = SpendingLimits(Budget(9, max_cost=10))
    for cost in (1.0, 3.0):
        limits.add_job_usage(JobKind.EVALUATION, Usage(lm_calls=1, cost=cost))
    running = [Execution(job, Purpose.FIRST_ATTEMPT, Attempt()) for job in create_jobs(print, 3)]
    assert limits.can_afford_job(JobKind.EVALUATION, running[:2])
    assert not limits.can_afford_job(JobKind.EVALUATION, running)


def test_max_cost_holds_in_a_remote_job():
    class PicklingExecutor(ThreadPoolExecutor):
        def submit(self, call):
            return super().submit(cloudpickle.loads(cloudpickle.dumps(call)))

    jobs = create_jobs(lambda index: make_lm_calls(100, []), 3)
    with PicklingExecutor(2) as executor:
        dispatcher = JobDispatcher(Budget(3, max_cost=30), Journal(None), Concurrency(2, executor))
        with dispatcher, pytest.raises(SearchStopped, match="max_cost"):
            dispatcher.run_jobs(jobs)
    assert dispatcher.budget.usage.cost == 30


def test_job_that_catches_its_cancellation_is_not_scored():
    def call(index):
        with suppress(JobCancelled):
            make_lm_calls(9, [])
        return Outcome(0.0)

    with JobDispatcher(Budget(1, max_cost=3), Journal(None), Concurrency()) as dispatcher, pytest.raises(SearchStopped):
        dispatcher.run_jobs(create_jobs(call, 1))
    assert dispatcher.journal.calls == {}


def test_end_search_drops_queued_jobs_and_keeps_max_cost():
    def call(index):
        return make_lm_calls(1, [])

    with JobDispatcher(Budget(50, max_cost=10), Journal(None), Concurrency()) as dispatcher:
        search_jobs = create_jobs(call, 50)
        dispatcher.submit(search_jobs)
        dispatcher.run_jobs(search_jobs[:6])
        dispatcher.end_search()
        with pytest.raises(SearchStopped, match="max_cost"):
            dispatcher.run_jobs(create_jobs(call, 50, "test:winner"))
    assert [key.kind for key in dispatcher.journal.calls] == 6 * ["cell"] + 4 * ["test"]


@pytest.mark.parametrize("threads", [1, 4])
def test_max_seconds_ends_wait_for_slow_call_and_counts_it(threads):
    request_log = []
    release = threading.Event()
    budget = Budget(1, max_seconds=WAIT_SECONDS)

    def send_slowly():
        budget.start_time -= 2 * WAIT_SECONDS
        release.wait(WAIT_SECONDS)

    dispatcher = JobDispatcher(budget, Journal(None), Concurrency(threads))
    with dispatcher, pytest.raises(SearchStopped) as raised:
        dispatcher.run_jobs(create_jobs(lambda index: make_lm_calls(2, request_log, send_slowly), 1))
    release.set()
    join_workers()
    assert raised.value.reason is StopReason.MAX_SECONDS
    assert request_log == [1]
    assert budget.usage.lm_calls == 1


@pytest.mark.parametrize("arrives_in_time", [True, False])
def test_call_in_flight_at_interrupt_is_kept_or_counted(monkeypatch, arrives_in_time):
    monkeypatch.setattr(worker_pool, "JOB_GRACE_SECONDS", 0)
    monkeypatch.setattr(worker_pool, "REPLY_GRACE_SECONDS", WAIT_SECONDS if arrives_in_time else 0)
    started = threading.Event()
    release = threading.Event()

    def send():
        started.set()
        release.wait(WAIT_SECONDS)

    journal = Journal(None)
    with pytest.raises(KeyboardInterrupt), JobDispatcher(Budget(2), journal, Concurrency(2)) as dispatcher:
        dispatcher.run_jobs(create_jobs(lambda index: make_lm_calls(1, []), 1))
        dispatcher.submit(create_jobs(lambda index: make_lm_calls(1, [], send), 1, "cell:1,0"))
        started.wait(WAIT_SECONDS)
        if arrives_in_time:
            threading.Timer(0.05, release.set).start()
        raise KeyboardInterrupt
    release.set()
    join_workers()
    assert len(journal.calls) == (2 if arrives_in_time else 1)
    assert JobDispatcher(Budget(2), journal, Concurrency()).budget.usage == Usage(lm_calls=2, cost=2.0)


@pytest.mark.parametrize(
    ("concurrency", "is_calling_thread"),
    [(Concurrency(1), True), (Concurrency(1, call_timeout=30), False), (Concurrency(2), False)],
)
def test_one_thread_without_time_limit_is_the_calling_thread(concurrency, is_calling_thread):
    calling_thread = threading.current_thread()
    with JobDispatcher(Budget(1), Journal(None), concurrency) as dispatcher:
        [outcome] = dispatcher.run_jobs(create_jobs(lambda _: Outcome(threading.current_thread() is calling_thread), 1))
    assert outcome.score is is_calling_thread


def test_workers_are_reused_and_exit_with_the_dispatcher():
    threads = set()
    jobs = create_jobs(lambda index: threads.add(threading.current_thread()) or Outcome(1), 40)
    with JobDispatcher(Budget(40), Journal(None), Concurrency(4)) as dispatcher:
        for job in jobs:
            dispatcher.run_jobs([job])
    join_workers()
    assert len(threads) <= 4
    assert not any(thread.is_alive() for thread in threads)
