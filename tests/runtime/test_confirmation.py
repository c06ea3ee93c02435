import itertools
import random
import threading
from collections import Counter
from contextlib import closing

import pytest

from dspy_hbbops import ServiceError
from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.runtime.attempt import get_current_attempt
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.confirmation import MAX_STARTUP_SUSPECTS
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.failure_statistics import MIN_RESERVED_CALLS, get_confirmation_reserve
from dspy_hbbops.runtime.failures import EmptyReplyError, check_outcome, create_failure
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.storage.journal import Journal
from tests.support.waiting import WAIT_SECONDS

pytestmark = pytest.mark.usefixtures("remove_retry_delays")

PROMPT_COUNT = 8
EXAMPLE_COUNT = 12
JOB_COUNT = PROMPT_COUNT * EXAMPLE_COUNT


class AdapterParseError(Exception):
    pass


class HttpError(Exception):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


ERROR_FACTORIES = {
    "unrecognized": lambda: RuntimeError("the index is reloading"),
    "data": lambda: KeyError("choices"),
    "unparsable": lambda: AdapterParseError("try again later"),
    "empty": lambda: EmptyReplyError("empty reply"),
    "404": lambda: HttpError(404),
    "500": lambda: HttpError(500),
}


class Service:
    """Scores 1, unless `get_error(call_index, prompt, example)` returns an error. A caught error scores 0."""

    def __init__(self, get_error, is_caught=False):
        self.call_count = 0
        self._get_error = get_error
        self._is_caught = is_caught
        self._lock = threading.Lock()

    def evaluate(self, prompt, example):
        with self._lock:
            call_index = self.call_count
            self.call_count += 1
        usage = Usage(lm_calls=1)
        if (error := self._get_error(call_index, prompt, example)) is None:
            return Outcome(1.0, usage=usage)
        if self._is_caught:
            return check_outcome(Outcome(0.0, usage=usage), [error], ())
        return check_outcome(Outcome(failure=create_failure(error, "metric", example, ()), usage=usage), [error], ())

    def create_job(self, prompt, example, kind=JobKind.EVALUATION):
        return Job(JobKey(kind, str(prompt), str(example)), self.evaluate, (prompt, example))


def run_batches(service, journal=None, **options):
    """Run one batch for each prompt, and return the dispatcher."""
    with JobDispatcher(Budget(JOB_COUNT), journal or Journal(None), Concurrency(**options)) as dispatcher:
        for prompt in range(PROMPT_COUNT):
            dispatcher.run_jobs([service.create_job(prompt, example) for example in range(EXAMPLE_COUNT)])
        dispatcher.check_last_calls()
    return dispatcher


def get_failed_jobs(journal):
    return {(int(key.subject), key.example_index) for key, outcome in journal.calls.items() if outcome.score != 1}


@pytest.mark.parametrize("threads", [None, 4])
@pytest.mark.parametrize("outage", [range(3), range(20, 21), range(20, 50), range(JOB_COUNT - 2, JOB_COUNT + 9)])
@pytest.mark.parametrize("error_name", ERROR_FACTORIES)
def test_outage_is_not_scored_and_its_usage_is_counted(error_name, outage, threads):
    create_error = ERROR_FACTORIES[error_name]
    service = Service(lambda call_index, *_: create_error() if call_index in outage else None)
    dispatcher = run_batches(service, threads=threads)
    assert get_failed_jobs(dispatcher.journal) == set()
    assert dispatcher.budget.calls == JOB_COUNT
    assert dispatcher.budget.usage.lm_calls == service.call_count


@pytest.mark.parametrize("error_name", ["unrecognized", "500"])
def test_outage_that_the_program_catches_is_not_scored(error_name):
    create_error = ERROR_FACTORIES[error_name]
    service = Service(lambda call_index, *_: create_error() if 20 <= call_index < 50 else None, is_caught=True)
    assert get_failed_jobs(run_batches(service).journal) == set()


@pytest.mark.parametrize("error_name", ["404", "500"])
def test_flaky_service_is_not_scored(error_name):
    rng = random.Random(0)
    service = Service(lambda *_: ERROR_FACTORIES[error_name]() if rng.random() < 0.3 else None)
    assert get_failed_jobs(run_batches(service).journal) == set()


