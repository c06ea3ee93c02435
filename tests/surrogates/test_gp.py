import gpytorch
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from torch import from_numpy
from torch.nn.utils import vector_to_parameters

from dspy_hbbops.surrogates import gp
from dspy_hbbops.surrogates.gp import GaussianProcess, GPRegressor
from dspy_hbbops.surrogates.laplace import PRIOR_DEVIATION, LaplaceApproximation
from dspy_hbbops.surrogates.networks import FeatureExtractor
from dspy_hbbops.surrogates.posterior import standardize

RNG = np.random.default_rng(0)
X = RNG.random((20, 3))
TEST_X = RNG.random((7, 3))
Y = np.sin(5 * X[:, 0]) + 0.1 * RNG.normal(size=20)
KNOWN_NOISE = RNG.uniform(0.05, 0.2, 20)
NOISE = 0.2
VARIANCE = 1.7
LENGTHSCALES = np.array([0.4, 0.9, 2.0])

for_every_kernel = pytest.mark.parametrize("kernel_name", ["matern52", "rbf", "linear"])


def compute_prior_covariance(kernel_name, left, right):
    r = cdist(left / LENGTHSCALES, right / LENGTHSCALES)
    correlations = {
        "matern52": (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
        "rbf": np.exp(-(r**2) / 2),
        "linear": left @ right.T,
    }
    return VARIANCE * correlations[kernel_name]


def create_regressor(kernel_name, **options):
    model = GPRegressor(from_numpy(X), from_numpy(Y), getattr(gp, kernel_name)(3), **options)
    values = [NOISE - gp.MIN_NOISE, VARIANCE, *([] if kernel_name == "linear" else LENGTHSCALES)]
    vector_to_parameters(from_numpy(np.log(values)), model.parameters())
    return model


def fit_surrogate(surrogate):
    return surrogate.fit(from_numpy(X), from_numpy(Y), blocks=1, rng=np.random.default_rng(0))


def assert_posterior(model, expected_mean, expected_covariance, tolerance=1e-7):
    posterior = model.posterior(from_numpy(TEST_X))
    np.testing.assert_allclose(posterior.mean, expected_mean, atol=tolerance)
    np.testing.assert_allclose(posterior.deviation**2, np.diag(expected_covariance), atol=tolerance)
    np.testing.assert_allclose(posterior.covariance(torch.arange(len(TEST_X))), expected_covariance, atol=tolerance)


@pytest.mark.parametrize("inducing_indices", [None, torch.tensor([3, 11, 4, 17, 8])], ids=["exact", "inducing"])
@for_every_kernel
def test_regressor_matches_numpy(kernel_name, inducing_indices):
    def compute_covariance(left, right):
        if inducing_indices is None:
            return compute_prior_covariance(kernel_name, left, right)
        points = X[inducing_indices.numpy()]
        covariance = compute_prior_covariance(kernel_name, points, points) + gp.JITTER * np.eye(len(points))
        weights = np.linalg.solve(covariance, compute_prior_covariance(kernel_name, points, right))
        return compute_prior_covariance(kernel_name, left, points) @ weights

    model = create_regressor(kernel_name, known_noise=from_numpy(KNOWN_NOISE), inducing_indices=inducing_indices)
    train_covariance = compute_covariance(X, X) + np.diag(NOISE + KNOWN_NOISE)
    cross_covariance = compute_covariance(TEST_X, X)
    gain = cross_covariance @ np.linalg.inv(train_covariance)
    assert_posterior(model, gain @ Y, compute_prior_covariance(kernel_name, TEST_X, TEST_X) - gain @ cross_covariance.T)
    assert model.compute_log_likelihood().item() == pytest.approx(multivariate_normal(cov=train_covariance).logpdf(Y))


@pytest.mark.parametrize("is_deep", [False, True])
@pytest.mark.parametrize("kernel_name", ["matern52", "rbf", "linear", "matern52_for_many_dimensions"])
def test_regressor_matches_gpytorch(kernel_name, is_deep):
    x = from_numpy(X)
    y = from_numpy(Y)
    network = FeatureExtractor(width=3, blocks=1, rng=np.random.default_rng(1)) if is_deep else None
    model = GPRegressor(x, y, getattr(gp, kernel_name)(10 if is_deep else 3), network=network)

    class ReferenceGP(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(model.network(x)))

    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = model.get_fitted_noise().detach()
    reference = ReferenceGP(x, y, likelihood)
    reference.kernel = model.kernel
    with torch.no_grad():
        mean_log_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, reference)(reference(x), y)
        expected = reference.eval()(from_numpy(TEST_X))
        assert model.compute_log_likelihood().item() == pytest.approx(len(Y) * mean_log_likelihood.item())
        assert_posterior(model, expected.mean, expected.covariance_matrix.numpy(), tolerance=1e-5)


