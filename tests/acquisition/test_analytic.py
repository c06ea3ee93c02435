import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import multivariate_normal, norm

from dspy_hbbops.parts import UCB, Posterior, Query, log_ei, log_pi, thompson

MEANS = np.array([-2.0, 0.0, 0.4, 0.5, 3.0])
DEVIATIONS = np.array([0.5, 2.0, 0.1, 1.0, 0.7])
BEST_SCORE = 0.5


def create_posterior(means=MEANS, deviations=DEVIATIONS, covariance=None):
    def get_covariance(rows):
        return torch.from_numpy(covariance)[rows][:, rows]

    moments = (torch.tensor(values, dtype=torch.float64) for values in (means, deviations))
    return Posterior(*moments, covariance=None if covariance is None else get_covariance)


def create_query(observation_count=10):
    return Query(BEST_SCORE, observation_count, np.random.default_rng(0))


@pytest.mark.parametrize(("acquisition", "utility"), [(log_ei, lambda f: f - BEST_SCORE), (log_pi, lambda f: 1.0)])
def test_improvement_matches_quadrature(acquisition, utility):
    marginals = map(norm, MEANS, DEVIATIONS)
    expected = [marginal.expect(utility, lb=BEST_SCORE, ub=20, epsabs=1e-16) for marginal in marginals]
    np.testing.assert_allclose(acquisition(create_posterior(), create_query()).exp(), expected, rtol=1e-6)


@pytest.mark.parametrize("gap", [0.999, 1.001, 8.0, 50.0, 999.0, 1001.0, 1e5])
def test_log_ei_matches_quadrature_where_ei_underflows(gap):
    # With the density at the best score factored out, the integral does not underflow.
    integral, _ = quad(lambda u: u * math.exp(-u - (u / gap) ** 2 / 2), 0, np.inf)
    value = log_ei(create_posterior([BEST_SCORE - gap], [1.0]), create_query()).item()
    assert value - norm.logpdf(gap) == pytest.approx(math.log(integral / gap**2), abs=1e-4)


def test_ucb_is_quantile_of_posterior():
    bounds = UCB(kappa=norm.ppf(0.9))(create_posterior(), create_query()).numpy()
    np.testing.assert_allclose(norm(MEANS, DEVIATIONS).cdf(bounds), 0.9)


@pytest.mark.parametrize("observation_count", [1, 100])
def test_scheduled_ucb_follows_srinivas(observation_count):
    beta = 2 * math.log(5 * observation_count**2 * math.pi**2 / (6 * 0.1))
    bounds = UCB(None)(create_posterior(), create_query(observation_count))
    np.testing.assert_allclose(bounds, MEANS + beta**0.5 * DEVIATIONS)


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_thompson_selects_candidate_with_its_probability_of_being_best(correlation):
    means = np.array([0.0, 0.3, 0.1])
    deviations = np.array([1.0, 1.0, 0.6])
    covariance = np.diag(deviations**2)
    covariance[0, 1] = covariance[1, 0] = correlation
    posterior = create_posterior(means, deviations, covariance if correlation else None)
    query = create_query()
    frequencies = np.bincount([thompson(posterior, query).argmax() for _ in range(3000)]) / 3000
    contrasts = [np.delete(np.eye(3) - np.eye(3)[row], row, axis=0) for row in range(3)]
    expected = [multivariate_normal(rows @ means, rows @ covariance @ rows.T).cdf([0, 0]) for rows in contrasts]
    np.testing.assert_allclose(frequencies, expected, atol=0.025)


def test_thompson_gives_identical_candidates_same_sample():
    sample = thompson(create_posterior(np.zeros(3), np.ones(3), np.ones((3, 3))), create_query())
    assert np.ptp(sample.numpy()) < 1e-6
    assert sample.abs().min() > 1e-6
