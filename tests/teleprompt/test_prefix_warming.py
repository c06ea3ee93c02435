import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

from dspy_hbbops.teleprompt import prefix_warming
from dspy_hbbops.teleprompt.lm_view import PREFIX_WAIT_SETTING
from dspy_hbbops.teleprompt.prefix_warming import get_max_wait, warm_prefix
from tests.support.evaluating import JobHarness, reply_odd
from tests.support.scripted import create_scripted_lm
from tests.support.waiting import WAIT_SECONDS

LONG_TEXT = "A long instruction. " * 250


class AsyncProgram(dspy.Module):
    def __init__(self, signature):
        self.step = dspy.Predict(signature)

    async def aforward(self, number):
        return await self.step.acall(number=number)


@pytest.fixture(autouse=True)
def forget_prefixes(monkeypatch):
    monkeypatch.setattr(prefix_warming, "_prefixes", {})


def must_wait(model="model", text=LONG_TEXT):
    with warm_prefix(model, [text], WAIT_SECONDS) as wait_for_prefix:
        return wait_for_prefix is not None


def test_only_same_model_and_prefix_wait():
    with warm_prefix("model", [LONG_TEXT], WAIT_SECONDS):
        assert must_wait()
        assert not must_wait(model="another")
        assert not must_wait(text=f"{LONG_TEXT}.")
    assert not must_wait()


def test_short_prefix_does_not_wait():
    with warm_prefix("model", ["Short."], WAIT_SECONDS):
        assert not must_wait(text="Short.")


def test_failed_first_request_releases_others():
    with pytest.raises(OSError), warm_prefix("model", [LONG_TEXT], WAIT_SECONDS):
        raise OSError
    assert not must_wait()


def test_wait_ends_without_first_reply():
    with warm_prefix("model", [LONG_TEXT], 0), warm_prefix("model", [LONG_TEXT], 0) as wait_for_prefix:
        assert not wait_for_prefix()


def test_expired_prefix_is_warmed_again():
    must_wait()
    [prefix] = prefix_warming._prefixes.values()
    prefix.last_use_time -= 2 * prefix_warming.CACHE_LIFETIME_SECONDS
    with warm_prefix("model", [LONG_TEXT], WAIT_SECONDS):
        assert must_wait()


def test_wait_is_small_part_of_call_timeout():
    assert get_max_wait(call_timeout=5) == 0.5


@pytest.mark.parametrize("program_class", [dspy.Predict, AsyncProgram])
def test_second_call_is_sent_after_first_reply(program_class, monkeypatch):
    events = []
    is_waiting = threading.Event()

    class ObservedEvent(threading.Event):
        def wait(self, timeout):
            is_waiting.set()
            return super().wait(timeout)

    def reply_once_other_call_waits(system, turns):
        events.append("request")
        assert is_waiting.wait(WAIT_SECONDS)
        events.append("reply")
        return reply_odd(system, turns)

    create_prefix = functools.partial(prefix_warming.CachedPrefix, is_warm=ObservedEvent())
    monkeypatch.setattr(prefix_warming, "CachedPrefix", create_prefix)
    program = program_class(dspy.Signature("number -> answer", LONG_TEXT))
    lm = create_scripted_lm(reply_once_other_call_waits)
    harness = JobHarness(program, lm=lm, **{PREFIX_WAIT_SETTING: WAIT_SECONDS})
    with ThreadPoolExecutor(2) as executor:
        scores = list(executor.map(lambda _: harness.evaluate().score, range(2)))
    assert scores == [1, 1]
    assert events == ["request", "reply", "request", "reply"]
