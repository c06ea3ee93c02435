import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_hbbops import select_prompt
from dspy_hbbops.methods.baselines.schedulers import compute_brackets, compute_halving_rungs
from dspy_hbbops.parts import Hyperband, Proposer

PAPER_BRACKETS = [
    [(8, 10), (4, 20), (2, 40), (1, 80)],
    [(6, 20), (3, 40), (1, 80)],
    [(4, 40), (2, 80)],
    [(4, 80)],
]
CALLS_BY_BRACKET = [200, 220, 240, 320]


def score_by_index(prompt, example):
    return prompt.instruction_index


def encode_characters(texts):
    return [[len(text), sum(map(ord, text))] for text in texts]


def run_search(method, max_calls, score=score_by_index, pool_size=200, **options):
    instructions = map(str, range(pool_size))
    return select_prompt(instructions, [], range(80), score, max_calls, method, encoder=encode_characters, **options)


def group_steps_by_level(result):
    groups = itertools.groupby(result.report.state.steps, key=lambda step: step.level)
    return [(level, [step.candidate for step in steps]) for level, steps in groups]


def test_brackets_match_paper_for_80_examples():
    assert compute_brackets(80, b_min=10, eta=2) == PAPER_BRACKETS


def test_bracket_count_is_exact_where_logarithm_rounds_down():
    assert [len(compute_brackets(n_examples, b_min=1, eta=3)) for n_examples in (242, 243)] == [5, 6]


@pytest.mark.usefixtures("short_fits")
@pytest.mark.parametrize("method", [pytest.param("paper", marks=pytest.mark.slow), "hyperband"])
def test_hyperband_follows_brackets_and_promotes_best_half(method):
    result = run_search(method, sum(CALLS_BY_BRACKET))
    expected_levels = [level for bracket in PAPER_BRACKETS for count, level in bracket for _ in range(count)]
    assert [step.level for step in result.report.state.steps][: len(expected_levels)] == expected_levels
    for (_, lower_rung), (_, higher_rung) in itertools.pairwise(group_steps_by_level(result)[:4]):
        assert higher_rung == sorted(lower_rung, reverse=True)[: len(lower_rung) // 2]


def test_hyperband_evaluates_prefixes_of_one_shuffled_order():
    examples_by_instruction = defaultdict(list)

    def record_example(prompt, example):
        examples_by_instruction[prompt.instruction].append(example)
        return 0

    run_search("hyperband", 200, record_example)
    order = max(examples_by_instruction.values(), key=len)
    assert sorted(order) == list(range(80))
    assert order != list(range(80))
    assert all(examples == order[: len(examples)] for examples in examples_by_instruction.values())


def test_hyperband_chooses_best_at_highest_fidelity_reached():
    result = run_search("hyperband", 125)
    level, candidates = group_steps_by_level(result)[-1]
    assert level == 20
    assert result.winner == max(candidates)


@pytest.mark.parametrize("offset", [0.0, -0.3, 7.0, 1000.1])
def test_tie_goes_to_original_despite_rounding(offset):
    # In floating point, 0.2 + 0.4 > 0.3 + 0.3.
    def score(prompt, example):
        return offset + [[0.3, 0.3], [0.2, 0.4]][prompt.instruction_index][example]

    assert select_prompt(["a", "b"], [], range(2), score, 8, "random", original=(0, 0)).kept_original


def test_proposer_observes_highest_fidelity_with_four_observations():
    observation_counts = []

    class RecordingProposer(Proposer):
        def start(self, problem):
            return self.select_candidate

        def select_candidate(self, observations, options):
            observation_counts.append(None if observations is None else len(observations.values))
            return options[0]

    run_search(Hyperband(RecordingProposer()), sum(CALLS_BY_BRACKET[:2]) + 40)
    assert observation_counts[:8] == [None, None, None, None, 4, 5, 6, 7]
    assert observation_counts[8:14] == [4, 5, 6, 7, 8, 9]
    assert observation_counts[14] == 5


@pytest.mark.parametrize("method", ["bo", "rembo", "ease", pytest.param("tpe", marks=pytest.mark.slow)])
def test_full_fidelity_methods_share_initial_candidates(method, short_fits):
    [(_, expected_candidates)] = group_steps_by_level(run_search("random", 800, seed=3))
    assert len(expected_candidates) == 10
    assert group_steps_by_level(run_search(method, 800, seed=3)) == [(80, expected_candidates)]


def test_hyperband_stops_when_pool_is_exhausted():
    result = run_search("hyperband", 10_000, pool_size=5)
    assert result.metric_calls == 400
    assert result.stop_reason == "every prompt has been scored on every example"


def test_halving_splits_budget_evenly_over_rounds():
    rungs = compute_halving_rungs(n_examples=1000, max_calls=640, pool_size=16)
    assert rungs == [(16, 10), (8, 30), (4, 70), (2, 150)]


@given(n_examples=st.integers(1, 500), max_calls=st.integers(2, 5000), pool_size=st.integers(1, 2000))
def test_halving_plans_within_budget(n_examples, max_calls, pool_size):
    counts, levels = np.array(compute_halving_rungs(n_examples, max_calls, pool_size)).T
    assert counts @ np.diff(levels, prepend=0) <= max_calls
    assert 1 <= levels[0] <= levels[-1] <= n_examples
