import itertools

import numpy as np
import pytest
import torch

from dspy_hbbops.acquisition.analytic import Query, log_ei
from dspy_hbbops.acquisition.orthogonal import Draws, sample_gp_draws, sample_tpe_draws
from dspy_hbbops.surrogates.gp import matern52
from dspy_hbbops.surrogates.laplace import LaplaceApproximation
from dspy_hbbops.surrogates.posterior import standardize

TRAIN_X = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
TEST_X = torch.tensor([[0.05], [0.2], [0.35], [1.2]], dtype=torch.float64)
Y = standardize((6 * TRAIN_X[:, 0]).sin().tolist())


def build_gauss_hermite_rule(dimensions, order):
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(range(order), repeat=dimensions)))
    return torch.from_numpy(nodes[grid]), torch.from_numpy((weights / weights.sum())[grid].prod(axis=1))


def compute_estimates(draws, group_size):
    """Return the plain and the orthogonal mean of each group of draws."""
    groups = list(map(Draws, draws.values.split(group_size), draws.controls.split(group_size)))
    plain = torch.stack([group.compute_plain_mean() for group in groups])
    orthogonal = torch.stack([group.compute_orthogonal_mean() for group in groups])
    return plain, orthogonal


@pytest.mark.slow
@pytest.mark.parametrize("draw_count", [8, 32])
def test_orthogonal_mean_is_unbiased_and_reduces_variance(draw_count):
    laplace = LaplaceApproximation(TRAIN_X, Y, matern52)
    query = Query(Y.max().item(), len(Y), np.random.default_rng(0))
    nodes, weights = build_gauss_hermite_rule(len(laplace.mode), order=14)
    expected = weights @ log_ei(laplace.compute_posteriors(TEST_X, nodes), query).exp()
    plain, orthogonal = compute_estimates(sample_gp_draws(laplace, TEST_X, query, 1000 * draw_count), draw_count)
    standard_errors = orthogonal.std(dim=0) / 1000**0.5
    assert ((orthogonal.mean(dim=0) - expected).abs() < 3.5 * standard_errors).all()
    assert (orthogonal.var(dim=0) < plain.var(dim=0)).all()
    assert orthogonal.var(dim=0).sum() < 0.8 * plain.var(dim=0).sum()


@pytest.mark.slow
def test_orthogonal_mean_is_unbiased_with_three_draws():
    """The expectation over all three draws is itself a quadrature, so no sampling error can hide a bias."""
    nodes, weights = build_gauss_hermite_rule(dimensions=3, order=12)
    means = torch.cat([Draws(draws[:, None].exp(), draws[:, None]).compute_orthogonal_mean() for draws in nodes])
    assert (weights @ means).item() == pytest.approx(np.exp(0.5), rel=1e-6)


def test_tpe_controls_are_centered_and_reduce_variance():
    draws = sample_tpe_draws(TRAIN_X, Y, TEST_X, np.random.default_rng(0), draw_count=300 * 32)
    assert draws.controls.mean(dim=0).abs().max() < 0.04
    plain, orthogonal = compute_estimates(draws, group_size=32)
    torch.testing.assert_close(orthogonal.mean(dim=0), plain.mean(dim=0), rtol=0.03, atol=0)
    assert orthogonal.var(dim=0).sum() < 0.5 * plain.var(dim=0).sum()


def test_tpe_prefers_candidate_near_best_observations():
    values = sample_tpe_draws(TRAIN_X, Y, TEST_X, np.random.default_rng(0), draw_count=256).compute_plain_mean()
    assert values[1] > values[3]