@pytest.mark.slow
def test_gp_uses_inducing_points_above_exact_limit():
    surrogate = GaussianProcess(exact_up_to=100, inducing_points=40)
    rng = np.random.default_rng(0)
    x = from_numpy(rng.random((101, 2)))
    exact, sparse = (surrogate.fit(x[:n], (5 * x[:n, 0]).sin(), blocks=1, rng=rng) for n in (100, 101))
    assert exact.inducing_indices is None
    assert len(sparse.inducing_indices) == 40
    np.testing.assert_allclose(sparse.posterior(from_numpy(TEST_X[:, :2])).mean, np.sin(5 * TEST_X[:, 0]), atol=0.02)


def test_standardize_is_exactly_invariant_to_offset():
    assert standardize(Y.tolist()).tolist() == standardize((Y + 1000.1).tolist()).tolist()


def test_gp_fit_finds_relevant_dimension():
    relevant, *irrelevant = fit_surrogate(GaussianProcess()).kernel.base_kernel.lengthscale[0].tolist()
    assert min(irrelevant) > 5 * relevant


def test_feature_extractor_has_layer_shapes_of_paper():
    network = FeatureExtractor(width=2 * 384, blocks=2, rng=np.random.default_rng(0))
    shapes = [tuple(module.weight.T.shape) for module in network.modules() if isinstance(module, torch.nn.Linear)]
    assert shapes == [(384, 64), (64, 32), (384, 64), (64, 32), (64, 32), (32, 10)]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [gp.matern52, gp.rbf])
def test_deep_kernel_learns_target_function(kernel):
    model = fit_surrogate(GaussianProcess(kernel=kernel, deep=True))
    assert np.corrcoef(model.posterior(from_numpy(TEST_X)).mean, np.sin(5 * TEST_X[:, 0]))[0, 1] > 0.8


def test_laplace_matches_mode_and_curvature_of_summed_likelihood():
    laplace = LaplaceApproximation(from_numpy(X), from_numpy(Y), gp.linear)
    mode = laplace.mode.numpy()
    prior_mean = np.log([gp.INITIAL_NOISE, 1.0])
    step = 1e-3

    def compute_log_density(point):
        noise, variance = np.exp(point)
        log_likelihood = multivariate_normal(cov=variance * X @ X.T + (noise + gp.MIN_NOISE) * np.eye(20)).logpdf(Y)
        return log_likelihood - ((point - prior_mean) ** 2).sum() / 2 / PRIOR_DEVIATION**2

    # Along each column of the covariance's root, a Gaussian's log density has zero slope and unit curvature.
    for direction in laplace.covariance_root.T.numpy():
        left, center, right = (compute_log_density(mode + offset * direction) for offset in (-step, 0, step))
        assert (right - left) / (2 * step) == pytest.approx(0, abs=0.02)
        assert (2 * center - right - left) / step**2 == pytest.approx(1, abs=1e-3)


@for_every_kernel
def test_laplace_batched_posteriors_match_individual_models(kernel_name):
    laplace = LaplaceApproximation(from_numpy(X), from_numpy(Y), getattr(gp, kernel_name))
    normals = from_numpy(np.random.default_rng(0).normal(size=(4, len(laplace.mode))))
    posteriors = laplace.compute_posteriors(from_numpy(TEST_X), normals)
    model = create_regressor(kernel_name)
    for row, normal in enumerate(normals):
        vector_to_parameters(laplace.mode + laplace.covariance_root @ normal, model.parameters())
        expected = model.posterior(from_numpy(TEST_X))
        torch.testing.assert_close(posteriors.mean[row], expected.mean)
        torch.testing.assert_close(posteriors.deviation[row], expected.deviation)
