"""`pooled` on a pool that grows. The harness checks the budget, repeated evaluations and shown examples in each run."""

import pytest
from scipy.special import ndtr

from dspy_hbbops.core.outcome import Failure
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.methods.pooled.method import Pooled
from tests.methods.growth_harness import GrowthHarness, count_rewrites, create_probit_task, draw_normal

OVERFLOW = Failure("answer", "ContextWindowExceededError", "too long", "")
PARSE_ERROR = Failure("answer", "AdapterParseError", "no answer field", "")


def run_seeds(get_quality, seed_count, max_calls=400, **options):
    harnesses = [GrowthHarness(create_probit_task(get_quality, seed), seed, **options) for seed in range(seed_count)]
    return [harness.run_search(max_calls) for harness in harnesses]


def get_rewrite_quality(prompt):
    return -0.5 + 0.3 * count_rewrites(prompt)


def test_search_follows_a_lineage_of_improving_rewrites():
    [harness] = run_seeds(get_rewrite_quality, 1)
    assert count_rewrites(harness.winner_prompts[0]) >= 4
    assert harness.choice.gain_probability > 0.95
    assert harness.choice.estimate == pytest.approx(ndtr(get_rewrite_quality(harness.winner_prompts[0])), abs=0.1)
    assert harness.history.get_prefix_length(harness.choice.candidate) >= 60
    assert harness.call_count == 400


def test_requests_show_distinct_sets_of_the_parents_own_failures():
    [harness] = run_seeds(get_rewrite_quality, 1, max_calls=240)
    assert len({(request.parent, frozenset(request.training_indices)) for request in harness.requests}) >= 5
    assert len(set(harness.requests)) == len(harness.requests)
    for request in harness.requests:
        failures = {
            example
            for candidate, outcomes in harness.training_history.evaluations.items()
            for example, outcome in outcomes.items()
            if candidate[0] == request.parent[0] and outcome.score == 0
        }
        assert failures.issuperset(request.training_indices)


def test_trials_reach_every_fidelity_level():
    [harness] = run_seeds(get_rewrite_quality, 1, max_calls=240)
    levels = Pooled().get_remaining_levels(100, 240, spent_calls=0, pool_size=9, is_growing=True)
    assert sorted({trial.level for trial in harness.trials if trial.level}) == levels


@pytest.mark.slow
def test_demo_count_follows_the_score():
    more_help = run_seeds(lambda prompt: -0.5 + len(prompt.demos) / 32, 4)
    more_hurt = run_seeds(lambda prompt: 0.6 * bool(prompt.demos) - len(prompt.demos) / 24, 4)
    assert min(len(harness.winner_prompts[0].demos) for harness in more_help) >= 16
    assert max(len(harness.winner_prompts[0].demos) for harness in more_hurt) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("max_calls", [216, 400])
def test_original_instruction_stays_when_only_demos_change_the_scores(max_calls):
    def create_task(seed):
        return lambda prompts, example: float(draw_normal(seed, example) + bool(prompts[0].demos) > 0.5)

    for seed in range(6):
        [prompt] = GrowthHarness(create_task(seed), seed).run_search(max_calls).winner_prompts
        assert prompt.demos
        assert prompt.instruction_index == 0


@pytest.mark.slow
def test_better_original_is_kept_and_rewrites_stop():
    harnesses = run_seeds(lambda prompt: -0.35 * bool(prompt.demos) - 0.4 * count_rewrites(prompt), 3, max_calls=600)
    assert [harness.choice.candidate for harness in harnesses] == [(0, 0)] * 3
    assert sum(len(harness.requests) for harness in harnesses) < 0.75 * 3 * harnesses[0].max_rewrites


def test_equal_scores_keep_the_original_and_measure_it():
    harness = GrowthHarness(lambda prompts, example: float(draw_normal(example) > 0)).run_search(400)
    assert harness.choice.candidate == (0, 0)
    assert harness.history.get_prefix_length(harness.root) >= 60


