"""Acquisition functions of one posterior over m candidates. Each returns m values, of which the highest is proposed.

z    [m]   (posterior mean - best observed score) / posterior standard deviation
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from dspy_hbbops.core.field_validation import normalize_real_field
from dspy_hbbops.surrogates.posterior import Posterior

# A joint sample takes cubic time, so it covers only the candidates with the highest upper confidence bounds.
MAX_THOMPSON_CANDIDATES = 1_000
MIN_DELTA = 1e-12


@dataclass(frozen=True)
class Query:
    """What an acquisition function needs besides the posterior.

    Attributes:
        best: The best standardized score so far.
        observations: The number of scores that the surrogate was fitted on.
        rng: The only source of randomness.
    """

    best: float
    observations: int
    rng: np.random.Generator


Acquisition = Callable[[Posterior, Query], torch.Tensor]


def log_ei(posterior: Posterior, query: Query) -> torch.Tensor:
    """Return the logarithm of expected improvement, which still ranks candidates where EI underflows to zero."""
    z = (posterior.mean - query.best) / posterior.deviation
    log_density = -0.5 * (z.square() + math.log(2 * math.pi))
    direct = (log_density.exp() + z * torch.special.ndtr(z)).log()
    # Below z = -1 the two terms cancel, so the density is factored out. Below -1000 that loses its precision too.
    factored = log_density + (z * math.sqrt(math.pi / 2) * torch.special.erfcx(-z / math.sqrt(2))).log1p()
    asymptote = log_density - z.square().log()
    return torch.where(z > -1, direct, torch.where(z > -1e3, factored, asymptote)) + posterior.deviation.log()


def log_pi(posterior: Posterior, query: Query) -> torch.Tensor:
    """Return the logarithm of the probability of improvement."""
    return torch.special.log_ndtr((posterior.mean - query.best) / posterior.deviation)


@dataclass(frozen=True)
class UCB:
    """The upper confidence bound: the mean plus `kappa` standard deviations.

    Args:
        kappa: The coefficient, or None for the schedule of Srinivas et al. (2010) for a finite pool.
        delta: That schedule's failure probability.

    Raises:
        InputError: An argument is not a finite number or is out of range.
    """

    kappa: float | None = 2.0
    delta: float = 0.1

    def __post_init__(self) -> None:
        if self.kappa is not None:
            normalize_real_field(self, "kappa", minimum=0)
        normalize_real_field(self, "delta", minimum=MIN_DELTA, maximum=1)

    def __call__(self, posterior: Posterior, query: Query) -> torch.Tensor:
        kappa = self.kappa
        if kappa is None:
            candidate_count = len(posterior.mean)
            kappa = math.sqrt(2 * math.log(candidate_count * (query.observations * math.pi) ** 2 / (6 * self.delta)))
        return posterior.mean + kappa * posterior.deviation


def thompson(posterior: Posterior, query: Query) -> torch.Tensor:
    """Return one joint sample. Proposals from the same posterior differ, which diversifies a batch."""
    normals = torch.from_numpy(query.rng.standard_normal(len(posterior.mean)))
    if posterior.covariance is None:
        return posterior.mean + posterior.deviation * normals
    upper_bounds = posterior.mean + 2 * posterior.deviation
    indices = upper_bounds.topk(min(MAX_THOMPSON_CANDIDATES, len(normals))).indices
    # Near-duplicate prompts make the covariance too close to singular for a Cholesky factorization.
    eigenvalues, eigenvectors = torch.linalg.eigh(posterior.covariance(indices))
    sample = posterior.mean[indices] + eigenvectors @ (eigenvalues.clamp_min(0).sqrt() * normals[indices])
    return torch.full_like(posterior.mean, -math.inf).index_put((indices,), sample)
