"""What every named method guarantees, checked through `select_prompt`."""

import dataclasses
import functools
import logging
import math
import random
import re
import warnings
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_hbbops import BudgetError, InputError, Result, parts, select_prompt
from dspy_hbbops.methods.registry import get_named_methods
from dspy_hbbops.surrogates.gp import GPRegressor
from dspy_hbbops.surrogates.score_model import ScoreModel

PLANTED = (2, 1)
DEFAULT_BUDGET = 280
QUICK_METHODS = ("random", "hyperband", "triple-sh")
# These methods propose uniformly random candidates, so they cannot be expected to find one particular candidate.
UNINFORMED_METHODS = ("random", "hyperband")

for_every_method = pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=() if name in QUICK_METHODS else pytest.mark.slow) for name in get_named_methods()],
)
pytestmark = pytest.mark.usefixtures("short_fits")


class Evaluation(NamedTuple):
    candidate: tuple[int, int]
    example: int


class Run(NamedTuple):
    result: Result
    evaluations: list[Evaluation]

    @property
    def candidates(self):
        """The distinct candidates in the order of their first evaluation."""
        return list(dict.fromkeys(evaluation.candidate for evaluation in self.evaluations))


def encode_indices(texts):
    """Embed a text as the instruction index and the demo set index that it contains."""
    matches = [[re.search(rf"{prefix}(\d+)", text) for prefix in ("instruction", "demo")] for text in texts]
    return [[float(match[1]) if match else 0.0 for match in row] for row in matches]


def sample_uniform(candidate, example):
    return random.Random(f"{candidate} {example}").random()


def score_planted(candidate, example):
    """The score falls by 0.1 with each index between `candidate` and PLANTED, which is more than the noise."""
    distance = np.abs(np.subtract(candidate, PLANTED)).sum()
    return 0.9 - 0.1 * distance + 0.05 * sample_uniform(candidate, example)


def run_search(method, max_calls=DEFAULT_BUDGET, *, score=score_planted, shape=(4, 4), n_examples=20, **options):
    evaluations = options.pop("evaluations", [])

    def record_score(prompt, example):
        evaluation = Evaluation((prompt.instruction_index, prompt.demo_set_index), example)
        evaluations.append(evaluation)
        return score(*evaluation)

    instructions = [f"instruction{index}" for index in range(shape[0])]
    demo_sets = [[{"input": f"demo{index}"}] for index in range(shape[1])]
    result = select_prompt(
        instructions, demo_sets, range(n_examples), record_score, max_calls, method, encoder=encode_indices, **options
    )
    return Run(result, evaluations)


@functools.cache
def run_default_search(method):
    return run_search(method)


def assert_no_repeats_within_budget(run, max_calls):
    assert 0 < len(run.evaluations) <= max_calls
    assert len(set(run.evaluations)) == len(run.evaluations)
    assert run.result.metric_calls == len(run.evaluations)


@for_every_method
def test_method_keeps_budget_and_repeats_no_evaluation(method):
    assert_no_repeats_within_budget(run_default_search(method), DEFAULT_BUDGET)


@for_every_method
def test_method_is_independent_of_thread_count(method):
    threaded_run = run_search(method, num_threads=4)
    assert threaded_run.result.winner == run_default_search(method).result.winner
    assert sorted(threaded_run.evaluations) == sorted(run_default_search(method).evaluations)


@for_every_method
def test_method_samples_other_candidates_with_another_seed(method):
    # With one example, the seed cannot change the search through the order of the examples.
    first_run, second_run = (run_search(method, 8, shape=(8, 8), n_examples=1, seed=seed) for seed in (1, 2))
    assert set(first_run.candidates) != set(second_run.candidates)