@pytest.mark.slow
def test_single_much_better_rewrite_is_found():
    def find_rewrite(seed):
        def score_prompts(prompts, example):
            quality = 0.5 if prompts[0].instruction_index == 1 + seed % 6 else -0.5
            return float(quality + draw_normal(seed, example, prompts[0].text) > 0)

        return GrowthHarness(score_prompts, seed).run_search(240).winner_prompts[0].instruction_index == 1 + seed % 6

    assert sum(map(find_rewrite, range(12))) >= 9


@pytest.mark.slow
def test_demos_that_add_nothing_near_the_ceiling_are_dropped():
    def create_task(seed):
        return lambda prompts, example: float(
            draw_normal(seed, example) < (1.6 if count_rewrites(prompts[0]) else -0.5)
        )

    winners = [GrowthHarness(create_task(seed), seed).run_search(400).winner_prompts[0] for seed in range(4)]
    assert min(map(count_rewrites, winners)) > 0
    assert max(len(winner.demos) for winner in winners) <= 4


def test_rewrites_start_although_every_score_is_equal():
    harness = GrowthHarness(lambda prompts, example: float(count_rewrites(prompts[0]) > 0)).run_search(240)
    assert count_rewrites(harness.winner_prompts[0]) > 0


@pytest.mark.slow
def test_sole_solver_of_hard_examples_is_found():
    def create_task(seed):
        score_prompts = create_probit_task(lambda prompt: 0.3, seed)
        return lambda prompts, example: (
            float(prompts[0].instruction.count("Rule 2.")) if example % 3 == 0 else score_prompts(prompts, example)
        )

    winners = [GrowthHarness(create_task(seed), seed).run_search(400).winner_prompts[0] for seed in range(6)]
    assert sum("Rule 2." in winner.instruction for winner in winners) >= 5


@pytest.mark.parametrize("is_graded", [False, True])
def test_evaluations_are_invariant_to_the_score_scale_with_errors(is_graded):
    def run_scaled(factor, shift):
        def score_prompts(prompts, example):
            value = get_rewrite_quality(prompts[0]) + draw_normal(example, prompts[0].text)
            return PARSE_ERROR if example % 11 == 0 else factor * (value if is_graded else value > 0) + shift

        return GrowthHarness(score_prompts).run_search(160)

    expected = run_scaled(1, 0)
    actual = run_scaled(37, -1000)
    assert actual.trials == expected.trials
    assert actual.choice.candidate == expected.choice.candidate
    assert actual.choice.estimate == pytest.approx(37 * expected.choice.estimate - 1000)


def test_overflow_excludes_larger_demo_sets():
    score_prompts = create_probit_task(lambda prompt: len(prompt.demos) / 8 - 0.5)
    harness = GrowthHarness(
        lambda prompts, example: OVERFLOW if len(prompts[0].demos) > 8 else score_prompts(prompts, example)
    ).run_search(400)
    rows = [*harness.history.evaluations.values(), *harness.training_history.evaluations.values()]
    assert sum(outcome.failure is not None for row in rows for outcome in row.values()) <= 30
    assert len(harness.winner_prompts[0].demos) == 8


def test_overflow_of_one_long_example_excludes_no_demo_set():
    score_prompts = create_probit_task(lambda prompt: len(prompt.demos) / 16 - 0.5)
    harness = GrowthHarness(lambda prompts, example: OVERFLOW if example == 81 else score_prompts(prompts, example))
    assert len(harness.run_search(240).winner_prompts[0].demos) >= 16


def test_original_that_only_fails_loses_to_any_score():
    harness = GrowthHarness(lambda prompts, example: -5.0 if prompts[0].demos else PARSE_ERROR).run_search(100)
    assert harness.winner_prompts[0].demos


def test_two_predictors_improve_on_different_axes():
    [harness] = run_seeds(
        lambda first, second: -0.8 + 0.8 * bool(first.demos) + 0.8 * bool(count_rewrites(second)), 1, predictor_count=2
    )
    first, second = harness.winner_prompts
    assert first.demos
    assert count_rewrites(second) > 0


