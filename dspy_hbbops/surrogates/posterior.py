"""The interface of a surrogate, and its posterior over candidates.

n observations, m candidates, d features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from dspy_hbbops.surrogates.features import FeatureMap

# Fits amplify rounding errors in their targets, and those errors depend on the metric's offset.
TARGET_DECIMALS = 6


@dataclass(frozen=True)
class Posterior:
    """A Gaussian distribution over the standardized scores of m candidates.

    Attributes:
        mean: The means, of shape [m].
        deviation: The standard deviations, of shape [m].
        covariance: Maps k row indices to their covariance, of shape [k, k]. None means independent candidates.
    """

    mean: torch.Tensor
    deviation: torch.Tensor
    covariance: Callable[[torch.Tensor], torch.Tensor] | None = None


class FittedSurrogate(Protocol):
    def posterior(self, x: torch.Tensor) -> Posterior:
        """Predict the scores of candidates.

        Args:
            x: Their features, of shape [m, d].

        Returns:
            The posterior over their standardized scores.
        """


@runtime_checkable
class Surrogate(Protocol):
    """The settings of a model that predicts a candidate's mean score from its features."""

    @property
    def features(self) -> FeatureMap:
        """The feature map that computes `x`."""

    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, rng: np.random.Generator) -> FittedSurrogate:
        """Fit a new model.

        Args:
            x: The features of the observed candidates, of shape [n, d].
            y: Their standardized mean scores, of shape [n].
            blocks: The number of embeddings of equal width that are concatenated in a row of `x`.
            rng: The only source of randomness.

        Returns:
            The fitted model.

        Raises:
            ArithmeticError: The fit failed. The search continues without it, as after a RuntimeError or ValueError.
        """


def standardize(values: Sequence[float]) -> torch.Tensor:
    """Return the values with zero mean and unit variance, or zeros if they are all equal."""
    y = torch.tensor(values, dtype=torch.float64)
    if y.max() == y.min():
        return torch.zeros_like(y)
    standardized = (y - y.mean()) / y.std()
    return standardized.round(decimals=TARGET_DECIMALS)
