"""`ScoreModel` against a dense Gaussian process with one row for each evaluation."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from dspy_hbbops.core.history import History
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.surrogates import score_model
from dspy_hbbops.surrogates.demo_effects import estimate_demo_effects
from dspy_hbbops.surrogates.kernel_components import build_kernel_components, to_index_array
from dspy_hbbops.surrogates.score_model import ScoreModel, compute_sufficient_statistics, condition_on_statistics

# Approximates the flat prior on each example's difficulty.
DIFFICULTY_VARIANCE = 1e6
DEMOS = [{"input": letter} for letter in "abcdefgh"]
DEMO_SETS = [[], DEMOS[:2], DEMOS[1:3], DEMOS[1:4]]
SPACE = SearchSpace([PredictorChoices.from_values("prompt", ["one", "two", "three"], DEMO_SETS)])
POOL = [(instruction_index, demo_set_index) for instruction_index in range(3) for demo_set_index in range(4)]


def sample_mask(rng, candidate_count, example_count):
    """Returns columns that range from empty to full, in random order."""
    is_scored = rng.random((candidate_count, example_count)) < rng.random(example_count)
    is_scored[:, :2] = False
    is_scored[0, [1, -1]] = True
    is_scored[:, 2] = True
    return is_scored


def compute_dense_posterior(values, is_scored, variance_ratio, kernel, noise):
    """Returns the posterior mean and covariance of f, and the log evidence against f = 0."""
    rows, columns = np.nonzero(is_scored)
    is_same_example = columns[:, None] == columns
    residual = is_same_example * (DIFFICULTY_VARIANCE + variance_ratio[columns] * noise[np.ix_(rows, rows)])
    loading = variance_ratio[columns, None] * np.eye(len(kernel))[rows]
    covariance = loading @ kernel @ loading.T + residual
    scores = values[rows, columns]
    gain = np.linalg.solve(covariance, loading @ kernel).T
    evidence = multivariate_normal(cov=covariance).logpdf(scores) - multivariate_normal(cov=residual).logpdf(scores)
    return gain @ scores, kernel - gain @ loading @ kernel, evidence


def build_history(values, is_scored, candidates=POOL):
    history = History()
    for row, column in zip(*np.nonzero(is_scored), strict=True):
        history.add_outcome(candidates[row], int(column), Outcome(float(values[row, column])))
    return history


def fit_posterior(space, candidates, values):
    model = ScoreModel(build_kernel_components(space, None), values.shape[1])
    history = build_history(values, np.ones_like(values), candidates)
    return [model.update(history, candidates) for _ in range(10)][-1]


@pytest.mark.parametrize("max_block_elements", [score_model.MAX_BLOCK_ELEMENTS, 50])
@pytest.mark.parametrize("seed", range(3))
def test_sufficient_statistics_are_exact_with_missing_evaluations(seed, max_block_elements, monkeypatch):
    monkeypatch.setattr(score_model, "MAX_BLOCK_ELEMENTS", max_block_elements)
    rng = np.random.default_rng(seed)
    is_scored = sample_mask(rng, 11, 25)
    values = rng.normal(size=(11, 25))
    variance_ratio = rng.uniform(0.2, 3, 25)
    kernel = np.cov(rng.normal(size=(11, 30)))
    noise = np.cov(rng.normal(size=(11, 30)))
    statistics = compute_sufficient_statistics(
        values=values * is_scored,
        is_scored=is_scored,
        variance_ratio=variance_ratio,
        noise=noise,
        quality=np.zeros(11),
    )
    mean_weights, correction, log_evidence = condition_on_statistics(kernel, statistics)
    mean, covariance, expected_evidence = compute_dense_posterior(values, is_scored, variance_ratio, kernel, noise)
    np.testing.assert_allclose(kernel @ mean_weights, mean, atol=1e-4)
    np.testing.assert_allclose(kernel - kernel @ correction @ kernel, covariance, atol=1e-4)
    assert log_evidence == pytest.approx(expected_evidence, abs=1e-3)


def test_posterior_matches_dense_gp_on_evaluated_and_new_candidates():
    rng = np.random.default_rng(0)
    is_scored = sample_mask(rng, 9, 20)
    values = rng.normal(size=(9, 20)) + np.arange(9)[:, None] / 4
    model = ScoreModel(build_kernel_components(SPACE, None), 20)
    matrices = np.array([component(to_index_array(POOL), to_index_array(POOL)) for component in model.components])
    noise = np.tensordot(model.noise_weights, matrices, 1)
    posterior = model.update(build_history(values, is_scored), POOL[:9])
    kernel = np.tensordot(posterior.weights, matrices, 1)
    mean, covariance, _ = compute_dense_posterior(
        values / posterior.scale, is_scored, posterior.example_variance_ratio, kernel, noise
    )
    actual_values = [*posterior.get_joint_distribution(POOL), *posterior.get_marginals(POOL)]
    for actual, expected in zip(actual_values, [mean, covariance, mean, np.diag(covariance)], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_signal_weight_is_largest_for_the_axis_that_explains_the_scores():
    rng = np.random.default_rng(0)
    values = np.array(POOL)[:, :1] / 2 + rng.normal(size=(12, 80)) + 3 * rng.normal(size=80)
    posterior = fit_posterior(SPACE, POOL, values)
    assert posterior.components[int(posterior.weights.argmax())].axis_index == 0
    estimates = posterior.mean_offset + posterior.scale * posterior.get_mean(POOL)
    np.testing.assert_allclose(estimates, values.mean(axis=1), atol=0.25)


def test_demo_effects_recover_a_planted_demo():
    rng = np.random.default_rng(0)
    demo_sets = [[DEMOS[index] for index in rng.permutation(8)[:3]] for _ in range(30)]
    space = SearchSpace([PredictorChoices.from_values("prompt", ["one"], demo_sets)])
    values = np.array([[2.0 * (DEMOS[5] in demos)] for demos in demo_sets]) + rng.normal(size=(30, 60))
    posterior = fit_posterior(space, [(0, index) for index in range(30)], values)
    effects = {effect.demo_text: effect.mean for effect in estimate_demo_effects(space, posterior)}
    planted_effect = effects.pop("input: f")
    assert planted_effect - np.mean(list(effects.values())) == pytest.approx(2, abs=0.3)


def test_demo_count_predicts_sets_that_share_no_demo():
    counts = (1, 1, 2, 16, 16, 1, 16)
    demo_sets = [[{"input": f"{index}-{demo}"} for demo in range(count)] for index, count in enumerate(counts)]
    space = SearchSpace([PredictorChoices.from_values("prompt", ["one"], demo_sets)])
    values = np.log(counts[:5])[:, None] / 2 + np.random.default_rng(0).normal(size=(5, 60))
    posterior = fit_posterior(space, [(0, index) for index in range(5)], values)
    small_set_mean, large_set_mean = posterior.scale * posterior.get_mean([(0, 5), (0, 6)])
    assert large_set_mean - small_set_mean > 1
