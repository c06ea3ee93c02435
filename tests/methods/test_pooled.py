"""`pooled` on a fixed pool, through `select_prompt`."""

from collections import Counter

import numpy as np
import pytest

from dspy_hbbops import select_prompt
from dspy_hbbops.methods.pooled.bracket_schedule import BracketSchedule
from dspy_hbbops.methods.pooled.initial_design import sort_by_coverage
from dspy_hbbops.methods.pooled.method import Pooled


def search_table(scores, max_calls, seed=0, method="pooled", **options):
    """`scores` has the shape [instructions, demo sets, examples]."""
    instructions = [f"Instruction {index}" for index in range(scores.shape[0])]
    demo_sets = [[{"demo": index}] for index in range(scores.shape[1])]

    def score_prompt(prompt, example):
        return scores[prompt.instruction_index, prompt.demo_set_index, example]

    examples = range(scores.shape[2])
    return select_prompt(instructions, demo_sets, examples, score_prompt, max_calls, method, seed, **options)


def sample_scores(accuracy, seed, shape=(4, 10, 200)):
    return np.random.default_rng(seed).random(shape) < accuracy


@pytest.mark.slow
def test_equal_candidates_rarely_replace_the_original():
    results = [search_table(sample_scores(0.6, seed), 400, seed, original=(0, 0)) for seed in range(20)]
    assert sum(result.kept_original for result in results) >= 16
    assert sum(result.kept_original or "no clear gain" in str(result) for result in results) >= 19


@pytest.mark.slow
def test_slightly_better_original_is_rarely_replaced():
    accuracy = np.full((5, 20, 1), 0.7)
    accuracy[0, 0] = 0.73
    results = [
        search_table(sample_scores(accuracy, seed, (5, 20, 100)), 360, seed, original=(0, 0)) for seed in range(20)
    ]
    assert sum(result.kept_original for result in results) >= 18


@pytest.mark.parametrize(("max_calls", "original"), [(60, (0, 0)), (60, None), (360, (0, 0))])
def test_budget_is_spent_in_full(max_calls, original):
    assert search_table(sample_scores(0.6, 0), max_calls, original=original).metric_calls == max_calls


def test_identical_scores_keep_the_original_and_stop_early():
    result = search_table(np.broadcast_to(sample_scores(0.6, 0, 400), (4, 10, 400)), 4000, original=(1, 2))
    assert result.kept_original
    assert "stopped early" in result.stop_reason
    assert result.metric_calls < 3000


@pytest.mark.slow
def test_better_instruction_replaces_the_original():
    accuracy = np.full((4, 10, 1), 0.5)
    accuracy[2] = 0.7
    winners = [search_table(sample_scores(accuracy, seed), 400, seed, original=(0, 0)).winner[0] for seed in range(10)]
    assert winners.count(2) >= 8


@pytest.mark.slow
def test_small_budget_detects_that_demos_help():
    def select_demos(seed):
        def score_prompt(prompt, example):
            rng = np.random.default_rng([seed, prompt.instruction_index, prompt.demo_set_index, example])
            return rng.random() < (0.65 if prompt.demos else 0.35)

        demo_sets = [[], *([{"demo": index}] for index in range(8))]
        return select_prompt(
            list("abc"), demo_sets, range(100), score_prompt, 200, seed=seed, original=(0, 0)
        ).best.demos

    assert sum(bool(select_demos(seed)) for seed in range(10)) >= 8


@pytest.mark.slow
def test_clear_lead_stops_early_unless_risk_is_zero():
    accuracy = np.full((4, 10, 1), 0.3)
    accuracy[3, 7] = 0.95
    stopped = search_table(sample_scores(accuracy, 1), 3000)
    complete = search_table(sample_scores(accuracy, 1), 3000, method=Pooled(risk=0))
    assert stopped.winner == complete.winner == (3, 7)
    assert "stopped early" in str(stopped)
    assert stopped.metric_calls < 1800
    assert complete.metric_calls > 2700


@pytest.mark.slow
def test_sole_solver_of_hard_examples_is_found():
    found_count = 0
    for seed in range(30):
        scores = sample_scores(0.5, seed)
        scores[:, :, :80] = False
        scores[1, 4, :80] = True
        result = search_table(scores, 1500, seed)
        found_count += result.winner == (1, 4)
        # Noise on the first rungs can drop any candidate, but not on the later ones.
        assert result.winner == (1, 4) or len(result.report.state.history.evaluations[1, 4]) < 20
    assert found_count >= 20


def test_high_variance_examples_get_more_calls_and_the_score_is_a_random_sample():
    scores = sample_scores(np.linspace(0.3, 0.7, 10)[:, None], 0, (10, 10, 400))
    scores[:, :, 100:] = True
    result = search_table(scores, 1500)
    order = np.random.default_rng([0, 0]).permutation(400)
    evaluated = [order[index] for row in result.report.state.history.evaluations.values() for index in row]
    assert np.mean(np.array(evaluated) < 100) > 1 / 3  # They are a quarter of the examples.
    assert result.measured.examples >= 1500 // 16
    assert result.score == pytest.approx(scores[result.winner][order[: result.measured.examples]].mean())


@pytest.mark.parametrize(("factor", "shift"), [(100, 0), (1e-3, -5)])
def test_winner_is_invariant_to_the_score_scale(factor, shift):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4, 10, 200)) + np.linspace(0, 1.5, 10)[:, None] + rng.normal(size=200)
    assert search_table(factor * scores + shift, 600).winner == search_table(scores, 600).winner


@pytest.mark.slow
def test_large_pool_combines_a_good_instruction_with_good_demos():
    rng = np.random.default_rng(0)
    accuracy = 0.5 + rng.normal(0, 0.1, (20, 1, 1)) + rng.normal(0, 0.1, (1, 100, 1))
    results = [search_table(sample_scores(accuracy, seed, (20, 100, 200)), 2000, seed) for seed in (1, 2, 3)]
    assert max(len(result.report.state.history.evaluations) for result in results) < 600
    assert np.median([accuracy[result.winner] for result in results]) > np.quantile(accuracy, 0.98)


@pytest.mark.parametrize(
    ("n_examples", "max_calls", "pool_size"), [(250, 750, 250), (100, 400, 68), (30, 50, 2), (5, 900, 9)]
)
def test_levels_ascend_within_the_examples_and_the_budget(n_examples, max_calls, pool_size):
    levels = Pooled().levels(n_examples, max_calls, pool_size)
    assert levels == sorted(set(levels))
    assert levels[0] >= 1
    assert levels[-1] <= min(n_examples, max_calls / 2)


def test_target_level_rises_through_the_levels():
    schedule = BracketSchedule(b_min=1, eta=2)
    levels = schedule.get_levels(n_examples=1000, max_calls=1562, pool_size=250)
    targets = [schedule.get_target_level(step / 80, max_calls=1562, pool_size=250) for step in range(1, 81)]
    assert targets == sorted(targets)
    np.testing.assert_allclose(targets[9::10], levels, atol=1)
    assert len(set(targets)) > 4 * len(levels)


def test_initial_design_covers_every_choice_first():
    order = sort_by_coverage([(instruction, demo_set) for instruction in range(5) for demo_set in range(20)])
    assert len(set(order)) == 100
    assert Counter(instruction for instruction, _ in order[:20]) == dict.fromkeys(range(5), 4)
    assert len({demo_set for _, demo_set in order[:20]}) == 20


def test_no_candidate_has_fewer_examples_than_b_min():
    result = search_table(sample_scores(0.6, 0), 200, method=Pooled(b_min=12))
    assert min(map(len, result.report.state.history.evaluations.values())) >= 12
