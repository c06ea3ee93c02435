"""`CensoredScoreModel` against exact posteriors, and the prior that `LineageKernel` gives it."""

import numpy as np
import pytest
from scipy.stats import norm

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.surrogates import censored_model
from dspy_hbbops.surrogates.censored_model import (
    LIKELIHOOD_VARIANCE,
    CensoredScoreModel,
    KernelMatrices,
    Observations,
    ScoreLink,
)
from dspy_hbbops.surrogates.lineage_kernel import LINEAGE_CORRELATION, SIGNAL_DEVIATIONS, LineageKernel
from dspy_hbbops.surrogates.outlier_effects import OUTLIER_DEVIATION, OUTLIER_PROBABILITY


def fit_model(observations, matrices, noise_prior):
    return CensoredScoreModel(np.ones(1), np.array(noise_prior)).fit(observations, matrices, iteration_count=25)


@pytest.mark.parametrize("max_block_elements", [censored_model.MAX_BLOCK_ELEMENTS, 9])
@pytest.mark.parametrize("scores", [[1, 0, 1, 1, 0], [1, 0, 0.5, 1, 0]], ids=["binary", "graded"])
def test_posterior_matches_importance_sampling(scores, max_block_elements, monkeypatch):
    monkeypatch.setattr(censored_model, "MAX_BLOCK_ELEMENTS", max_block_elements)
    rows = np.array([0, 1, 2, 0, 1])
    columns = np.array([4, 4, 4, 0, 7])
    scores = np.array(scores, dtype=float)
    prior_mean = np.array([0.0, 0.2, -0.1])
    kernel = 0.3 * np.eye(3) + 0.2
    noise = 0.4 * np.eye(3) + 0.6
    matrices = KernelMatrices(prior_mean, kernel[None], noise[None], instruction_ids=np.arange(3)[:, None])
    posterior = fit_model(Observations(rows, columns, scores), matrices, noise_prior=[1.0])
    prediction = posterior.predict_quality(matrices)

    rng = np.random.default_rng(0)
    quality = rng.multivariate_normal(prior_mean, posterior.signal_weights[0] * kernel, 200_000)
    is_outlier = rng.random(quality.shape) < OUTLIER_PROBABILITY
    quality += np.where(is_outlier, rng.normal(0, OUTLIER_DEVIATION, quality.shape), 0)
    noise_covariance = noise[np.ix_(rows, rows)] * (columns[:, None] == columns)
    latent = quality[:, rows] + rng.multivariate_normal(np.zeros(5), noise_covariance, 200_000)
    residuals = (latent - posterior.link.to_latent(scores)) / np.sqrt(LIKELIHOOD_VARIANCE)
    censoring = posterior.link.get_censoring(scores)
    weights = np.where(censoring == 0, norm.pdf(residuals), norm.cdf(censoring * residuals)).prod(axis=1)
    np.testing.assert_allclose(prediction.mean, np.average(quality, axis=0, weights=weights), atol=0.06)
    np.testing.assert_allclose(prediction.covariance, np.cov(quality.T, aweights=weights), atol=0.04)


@pytest.mark.parametrize("difficulty_fraction", [0.2, 0.8])
def test_noise_weights_recover_the_difficulty_fraction(difficulty_fraction):
    rng = np.random.default_rng(0)
    latent = np.sqrt(difficulty_fraction) * rng.normal(size=400)
    latent = latent + np.sqrt(1 - difficulty_fraction) * rng.normal(size=(6, 400))
    rows, columns = np.indices(latent.shape).reshape(2, -1)
    noise_components = np.array([np.ones((6, 6)), np.eye(6)])
    matrices = KernelMatrices(np.zeros(6), 0.1 * np.eye(6)[None], noise_components, np.arange(6)[:, None])
    observations = Observations(rows, columns, (latent.ravel() > 0).astype(float))
    posterior = fit_model(observations, matrices, noise_prior=[0.5, 0.5])
    assert posterior.noise_weights[0] == pytest.approx(difficulty_fraction, abs=0.08)


@pytest.mark.parametrize(("scores", "expected"), [([0, 1], 2 / np.pi), (np.linspace(-100, 100, 1001) ** 15, 1.0)])
def test_information_is_that_of_a_probit_or_a_linear_model(scores, expected):
    link = ScoreLink.from_scores(np.array(scores, dtype=float))
    assert link.compute_information(np.zeros(1), np.ones(1)) == pytest.approx([expected], abs=1e-3)


def test_outlier_is_not_shrunk_and_does_not_inflate_the_other_candidates():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(10, 40)) - 0.5
    latent[7] += 1.2
    rows, columns = np.indices(latent.shape).reshape(2, -1)
    matrices = KernelMatrices(np.zeros(10), np.ones((1, 10, 10)), np.eye(10)[None], np.arange(10)[:, None])
    posterior = fit_model(Observations(rows, columns, (latent.ravel() > 0).astype(float)), matrices, noise_prior=[1.0])
    mean = posterior.predict_quality(matrices).mean
    assert mean[7] - np.median(mean) == pytest.approx(1.2, abs=0.35)
    assert np.ptp(np.delete(mean, 7)) < 0.15


def test_lineage_correlation_falls_with_tree_distance():
    space = SearchSpace([PredictorChoices("prompt", ["original", "provided"], [[]])], original=Candidate((0, 0)))
    child = space.add_instruction(0, "child", Origin(Operator.REWRITTEN, Candidate((0, 0))))
    space.add_instruction(0, "grandchild", Origin(Operator.REWRITTEN, Candidate((child, 0))))
    space.add_instruction(0, "sibling", Origin(Operator.REWRITTEN, Candidate((child, 0))))
    matrices = LineageKernel(space).compute_matrices([Candidate((index, 0)) for index in range(5)])
    lineage = matrices.signal_components[list(SIGNAL_DEVIATIONS).index("lineage")]
    np.testing.assert_allclose(lineage[3], LINEAGE_CORRELATION ** np.array([2, 3, 1, 0, 2]))