@pytest.mark.parametrize("error_name", ERROR_FACTORIES)
def test_lasting_outage_raises_and_stores_no_failure(error_name):
    service = Service(lambda call_index, *_: ERROR_FACTORIES[error_name]() if call_index >= 20 else None)
    journal = Journal(None)
    with pytest.raises(ServiceError, match="a call that had worked before fails too"):
        run_batches(service, journal, outage_seconds=0.01)
    assert [outcome.score for outcome in journal.calls.values()] == 20 * [1.0]


@pytest.mark.parametrize("threads", [None, 4])
@pytest.mark.parametrize("error_name", ["empty", "404", "500"])
def test_service_error_of_the_last_call_costs_one_retry_and_no_control_call(error_name, threads):
    create_error = ERROR_FACTORIES[error_name]
    service = Service(lambda call_index, *_: create_error() if call_index == JOB_COUNT - 1 else None)
    assert get_failed_jobs(run_batches(service, threads=threads).journal) == set()
    assert service.call_count == JOB_COUNT + 1


@pytest.mark.parametrize("error_name", ["unparsable", "data"])
def test_burst_too_short_for_an_outage_does_not_make_its_error_common(error_name):
    create_error = ERROR_FACTORIES[error_name]
    service = Service(lambda call_index, *_: create_error() if 20 <= call_index < 24 else None)
    assert get_failed_jobs(run_batches(service).journal) == set()


def run_jobs_singly(service, journal):
    with JobDispatcher(Budget(9), journal, Concurrency()) as dispatcher:
        for example in range(9):
            dispatcher.run_jobs([service.create_job(0, example)])
        dispatcher.check_last_calls()


def test_short_outage_of_a_single_first_job_is_not_scored():
    journal = Journal(None)
    run_jobs_singly(Service(lambda call_index, *_: AdapterParseError() if call_index < 3 else None), journal)
    assert get_failed_jobs(journal) == set()


def test_long_outage_of_a_single_first_job_is_discarded():
    journal = Journal(None)
    with pytest.raises(ServiceError, match="failed and now succeed"):
        run_jobs_singly(Service(lambda call_index, *_: AdapterParseError() if call_index < 4 else None), journal)
    assert get_failed_jobs(journal) == set()


def test_interrupt_before_the_recheck_discards_the_first_failures():
    errors = [*(4 * [AdapterParseError()]), None]

    def get_error(call_index, *_):
        if call_index == len(errors):
            raise KeyboardInterrupt
        return errors[call_index]

    journal = Journal(None)
    with pytest.raises(KeyboardInterrupt):
        run_jobs_singly(Service(get_error), journal)
    assert [outcome.score for outcome in journal.calls.values()] == [1.0]


def test_success_that_began_before_the_first_failures_does_not_confirm_them():
    are_failures_accepted = threading.Event()

    def get_error(_, prompt, example):
        if prompt == 0:
            are_failures_accepted.wait(WAIT_SECONDS)
            return None
        return AdapterParseError()

    service = Service(get_error)
    journal = Journal(None)
    with pytest.raises(KeyboardInterrupt), JobDispatcher(Budget(JOB_COUNT), journal, Concurrency(2)) as dispatcher:
        dispatcher.submit([service.create_job(0, 0)])
        dispatcher.run_jobs([service.create_job(1, example) for example in range(MAX_STARTUP_SUSPECTS)])
        are_failures_accepted.set()
        dispatcher.run_jobs([service.create_job(0, 0)])
        dispatcher.check_last_calls()
        raise KeyboardInterrupt
    assert get_failed_jobs(journal) == set()


def test_outage_seconds_none_waits_for_recovery():
    service = Service(lambda call_index, *_: HttpError(503) if call_index < 200 else None)
    assert get_failed_jobs(run_batches(service, outage_seconds=None).journal) == set()


def test_outage_before_the_first_success_is_discarded():
    service = Service(lambda call_index, *_: RuntimeError("down") if call_index < 30 else None)
    journal = Journal(None)
    with pytest.raises(ServiceError, match="failed and now succeed"):
        run_batches(service, journal)
    assert get_failed_jobs(run_batches(service, journal).journal) == set()


