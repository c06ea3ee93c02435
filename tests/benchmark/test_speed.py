import pytest
from dspy import lm15

from benchmarks import scripted, speed
from benchmarks.speed_cases import compute_busy_fraction


def send_request(engine, system, question):
    engine.complete(lm15.Request(model="scripted", system=system, messages=(lm15.Message.user(question),)))
    return engine.requests[-1]


def test_prefix_cache_bills_shared_blocks_at_a_tenth():
    engine = scripted.PrefixCacheEngine(scripted.ScriptedEngine())
    system = "x" * 4 * 1_200
    assert send_request(engine, system, "a" * 399) == (1_300, 0, False)
    second = send_request(engine, system, "b" * 399)
    assert second == (1_300, 1_024 + 128, False)
    assert second.input_cost == pytest.approx(148 + 115.2)
    assert send_request(engine, system, "b" * 399).is_repeat


def test_prefix_cache_ignores_short_prompts():
    engine = scripted.PrefixCacheEngine(scripted.ScriptedEngine())
    send_request(engine, "x" * 4 * 1_000, "a")
    assert send_request(engine, "x" * 4 * 1_000, "b").cached_tokens == 0


def test_busy_fraction_counts_only_time_inside_window():
    intervals = [scripted.CallInterval(0, 1), scripted.CallInterval(1, 4), scripted.CallInterval(5, 9)]
    assert compute_busy_fraction(intervals, thread_count=2, start_time=2, end_time=6) == 3 / 8


def test_plan_batches_times_hbbops_alone():
    ours, peers = speed.plan_batches("compile", simulator=None, seed_count=1, is_quick=False)
    assert ours.process_count == 1
    assert {case["optimizer"] for case in peers.cases} == {"MIPROv2", "GEPA", "GEPA-parallel"}
    assert {case["threads"] for case in ours.cases} == {case["threads"] for case in peers.cases} == {16, 64}
