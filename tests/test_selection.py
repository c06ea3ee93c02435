import os
import threading
from pathlib import Path

import numpy as np
import pytest

from dspy_hbbops import InputError, ResumeError, ScoringError, ServiceError, select_prompt
from dspy_hbbops.methods.baselines.schedulers import compute_brackets
from tests.support.scripted import hash_to_unit_interval

INSTRUCTIONS = ["a", "b", "c", "d"]
DEMO_SETS = [[{"question": str(index)}] for index in range(3)]


def score_planted_prompt(prompt, example):
    accuracy = 0.1 + (0.4 if prompt.instruction_index == 2 else 0) + (0.4 if prompt.demo_set_index == 1 else 0)
    return hash_to_unit_interval(prompt.instruction_index, prompt.demo_set_index, example) < accuracy


class RecordingScore:
    """Records each call. `before_call(call_count, prompt)` may raise."""

    def __init__(self, before_call=lambda call_count, prompt: None):
        self._before_call = before_call
        self.evaluations = []

    def __call__(self, prompt, example):
        self.evaluations.append((prompt.instruction_index, prompt.demo_set_index, example))
        self._before_call(len(self.evaluations), prompt)
        return score_planted_prompt(prompt, example)


def run_selection(score, max_metric_calls=300, examples=range(60), **options):
    return select_prompt(INSTRUCTIONS, DEMO_SETS, examples, score, max_metric_calls, **options)


def get_evaluations(result):
    return result.report.state.history.evaluations


def raise_key_error(call_count, prompt):
    raise KeyError("gold")


def test_selection_finds_planted_prompt_within_budget():
    score = RecordingScore()
    result = run_selection(score)
    assert result.best.instruction == "c"
    assert result.best.demos == DEMO_SETS[1]
    assert len(set(score.evaluations)) == len(score.evaluations) == result.metric_calls <= 300