@pytest.mark.parametrize("broken_prompt", [0, 1])
def test_outage_before_the_first_success_is_discarded_beside_a_broken_prompt(broken_prompt):
    def get_error(call_index, prompt, example):
        return RuntimeError("down") if call_index < 2 * EXAMPLE_COUNT or prompt == broken_prompt else None

    with pytest.raises(ServiceError, match="failed and now succeed"):
        run_batches(Service(get_error))


def test_failures_without_any_success_are_discarded_on_resume():
    with closing(Journal("run")) as journal:
        service = Service(lambda *_: RuntimeError("down"))
        with JobDispatcher(Budget(9), journal, Concurrency()) as dispatcher:
            dispatcher.run_jobs([service.create_job(0, 0)])
        assert len(journal.calls) == 1
        assert get_failed_jobs(run_batches(Service(lambda *_: None), journal).journal) == set()


FAILURE_PATTERNS = {
    "example": lambda prompt, example: example in (0, 7, EXAMPLE_COUNT - 1),
    "prompt": lambda prompt, example: prompt in (2, 5),
    "scattered": lambda prompt, example: (prompt + example) % 5 == 0,
}


def get_expected_failures(pattern):
    pairs = ((prompt, example) for prompt in range(PROMPT_COUNT) for example in range(EXAMPLE_COUNT))
    return {pair for pair in pairs if FAILURE_PATTERNS[pattern](*pair)}


def create_deterministic_service(pattern, error_name, is_caught=False):
    create_error = ERROR_FACTORIES[error_name]
    return Service(lambda _, *pair: create_error() if FAILURE_PATTERNS[pattern](*pair) else None, is_caught)


@pytest.mark.parametrize("threads", [None, 4])
@pytest.mark.parametrize("pattern", FAILURE_PATTERNS)
@pytest.mark.parametrize("error_name", ERROR_FACTORIES)
def test_deterministic_failure_is_scored(error_name, pattern, threads):
    dispatcher = run_batches(create_deterministic_service(pattern, error_name), threads=threads)
    assert get_failed_jobs(dispatcher.journal) == get_expected_failures(pattern)


@pytest.mark.parametrize("is_caught", [False, True])
@pytest.mark.parametrize("pattern", FAILURE_PATTERNS)
def test_confirmation_calls_fit_the_reserve(pattern, is_caught):
    service = create_deterministic_service(pattern, "data", is_caught)
    run_batches(service)
    assert service.call_count - JOB_COUNT <= get_confirmation_reserve(len(get_expected_failures(pattern)), JOB_COUNT)


def test_streaks_of_a_common_failure_stop_causing_retries():
    def get_error(call_index, prompt, example):
        return KeyError("gold") if (prompt > 0 and example > 0) or example in (2, 4, 6) else None

    service = Service(get_error)
    journal = Journal(None)
    with JobDispatcher(Budget(10_000), journal, Concurrency()) as dispatcher:
        dispatcher.run_jobs([service.create_job(0, example) for example in range(1_000)])
        for prompt in range(1, 4):
            dispatcher.run_jobs([service.create_job(prompt, example) for example in (0, *range(10, 20))])
    assert service.call_count - len(journal.calls) <= MIN_RESERVED_CALLS + 3


def test_outage_is_told_from_deterministic_failures():
    def get_error(call_index, prompt, example):
        if 60 <= call_index < 90:
            return RuntimeError("the index is reloading")
        return RuntimeError(f"no answer in row {example}") if FAILURE_PATTERNS["scattered"](prompt, example) else None

    assert get_failed_jobs(run_batches(Service(get_error)).journal) == get_expected_failures("scattered")


def test_random_unparsable_replies_are_scored():
    rng = random.Random(0)
    service = Service(lambda *_: AdapterParseError() if rng.random() < 0.3 else None)
    assert len(get_failed_jobs(run_batches(service).journal)) > 0.15 * JOB_COUNT
    assert service.call_count < 1.15 * JOB_COUNT


