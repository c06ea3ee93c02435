"""Outages, kills and resumes at random points of a growing search. Set FAULT_SCHEDULE_COUNT for a longer run."""

import functools
import os
import random
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from dspy import lm15

from dspy_hbbops import ServiceError
from dspy_hbbops.storage.journal import Journal
from tests.support.compiling import GROWING, CompileHarness, is_proposal
from tests.support.scripted import create_examples, create_scripted_lm, generate_reply
from tests.support.waiting import WAIT_SECONDS, wait_for_preloads

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remove_retry_delays")]

SCHEDULE_COUNT = int(os.environ.get("FAULT_SCHEDULE_COUNT", "12"))
SEARCH_SEED_COUNT = 3
THREAD_COUNTS = (1, 2, 5, 16)
SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}
ERRORS = {"connection": ConnectionError, "unrecognized": RuntimeError, "invalid key": lm15.AuthError}
REPLIES = {"empty": "", "garbage": "Please try again later."}
FAULT_KINDS = ("kill", "kill", *SIGNALS, *ERRORS, *REPLIES)
PERMANENT = 10**6
# An outage can begin before the first success of each LM, and each LM gets its own control calls.
MAX_CONTROL_CALLS = 6


class Fault(NamedTuple):
    """It affects `length` requests, after the first `start` requests of a segment."""

    kind: str | None = None
    start: int = 0
    length: int = 0


def create_run(seed, run_directory, thread_count, fault):
    """Return a compile whose LM has `fault`, and logs each valid reply to a file, which survives a kill."""
    reply_log = Path(f"{run_directory}.log")
    reply_log.write_text("")
    request_indices = iter(range(PERMANENT))

    def respond(system, turns):
        offset = next(request_indices) - fault.start
        if offset == 0 and fault.kind in SIGNALS:
            os.kill(os.getpid(), SIGNALS[fault.kind])
        if 0 <= offset < fault.length:
            if fault.kind in ERRORS:
                raise ERRORS[fault.kind]("the service is down")
            if fault.kind in REPLIES:
                # Any text can be an instruction, so only an empty reply shows that the prompt LM is down.
                return "" if is_proposal(system) else REPLIES[fault.kind]
        with reply_log.open("a") as file:
            file.write(".")
        return generate_reply(system, turns)

    return CompileHarness(
        trainset=create_examples(50),
        lm=create_scripted_lm(respond),
        max_metric_calls=80,
        seed=seed,
        run_dir=run_directory,
        num_threads=thread_count,
        outage_seconds=0.02 if fault.length == PERMANENT else None,
        **GROWING,
    )


@pytest.fixture(scope="module")
def get_reference_run(tmp_path_factory):
    return functools.cache(lambda seed: create_run(seed, tmp_path_factory.mktemp("runs") / "run", 1, Fault()).run())


def run_in_subprocess(run):
    """Fork, and return the child's exit code."""
    wait_for_preloads()
    if (child_id := os.fork()) == 0:
        exit_code = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.alarm(WAIT_SECONDS)
            with suppress(KeyboardInterrupt):
                run.run()
            exit_code = 0
        finally:
            os._exit(exit_code)
    return os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])


def run_until_fault(run, fault):
    if fault.kind in SIGNALS:
        assert run_in_subprocess(run) in (0, -signal.SIGKILL)
    else:
        with suppress(ServiceError):
            run.run()


def read_calls(run_directory):
    return Journal(run_directory, read_only=True).calls


def get_max_repeated_calls(fault, thread_count):
    if fault.kind == "kill":
        return thread_count
    if fault.kind == "interrupt":
        return 1 if thread_count == 1 else 0
    if fault.kind in REPLIES:
        # After a bad reply DSPy asks again in JSON, and that request may get a valid reply.
        return MAX_CONTROL_CALLS + thread_count
    return MAX_CONTROL_CALLS if fault.kind in ERRORS and fault.length < PERMANENT else 0


@pytest.mark.parametrize("seed", range(SEARCH_SEED_COUNT))
def test_reference_run_grows_its_pool(get_reference_run, seed):
    assert {"train", "rewrite"} <= {key.kind for key in read_calls(get_reference_run(seed).result.run_dir)}


@pytest.mark.parametrize("schedule_index", range(SCHEDULE_COUNT))
def test_fault_schedule_keeps_winner_and_repeats_no_finished_call(get_reference_run, schedule_index):
    seed = schedule_index % SEARCH_SEED_COUNT
    reference_run = get_reference_run(seed)
    expected_calls = read_calls(reference_run.result.run_dir)
    rng = random.Random(schedule_index)
    stored_calls = {}
    fault_count = rng.randint(1, 3)
    for segment_index in range(fault_count + 1):
        thread_count = rng.choice(THREAD_COUNTS)
        fault = Fault()
        if segment_index < fault_count:
            start = int(rng.random() * (len(expected_calls) - len(stored_calls)))
            fault = Fault(rng.choice(FAULT_KINDS), start, length=rng.choice([1, 4, 15, 30, PERMANENT]))
        run = create_run(seed, "run", thread_count, fault)
        run_until_fault(run, fault)
        calls = read_calls("run")
        description = f"{fault} at {thread_count} threads"
        assert stored_calls.items() <= calls.items(), description
        assert calls.items() <= expected_calls.items(), description
        repeated_count = len(Path("run.log").read_text()) - (len(calls) - len(stored_calls))
        assert repeated_count <= get_max_repeated_calls(fault, thread_count), description
        stored_calls = calls
    assert run.outcome == reference_run.outcome
    assert stored_calls == expected_calls