def test_selection_by_default_uses_calling_thread_and_writes_nothing(capfd):
    threads = set()
    run_selection(RecordingScore(lambda call_count, prompt: threads.add(threading.current_thread())), 60)
    assert threads == {threading.current_thread()}
    assert list(Path().iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_pairs_restrict_pool():
    score = RecordingScore()
    assert run_selection(score, pairs=[(0, 0), (2, 0), (3, 2)]).winner == (2, 0)
    assert {evaluation[:2] for evaluation in score.evaluations} == {(0, 0), (2, 0), (3, 2)}


@pytest.mark.parametrize("options", [{}, {"num_threads": 8}, {"original": (0, 0)}], ids=str)
@pytest.mark.parametrize("broken_count", [1, 3])
def test_broken_prompts_that_come_first_do_not_end_search(options, broken_count):
    broken_texts = set()
    lock = threading.Lock()

    def break_first_prompts(call_count, prompt):
        with lock:
            if len(broken_texts) < broken_count:
                broken_texts.add(prompt.text)
        if prompt.text in broken_texts:
            raise KeyError("placeholder")

    result = run_selection(RecordingScore(break_first_prompts), 1_000, range(50), method="random", **options)
    assert result.best.text not in broken_texts
    assert result.failures[0][0] == 50 * broken_count


@pytest.mark.parametrize("method", ["pooled", "random", "hyperband"])
def test_score_that_always_raises_stops_after_about_20_calls(method):
    score = RecordingScore(raise_key_error)
    with pytest.raises(ScoringError, match="KeyError"):
        run_selection(score, 2_000, range(200), method=method)
    assert len(score.evaluations) <= 25


def test_budget_spent_without_any_score_raises_and_stores_no_failure():
    with pytest.raises(ScoringError):
        run_selection(RecordingScore(raise_key_error), 12, range(6), method="random", run_dir="run")
    assert not run_selection(RecordingScore(), 12, range(6), method="random", run_dir="run").failures


@pytest.mark.parametrize("error", [RuntimeError("the index is down"), ConnectionError()], ids=repr)
def test_resume_after_outage_equals_undisturbed_run(error):
    def fail_after_130_calls(call_count, prompt):
        if call_count > 130:
            raise error

    with pytest.raises(ServiceError) as raised:
        run_selection(RecordingScore(fail_after_130_calls), run_dir="run", outage_seconds=0.01)
    assert raised.value.result.winner == (2, 1)
    resumed_result = run_selection(RecordingScore(), run_dir="run")
    assert get_evaluations(resumed_result) == get_evaluations(run_selection(RecordingScore()))


@pytest.mark.parametrize("num_threads", [None, 8])
@pytest.mark.parametrize("failure_rate", [0.02, 0.3])
def test_deterministic_failures_keep_calls_within_max_metric_calls(failure_rate, num_threads):
    examples = []

    def score(prompt, example):
        examples.append(example)
        if hash_to_unit_interval(example) < failure_rate:
            raise ValueError(f"no reference answer for {example}")
        return hash_to_unit_interval(prompt.instruction_index, prompt.demo_set_index, example)

    result = run_selection(score, 387, range(100), method="hyperband", num_threads=num_threads)
    assert [failure.reason for _, failure in result.failures] == ["ValueError"]
    assert 330 < len(examples) <= 387


def test_resume_inside_except_block_ignores_earlier_outage():
    def raise_connection_error(call_count, prompt):
        raise ConnectionError

    try:
        run_selection(RecordingScore(raise_connection_error), outage_seconds=0.01)
    except ServiceError:
        result = run_selection(lambda prompt, example: 1 / example, method="random", outage_seconds=0.01)
    assert result.failures[0][1].reason == "ZeroDivisionError"


def test_another_release_starts_from_stored_evaluations(monkeypatch):
    def interrupt_once(call_count, prompt):
        if call_count == 201:
            raise KeyboardInterrupt

    score = RecordingScore(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_selection(score, method="hyperband", run_dir="run")
    monkeypatch.setattr("dspy_hbbops.runtime.resume_policy.get_package_version", lambda: "99.0")
    monkeypatch.setattr(
        "dspy_hbbops.methods.baselines.schedulers.compute_brackets",
        lambda n_examples, *_: compute_brackets(n_examples, 3, 4),
    )
    result = run_selection(score, method="hyperband", run_dir="run")
    assert not set(score.evaluations[:200]) & set(score.evaluations[201:])
    assert sum(map(len, get_evaluations(result).values())) == len(score.evaluations) - 1 == result.metric_calls
    assert result.stop_reason == "the budget is spent"


@pytest.mark.slow
def test_another_encoder_is_refused():
    def encode_lengths(texts):
        return np.array([[len(text), hash_to_unit_interval(text)] for text in texts])

    run_selection(score_planted_prompt, 120, method="bo", encoder=encode_lengths, run_dir="run")
    with pytest.raises(ResumeError, match="encoder"):
        run_selection(score_planted_prompt, 120, method="bo", encoder=lambda t: -encode_lengths(t), run_dir="run")


def test_numpy_limits_are_accepted():
    options = {name: np.float32(3_600) for name in ("max_seconds", "call_timeout", "outage_seconds")}
    assert run_selection(score_planted_prompt, method="random", run_dir="run", **options).metric_calls > 0


def test_environment_credential_is_not_stored(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "q7Zp41vLm09XrTe55bNw")

    def score(prompt, example):
        if example == 5:
            raise ValueError(f"bad request with {os.environ['SERVICE_TOKEN']}")
        return 1

    run_selection(score, 40, range(10), method="random", run_dir="run")
    assert b"bad request with [redacted]" in Path("run/journal.sqlite").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"max_metric_calls": 0}, {"max_metric_calls": 2.5}, {"max_metric_calls": 1_000_001}, {"max_metric_calls": 1},
        {"examples": []}, {"examples": range(100_001)}, {"method": "best"}, {"pairs": [(4, 0)]}, {"pairs": [1]},
        {"seed": -1}, {"num_threads": 1_025}, {"max_seconds": 0}, {"outage_seconds": 0}, {"executor": 4},
        {"callbacks": print},
    ],
    ids=lambda options: next(iter(options)),
)  # fmt: skip
def test_invalid_argument_is_refused_before_any_call(options):
    score = RecordingScore()
    with pytest.raises(InputError):
        run_selection(score, **options)
    assert not score.evaluations