def run_with_timeouts(get_error):
    """Run three jobs. One for which `get_error(call_index, example)` returns "hang" exceeds call_timeout at once."""
    release = threading.Event()
    dispatcher = JobDispatcher(Budget(3), Journal(None), Concurrency(1, call_timeout=WAIT_SECONDS))

    def hang_or_get_error(call_index, prompt, example):
        if (error := get_error(call_index, example)) != "hang":
            return error
        [execution] = dispatcher._pool._running
        execution.start_time -= WAIT_SECONDS
        release.wait(WAIT_SECONDS)
        return None

    service = Service(hang_or_get_error)
    try:
        with dispatcher:
            outcomes = dispatcher.run_jobs([service.create_job(0, example) for example in range(3)])
    finally:
        release.set()
    return [outcome.failure and outcome.failure.reason for outcome in outcomes]


def test_example_that_hangs_is_scored_as_a_failure():
    assert run_with_timeouts(lambda _, example: "hang" if example == 1 else None) == [None, "timeout", None]


def test_call_that_hangs_once_is_not_scored():
    assert run_with_timeouts(lambda call_index, _: "hang" if call_index == 1 else None) == 3 * [None]


def test_timeout_does_not_confirm_another_kind_of_error():
    errors = iter([RuntimeError("the index is reloading"), "hang"])
    assert run_with_timeouts(lambda _, example: next(errors, None) if example == 1 else None) == 3 * [None]


def test_job_that_alternates_between_errors_is_scored_as_a_failure():
    errors = itertools.cycle([HttpError(404), HttpError(500)])
    assert run_with_timeouts(lambda _, example: next(errors) if example == 1 else None) == [None, "HttpError", None]


def test_resume_confirms_a_failure_with_a_journaled_control_job():
    service = Service(lambda _, prompt, example: HttpError(500) if example == 1 else None)
    journal = Journal(None)
    for example_count in (1, 2):
        with JobDispatcher(Budget(2), journal, Concurrency()) as dispatcher:
            dispatcher.run_jobs([service.create_job(0, example) for example in range(example_count)])
    assert get_failed_jobs(journal) == {(0, 1)}


@pytest.mark.parametrize("error_name", ["data", "500"])
def test_resume_continues_if_its_control_jobs_have_caught_errors(error_name):
    create_error = ERROR_FACTORIES[error_name]
    service = Service(lambda _, prompt, example: create_error() if example < 8 else None, is_caught=True)
    jobs = [service.create_job(0, example) for example in range(EXAMPLE_COUNT)]
    journal = Journal(None)
    journal.add_call(jobs[0].key, Outcome(0.0))
    with JobDispatcher(Budget(EXAMPLE_COUNT), journal, Concurrency()) as dispatcher:
        assert [outcome.score for outcome in dispatcher.run_jobs(jobs)] == 8 * [0] + 4 * [1]


@pytest.mark.parametrize("kind", [JobKind.PROPOSAL, JobKind.REWRITE])
def test_working_task_lm_is_no_evidence_for_another_lm(kind):
    service = Service(lambda _, prompt, example: HttpError(400) if prompt == 1 else None)
    jobs = [service.create_job(1, 0, kind), *(service.create_job(0, example) for example in range(9))]
    dispatcher = JobDispatcher(Budget(9), Journal(None), Concurrency(outage_seconds=0.01))
    with dispatcher, pytest.raises(ServiceError, match="no call has worked"):
        dispatcher.run_jobs(jobs)


def test_cache_hit_is_no_evidence_and_retry_bypasses_cache():
    attempt_counts = Counter()

    def evaluate(example):
        attempt = get_current_attempt()
        attempt.start_lm_call()
        attempt_counts[attempt.bypasses_cache] += 1
        if example == 5 or attempt.bypasses_cache:
            return check_outcome(Outcome(0.0), [EmptyReplyError()], ())
        return Outcome(1.0)

    jobs = [Job(JobKey(JobKind.EVALUATION, "0", str(example)), evaluate, (example,)) for example in range(30)]
    dispatcher = JobDispatcher(Budget(30), Journal(None), Concurrency(outage_seconds=0.01))
    with dispatcher, pytest.raises(ServiceError):
        dispatcher.run_jobs(jobs)
    assert attempt_counts[False] == 30