@for_every_method
def test_method_finds_planted_candidate_in_part_of_table(method, caplog):
    # The budget covers 30 of the 80 candidates, and with seed 0 a random sample of 30 misses the planted one.
    run = run_search(method, 30 * 8, shape=(10, 8), n_examples=8, score=lambda *args: 1e3 * score_planted(*args) - 5e3)
    best_evaluated_score = max(round(score_planted(candidate, 0) - 0.025, 1) for candidate in run.candidates)
    assert (run.result.winner == PLANTED) == (method not in UNINFORMED_METHODS)
    assert run.result.score == pytest.approx(1e3 * best_evaluated_score - 5e3, abs=50)
    assert "fit failed" not in caplog.text


@pytest.mark.parametrize("nan_fraction", [0.0, 0.2])
@for_every_method
def test_method_is_invariant_to_constant_added_to_scores(method, nan_fraction):
    def score_with_offset(offset, candidate, example):
        grade = int(4 * sample_uniform(candidate, example)) / 10
        is_nan = candidate[0] % 2 == 1 and sample_uniform(example, candidate) < nan_fraction
        return math.nan if is_nan else offset + grade + 0.1 * (candidate[0] % 2)

    runs = [
        run_search(method, 90, score=functools.partial(score_with_offset, offset), shape=(6, 5), n_examples=6)
        for offset in (-0.3, 1000.1)
    ]
    assert runs[0].result.winner == runs[1].result.winner
    assert runs[0].candidates == runs[1].candidates


@for_every_method
def test_method_evaluates_only_allowed_pairs(method):
    pairs = [pair for pair in np.ndindex(4, 4) if pair != PLANTED and sum(pair) != 5]
    run = run_search(method, pairs=pairs)
    assert set(run.candidates) <= set(pairs)
    assert run.result.winner in [(1, 1), (3, 1), (2, 0), (2, 2)]


@for_every_method
def test_method_accepts_pool_of_one(method):
    run = run_search(method, shape=(1, 1))
    assert_no_repeats_within_budget(run, 20)
    assert run.result.winner == (0, 0)


@pytest.mark.parametrize("n_examples", [1, 3])
@for_every_method
def test_method_accepts_few_examples(method, n_examples):
    run = run_search(method, shape=(4, 3), n_examples=n_examples)
    assert_no_repeats_within_budget(run, 12 * n_examples)
    assert run.result.winner == PLANTED


@for_every_method
def test_method_keeps_original_when_scores_are_constant(method, caplog):
    run = run_search(method, 240, score=lambda candidate, example: 0.5, original=(1, 3))
    assert_no_repeats_within_budget(run, 240)
    assert run.result.winner == (1, 3)
    assert run.result.score == 0.5
    assert "fit failed" not in caplog.text


@for_every_method
def test_method_ranks_failures_below_negative_scores(method):
    def score_or_raise(candidate, example):
        if candidate[0] == 0:
            raise ZeroDivisionError
        return score_planted(candidate, example) - 2

    assert run_search(method, 60, score=score_or_raise, shape=(3, 2), n_examples=8).result.winner == PLANTED


@for_every_method
def test_method_resumes_without_calls_and_continues_with_larger_budget(method):
    options = {"shape": (5, 6), "run_dir": "run"}
    first_run = run_search(method, 220, **options)
    resumed_run = run_search(method, 220, **options)
    assert resumed_run.evaluations == []
    assert resumed_run.result.winner == first_run.result.winner

    extended_run = run_search(method, 320, evaluations=list(first_run.evaluations), **options)
    assert_no_repeats_within_budget(extended_run, 320)
    if "stopped early" not in extended_run.result.stop_reason:
        assert len(extended_run.evaluations) > len(first_run.evaluations)


def get_global_state():
    return {
        "python_rng": random.getstate(),
        "numpy_rng": repr(np.random.get_state()),
        "torch_rng": torch.get_rng_state().tolist(),
        "default_dtype": torch.get_default_dtype(),
        "thread_count": torch.get_num_threads(),
        "is_grad_enabled": torch.is_grad_enabled(),
        "numpy_errors": np.geterr(),
        "log_levels": [logging.getLogger(name).level for name in ("", "optuna", "dspy_hbbops")],
        "warning_filters": list(warnings.filters),
    }


