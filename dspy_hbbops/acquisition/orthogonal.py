"""OrthoBO's estimator (Schröder et al., 2026): EI averaged over parameter draws, with a control variate.

values      [S, m]   the EI of m candidates under S draws
controls    [S, C]   the control variates, each with an expectation of zero
gamma       [m, C]   the coefficients of the controls
train_x     [n, d]   features of the n observations
x           [m, d]   features of the candidates
"""

from dataclasses import dataclass

import numpy as np
import torch

from dspy_hbbops.acquisition.analytic import Query, log_ei
from dspy_hbbops.surrogates.laplace import LaplaceApproximation

# The fraction of the observations in the TPE's upper group.
TPE_TOP_FRACTION = 0.25
# The ridge penalty, divided by the number of controls. The controls have unit variance.
RIDGE_PENALTY_PER_CONTROL = 0.5
# EI is so skewed that one large draw would decide a regression on it. This root of it is nearly linear in the controls.
ROOT_DEGREE = 5


@dataclass(frozen=True)
class Draws:
    values: torch.Tensor
    controls: torch.Tensor

    def compute_plain_mean(self) -> torch.Tensor:
        return self.values.mean(dim=0)

    def compute_orthogonal_mean(self) -> torch.Tensor:
        """Return the mean of values - gamma . controls, with gamma fitted for each draw on the other draws only.

        A gamma that was fitted on the draw that it corrects would bias the mean. By Stein's lemma gamma is the mean
        gradient of the values in the controls: a ridge regression's slope for their root, times the chain rule's
        factor. The regression's leave-one-out coefficients follow from its residuals and leverages.
        """
        draw_count, control_count = self.controls.shape
        roots = self.values ** (1 / ROOT_DEGREE)
        design = torch.hstack([torch.ones(draw_count, 1, dtype=self.controls.dtype), self.controls])
        penalties = design.new_full((1 + control_count,), RIDGE_PENALTY_PER_CONTROL * control_count)
        penalties[0] = 0
        influence = torch.linalg.solve(design.T @ design + penalties.diag(), design.T)
        coefficients = influence @ roots
        leverages = (design * influence.T).sum(dim=1, keepdim=True)
        left_out_residuals = (roots - design @ coefficients) / (1 - leverages)
        left_out_intercepts = coefficients[0] - influence[0][:, None] * left_out_residuals
        root_corrections = roots - left_out_residuals - left_out_intercepts
        derivatives = ROOT_DEGREE * roots ** (ROOT_DEGREE - 1)
        left_out_derivatives = (derivatives.sum(dim=0) - derivatives) / (draw_count - 1)
        return (self.values - left_out_derivatives * root_corrections).mean(dim=0)


def sample_gp_draws(laplace: LaplaceApproximation, x: torch.Tensor, query: Query, draw_count: int) -> Draws:
    """Return EI under draws of a GP's parameters.

    The score function of a Gaussian is a linear map of the standard normals behind the draws, so those serve as the
    controls: the correction is the same, and their covariance is the identity.
    """
    normals = torch.from_numpy(query.rng.standard_normal((draw_count, len(laplace.mode))))
    return Draws(values=log_ei(laplace.compute_posteriors(x, normals), query).exp(), controls=normals)


def sample_tpe_draws(
    train_x: torch.Tensor, y: torch.Tensor, x: torch.Tensor, rng: np.random.Generator, draw_count: int
) -> Draws:
    """Return a tree-structured Parzen estimator's EI under bootstrap resamples.

    It has no gradient, so its controls are statistics of the resample, centered on their values in the data, which are
    their exact expectations.
    """
    n, d = train_x.shape
    resample_counts = torch.from_numpy(rng.multinomial(n, np.full(n, 1 / n), size=draw_count)).to(y.dtype)
    threshold = y.quantile(1 - TPE_TOP_FRACTION)
    top_indicators = (y >= threshold).to(y.dtype)
    improvements = (y - threshold).clamp_min(0)
    bandwidths = train_x.std(dim=0).clamp_min(1e-6) * n ** (-1 / (d + 4)) * d**0.5
    similarities = (-0.5 * torch.cdist(train_x / bandwidths, x / bandwidths).square()).exp()
    # One pseudo-observation gives distant candidates the base rate.
    top_weights = resample_counts * top_indicators @ similarities + TPE_TOP_FRACTION
    top_probabilities = top_weights / (resample_counts @ similarities + 1)
    mean_improvements = resample_counts @ improvements / (n * TPE_TOP_FRACTION)
    statistics = torch.stack([top_indicators, improvements, y], dim=1)
    standardized = (statistics - statistics.mean(dim=0)) / statistics.std(dim=0, correction=0).clamp_min(1e-9)
    return Draws(
        values=top_probabilities * mean_improvements[:, None], controls=resample_counts @ standardized / n**0.5
    )