@pytest.mark.parametrize("max_calls", [8, 20, 150])
@pytest.mark.parametrize(("n_examples", "n_training_examples"), [(1, 1), (4, 1), (16, 4)])
def test_tiny_problem_returns_a_measured_winner(max_calls, n_examples, n_training_examples):
    [harness] = run_seeds(
        get_rewrite_quality, 1, max_calls, n_examples=n_examples, n_training_examples=n_training_examples
    )
    assert harness.history.get_prefix_length(harness.choice.candidate) >= min(n_examples, max_calls // 4)


def test_single_candidate_stops_with_calls_left():
    harness = GrowthHarness(create_probit_task(get_rewrite_quality), max_demo_count=0, n_examples=10)
    harness.run_search(400, max_rewrites=0)
    assert harness.choice.candidate == (0, 0)
    assert harness.stop_reason is StopReason.CONVERGED


def test_pool_without_an_original_is_searched():
    [harness] = run_seeds(get_rewrite_quality, 1, max_calls=240, has_original=False)
    assert count_rewrites(harness.winner_prompts[0]) > 0
    assert harness.choice.gain_probability is None


def test_resume_extends_the_best_lineage():
    harness = GrowthHarness(create_probit_task(lambda prompt: -1.5 + 0.25 * count_rewrites(prompt)))
    first_depth = count_rewrites(harness.run_search(200).winner_prompts[0])
    assert count_rewrites(harness.run_search(500).winner_prompts[0]) > first_depth


@pytest.mark.slow
def test_better_provided_instruction_is_found():
    found_count = 0
    for seed in range(6):
        harness = GrowthHarness(create_probit_task(lambda prompt: 0.7 * (prompt.instruction_index == 3), seed), seed)
        for index in range(5):
            harness.space.add_instruction(0, f"Provided {index}.", Origin(Operator.PROVIDED))
        found_count += harness.run_search(240, max_rewrites=0).winner_prompts[0].instruction_index == 3
    assert found_count >= 5


def test_initial_candidate_is_evaluated_and_rewritten():
    harness = GrowthHarness(create_probit_task(lambda prompt: 1.5 * ("earlier" in prompt.instruction) - 0.8))
    for index in range(30):
        harness.space.add_instruction(0, f"Other {index}.", Origin(Operator.WARM_START))
    index = harness.space.add_instruction(0, "From an earlier run.", Origin(Operator.WARM_START))
    harness.run_search(240, initial_candidates=[harness.root.replace_instruction(0, index)])
    assert harness.requests[0].parent[0] == index
    assert "earlier" in harness.winner_prompts[0].instruction


def test_shrinking_budget_still_measures_the_winner():
    score_prompts = create_probit_task(get_rewrite_quality)

    def score_and_shrink(prompts, example):
        if harness.call_count > 300:
            harness.max_calls = 600
        return score_prompts(prompts, example)

    harness = GrowthHarness(score_and_shrink)
    harness.run_search(1000)
    assert harness.call_count == 600
    assert harness.history.get_prefix_length(harness.choice.candidate) >= 60
    assert count_rewrites(harness.winner_prompts[0]) > 0


@pytest.mark.slow
def test_winner_is_measured_on_60_examples_when_nothing_clearly_helps():
    for harness in run_seeds(lambda prompt: 0.1 * bool(prompt.demos) - 0.1 * count_rewrites(prompt), 6):
        assert harness.history.get_prefix_length(harness.choice.candidate) >= 60


def test_generation_rewrites_the_child_that_scored_best():
    def score_prompts(prompts, example):
        return float(example % 4 > 0 and "Rule 8." in prompts[0].instruction)

    harness = GrowthHarness(score_prompts, n_training_examples=150).run_search(1500)
    second_parents = [request.parent[0] for request in harness.requests if request.parent[0] != 0][:3]
    assert 8 in second_parents


@pytest.mark.slow
def test_original_is_replaced_only_for_a_probable_gain():
    choices = [harness.choice for harness in run_seeds(lambda prompt: 0.05 * bool(prompt.demos), 10)]
    probabilities = [choice.gain_probability for choice in choices if choice.candidate != (0, 0)]
    assert min(probabilities) >= 0.8
