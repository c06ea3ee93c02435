"""A Gaussian approximation to the posterior over a GP's log kernel and noise parameters.

point              [P]      the P parameters, concatenated
mode               [P]      the maximum of the posterior density
covariance_root    [P, P]   maps standard normals to offsets from the mode
normals            [S, P]   S draws of standard normals
"""

import torch
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from dspy_hbbops.surrogates.fitting import fit_with_lbfgs
from dspy_hbbops.surrogates.gp import GPRegressor, KernelFactory
from dspy_hbbops.surrogates.posterior import Posterior

# A normal prior around the initial log parameters. Without one, directions that the data leave flat have no scale.
PRIOR_DEVIATION = 1.0


class LaplaceApproximation:
    """Fits a GP to `x` as given, so a network that produced `x` stays frozen.

    `max_deviation` caps the standard deviation in every direction. A small cap understates the uncertainty.
    """

    def __init__(
        self, x: torch.Tensor, y: torch.Tensor, kernel: KernelFactory, max_deviation: float = PRIOR_DEVIATION
    ) -> None:
        self.model = GPRegressor(x, y, kernel(x.shape[1]))
        parameters = list(self.model.parameters())
        self._prior_mean = parameters_to_vector(parameters).detach()
        fit_with_lbfgs(self.model, lambda: -self.compute_log_density(parameters_to_vector(parameters)) / len(y))
        self.mode = parameters_to_vector(parameters).detach()
        precision = -torch.autograd.functional.hessian(self.compute_log_density, self.mode, vectorize=True)
        eigenvalues, eigenvectors = torch.linalg.eigh(precision)
        # Away from the exact mode an eigenvalue can be negative, so the cap also keeps the covariance valid.
        self.covariance_root = eigenvectors / eigenvalues.clamp_min(max_deviation**-2).sqrt()

    def compute_log_density(self, point: torch.Tensor) -> torch.Tensor:
        log_prior = -0.5 * ((point - self._prior_mean) / PRIOR_DEVIATION).square().sum()
        return functional_call(self.model, self._unflatten_parameters(point), ()) + log_prior

    def compute_posteriors(self, x: torch.Tensor, normals: torch.Tensor) -> Posterior:
        """Return the posterior at `x` for each row of `normals`, stacked along a leading dimension."""
        points = self.mode + normals @ self.covariance_root.T
        return functional_call(self.model, self._unflatten_parameters(points), (x,))

    def _unflatten_parameters(self, points: torch.Tensor) -> dict[str, torch.Tensor]:
        parameters = dict(self.model.named_parameters())
        chunks = points.split([parameter.numel() for parameter in parameters.values()], dim=-1)
        return {
            name: chunk.reshape((*points.shape[:-1], *parameter.shape))
            for (name, parameter), chunk in zip(parameters.items(), chunks, strict=True)
        }
