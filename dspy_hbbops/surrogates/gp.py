"""The Gaussian process of every method that models a candidate's mean score.

    x          [n, d]   features of the n observations
    y          [n]      standardized scores
    z          [n, k]   the latent features: the network's output, or x if there is no network
    test_z     [m, k]   the same for the m candidates to predict
    noise      [n]      the variance of each observation
    basis      [n, r]   the Nystrom factor for r inducing points: K(z, z) is approximately basis @ basis.T

Kernels, constraints and priors are GPyTorch's. Solves use a dense Cholesky factor: for a few dozen observations that
is several times faster than lazy evaluation, and it never falls back to solvers that use the global random generator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, LinearKernel, MaternKernel, RBFKernel, ScaleKernel

from dspy_hbbops.core.field_validation import normalize_integer_fields, validate_function
from dspy_hbbops.surrogates.features import FeatureMap, whole
from dspy_hbbops.surrogates.fitting import fit_with_adamw, fit_with_lbfgs
from dspy_hbbops.surrogates.networks import LATENT_DIMENSIONS, FeatureExtractor
from dspy_hbbops.surrogates.posterior import Posterior

INITIAL_NOISE = 0.5
MIN_NOISE = 1e-4
MIN_VARIANCE = 1e-12
JITTER = 1e-6

# Maps the number of input dimensions to a kernel.
KernelFactory = Callable[[int], Kernel]


def matern52(dimensions: int) -> Kernel:
    """Return a scaled Matérn 5/2 kernel with one lengthscale for each of `dimensions`."""
    kernel = MaternKernel(nu=2.5, ard_num_dims=dimensions, lengthscale_constraint=_create_log_constraint())
    return ScaleKernel(kernel, outputscale_constraint=_create_log_constraint())


def rbf(dimensions: int) -> Kernel:
    """Return a scaled RBF kernel with one lengthscale for each of `dimensions`."""
    kernel = RBFKernel(ard_num_dims=dimensions, lengthscale_constraint=_create_log_constraint())
    return ScaleKernel(kernel, outputscale_constraint=_create_log_constraint())


def linear(dimensions: int) -> Kernel:
    """Return a linear kernel with one variance for all `dimensions`."""
    return LinearKernel(variance_constraint=_create_log_constraint())


def matern52_for_many_dimensions(dimensions: int) -> Kernel:
    """Return a Matérn 5/2 kernel whose lengthscale prior grows with `dimensions` (Hvarfner et al., 2024)."""
    from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior

    prior = get_covar_module_with_dim_scaled_prior(dimensions).lengthscale_prior
    kernel = MaternKernel(
        nu=2.5, ard_num_dims=dimensions, lengthscale_prior=prior, lengthscale_constraint=_create_log_constraint()
    )
    kernel.lengthscale = prior.mode
    return kernel


def _create_log_constraint() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)


def _solve_lower(factor: torch.Tensor, right_side: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve_triangular(factor, right_side, upper=False)


class GPRegressor(gpytorch.Module):
    """A zero-mean GP on fixed data. Its kernel and noise parameters are logarithms, and may have a batch dimension.

    `known_noise` is added to each observation's fitted noise. With `inducing_indices` into `x`, the kernel is replaced
    by its Nystrom approximation.
    """

    def __init__(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        kernel: Kernel,
        *,
        network: torch.nn.Module | None = None,
        known_noise: torch.Tensor | None = None,
        inducing_indices: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.x = x
        self.y = y
        self.inducing_indices = inducing_indices
        self.known_noise = torch.zeros_like(y) if known_noise is None else known_noise
        self.kernel = kernel.double()
        self.network = network or torch.nn.Identity()
        self.log_noise = torch.nn.Parameter(torch.tensor([math.log(INITIAL_NOISE)], dtype=torch.float64))
        self._prior_terms = list(self.named_priors())

    def get_fitted_noise(self) -> torch.Tensor:
        return self.log_noise.exp() + MIN_NOISE

    def get_noise(self) -> torch.Tensor:
        return self.get_fitted_noise() + self.known_noise

    def compute_log_likelihood(self) -> torch.Tensor:
        """Return the log marginal likelihood plus any log priors: a sum over observations, not a mean."""
        z = self.network(self.x)
        if self.inducing_indices is None:
            factor = self._factorize_covariance(z)
            squared_norm = _solve_lower(factor, self.y[:, None]).square().sum()
            log_likelihood = -0.5 * (squared_norm + len(z) * math.log(2 * math.pi)) - factor.diagonal().log().sum()
        else:
            marginal = torch.distributions.LowRankMultivariateNormal(
                loc=torch.zeros_like(self.y), cov_factor=self._compute_basis(z, z), cov_diag=self.get_noise()
            )
            log_likelihood = marginal.log_prob(self.y)
        log_priors = [prior.log_prob(get_value(module)).sum() for _, module, prior, get_value, _ in self._prior_terms]
        return sum(log_priors, start=log_likelihood)

    @torch.no_grad()
    def posterior(self, x: torch.Tensor) -> Posterior:
        z = self.network(self.x)
        test_z = self.network(x)
        # The posterior covariance is K(test_z, test_z) - reduction.T @ reduction + correction.T @ correction.
        if self.inducing_indices is None:
            factor = self._factorize_covariance(z)
            reduction = _solve_lower(factor, self._compute_covariance(z, test_z))
            correction = reduction[..., :0, :]
            mean = reduction.mT @ _solve_lower(factor, self.y[:, None])
        else:
            noise = self.get_noise()
            basis = self._compute_basis(z, z)
            factor = torch.linalg.cholesky(basis.mT / noise @ basis + torch.eye(len(self.inducing_indices)))
            reduction = self._compute_basis(z, test_z).mT
            correction = _solve_lower(factor, reduction)
            mean = correction.mT @ _solve_lower(factor, basis.mT @ (self.y / noise)[:, None])
        prior_variance = self.kernel.forward(test_z, test_z, diag=True)
        variance = prior_variance - reduction.square().sum(dim=-2) + correction.square().sum(dim=-2)

        def compute_covariance(rows: torch.Tensor) -> torch.Tensor:
            prior_covariance = self._compute_covariance(test_z[rows], test_z[rows]).detach()
            reduced_covariance = prior_covariance - reduction[:, rows].T @ reduction[:, rows]
            return reduced_covariance + correction[:, rows].T @ correction[:, rows]

        return Posterior(mean[..., 0], variance.clamp_min(MIN_VARIANCE).sqrt(), compute_covariance)

    def forward(self, x: torch.Tensor | None = None) -> torch.Tensor | Posterior:
        """Lets `torch.func.functional_call` compute the likelihood or the posterior at other parameter values."""
        return self.compute_log_likelihood() if x is None else self.posterior(x)

    # GPyTorch's own __call__ accepts only tensors and distributions as results.
    __call__ = torch.nn.Module.__call__

    def _compute_covariance(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return self.kernel.forward(left, right).to_dense()

    def _factorize_covariance(self, z: torch.Tensor) -> torch.Tensor:
        return torch.linalg.cholesky(self._compute_covariance(z, z) + torch.diag_embed(self.get_noise()))

    def _compute_basis(self, z: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        inducing_z = z[self.inducing_indices]
        covariance = self._compute_covariance(inducing_z, inducing_z) + JITTER * torch.eye(len(inducing_z))
        return _solve_lower(torch.linalg.cholesky(covariance), self._compute_covariance(inducing_z, points)).mT


@dataclass(frozen=True)
class GaussianProcess:
    """A GP surrogate.

    Args:
        features: The feature map.
        kernel: Maps the number of dimensions to a GPyTorch kernel.
        deep: Pass each embedding through its own network, which is trained with the kernel, as in the paper.
        exact_up_to: The largest number of observations for which the GP is exact.
        inducing_points: The number of random observations that serve as inducing points beyond that.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    features: FeatureMap = whole
    kernel: KernelFactory = matern52
    deep: bool = False
    exact_up_to: int = 1_000
    inducing_points: int = 256

    def __post_init__(self) -> None:
        validate_function("features", self.features, example="parts.whole")
        validate_function("kernel", self.kernel, example="parts.matern52")
        normalize_integer_fields(self, exact_up_to=0, inducing_points=1)

    def fit(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        blocks: int,
        rng: np.random.Generator,
        known_noise: torch.Tensor | None = None,
    ) -> GPRegressor:
        """See `Surrogate.fit`. `known_noise`, of shape [n], is added to the one noise variance that is fitted."""
        inducing_indices = None
        if len(y) > self.exact_up_to:
            inducing_indices = torch.from_numpy(rng.permutation(len(y))[: self.inducing_points])
        network = FeatureExtractor(x.shape[1], blocks, rng) if self.deep else None
        kernel = self.kernel(LATENT_DIMENSIONS if self.deep else x.shape[1])
        model = GPRegressor(x, y, kernel, network=network, known_noise=known_noise, inducing_indices=inducing_indices)
        fit_model = fit_with_adamw if self.deep else fit_with_lbfgs
        fit_model(model, lambda: -model.compute_log_likelihood() / len(y))
        return model