@for_every_method
def test_method_changes_no_global_state_and_runs_in_inference_mode(method, capfd):
    expected_evaluations = run_default_search(method).evaluations  # Also runs the imports, which add warning filters.
    capfd.readouterr()
    with torch.inference_mode():
        expected_state = get_global_state()
        assert run_search(method).evaluations == expected_evaluations
        assert get_global_state() == expected_state
    assert capfd.readouterr() == ("", "")


@for_every_method
def test_method_accepts_space_too_large_to_enumerate(method):
    assert_no_repeats_within_budget(run_search(method, 36, shape=(150, 100), n_examples=3), 36)


@for_every_method
@settings(max_examples=5)
@given(
    shape=st.tuples(st.integers(2, 4), st.integers(1, 3)),
    n_examples=st.integers(1, 45),
    max_calls=st.integers(1, 260),
    seed=st.integers(0, 99),
    original=st.sampled_from([None, (0, 0)]),
)
def test_method_keeps_any_budget_or_rejects_it_before_first_call(method, shape, n_examples, max_calls, seed, original):
    evaluations = []
    try:
        run = run_search(
            method, max_calls, shape=shape, n_examples=n_examples, seed=seed, original=original, evaluations=evaluations
        )
    except BudgetError:
        assert evaluations == []
    else:
        assert_no_repeats_within_budget(run, max_calls)
        assert run.result.winner in run.candidates


def convert_integer_fields(component):
    """Return a copy with a float for each int, in nested components too."""
    changes = {}
    for field in dataclasses.fields(component):
        value = getattr(component, field.name)
        if type(value) is int:
            changes[field.name] = float(value)
        elif dataclasses.is_dataclass(value):
            changes[field.name] = convert_integer_fields(value)
    return dataclasses.replace(component, **changes)


@pytest.mark.parametrize("name", get_named_methods())
def test_method_stores_integral_floats_as_integers(name):
    method = get_named_methods()[name]
    assert repr(convert_integer_fields(method)) == repr(method)


def test_method_runs_with_integral_float_settings():
    run = run_search(parts.Hyperband(b_min=10.0, eta=np.float32(2)))
    assert run.evaluations == run_default_search("hyperband").evaluations


def list_component_fields():
    components = [getattr(parts, name) for name in parts.__all__]
    configurable = [
        component
        for component in components
        if dataclasses.is_dataclass(component)
        and (
            issubclass(component, parts.Method | parts.Proposer) or hasattr(component, "fit") or component is parts.UCB
        )
    ]
    return [
        pytest.param(component, field.name, id=f"{component.__name__}.{field.name}")
        for component in configurable
        for field in dataclasses.fields(component)
        if not isinstance(field.default, bool)
    ]


@pytest.mark.parametrize(("component", "field_name"), list_component_fields())
def test_component_rejects_invalid_setting_by_name(component, field_name):
    for value in ("2", math.nan, -1, parts.RandomProposer):
        with pytest.raises(InputError, match=field_name):
            component(**{field_name: value})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["paper", "bo", "turbo", "fabolas", "orthobo", "pooled"])
def test_method_continues_after_failed_fit(method, monkeypatch, caplog):
    message = "not positive definite"
    monkeypatch.setattr(GPRegressor, "compute_log_likelihood", Mock(side_effect=torch.linalg.LinAlgError(message)))
    monkeypatch.setattr(ScoreModel, "update", Mock(side_effect=np.linalg.LinAlgError(message)))
    run = run_search(method)
    assert_no_repeats_within_budget(run, DEFAULT_BUDGET)
    assert len(run.evaluations) > 240
    assert message in caplog.text


def test_unknown_method_error_lists_known_names():
    with pytest.raises(InputError, match="pooled, paper, random"):
        run_search("papre")
