"""NeuralUCB's model, as EASE uses it (Wu et al., 2024): a network for the mean, its gradients for the variance.

x          [m, d]   features of the candidates to predict
train_x    [n, d]   features of the observations
g                   the gradient of the network's output with respect to its weights, at one row
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dspy_hbbops.core.field_validation import normalize_integer_fields, validate_function
from dspy_hbbops.surrogates.features import FeatureMap, whole
from dspy_hbbops.surrogates.fitting import fit_with_adamw
from dspy_hbbops.surrogates.networks import build_mlp
from dspy_hbbops.surrogates.posterior import Posterior


@dataclass(frozen=True)
class NeuralBandit:
    """A surrogate with one hidden layer and a diagonal covariance over its weights.

    Args:
        features: The feature map.
        width: The number of hidden units.
        epochs: The maximum number of epochs of a fit, up to 3,000.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    features: FeatureMap = whole
    width: int = 100
    epochs: int = 300

    def __post_init__(self) -> None:
        validate_function("features", self.features, example="parts.whole")
        normalize_integer_fields(self, width=1, epochs=1)

    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, rng: np.random.Generator) -> "FittedBandit":
        """See `Surrogate.fit`."""
        network = build_mlp([x.shape[1], self.width, 1], rng).double()
        fit_with_adamw(network, lambda: (network(x)[:, 0] - y).square().mean(), max_epochs=self.epochs)
        return FittedBandit(network, train_x=x)


class _GradientFactors(NamedTuple):
    """For each row, a layer's g^2 is the outer product of these two, so it is never materialized."""

    inputs: torch.Tensor
    outputs: torch.Tensor


@dataclass(frozen=True)
class FittedBandit:
    network: torch.nn.Sequential
    train_x: torch.Tensor

    @torch.no_grad()
    def posterior(self, x: torch.Tensor) -> Posterior:
        """The variance is the sum over weights of g^2 / (1 + the sum of g^2 over the observations)."""
        variance = torch.zeros(len(x), dtype=x.dtype)
        for train, test in zip(self._factorize_gradients(self.train_x), self._factorize_gradients(x), strict=True):
            precision = 1 + train.outputs.T @ train.inputs
            variance += (test.outputs @ precision.reciprocal() * test.inputs).sum(dim=1)
        return Posterior(self.network(x)[:, 0], variance.sqrt())

    def _factorize_gradients(self, x: torch.Tensor) -> list[_GradientFactors]:
        hidden = self.network[:2](x)
        hidden_gradient = torch.where(hidden > 0, self.network.get_parameter("2.weight"), 0.0)
        ones = torch.ones(len(x), 1, dtype=x.dtype)
        return [
            _GradientFactors(inputs=torch.hstack([x, ones]).square(), outputs=hidden_gradient.square()),
            _GradientFactors(inputs=torch.hstack([hidden, ones]).square(), outputs=ones),
        ]
