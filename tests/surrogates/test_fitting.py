import math

import numpy as np
import pytest
import torch

from dspy_hbbops.surrogates.fitting import fit_with_adamw, fit_with_lbfgs
from dspy_hbbops.surrogates.neural_bandit import NeuralBandit


class ScriptedLoss(torch.nn.Module):
    """Returns the given losses in order, each with a gradient of one, and records where it was evaluated."""

    def __init__(self, losses):
        super().__init__()
        self.parameter = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        self.losses = iter(losses)
        self.points = []

    def forward(self):
        self.points.append(self.parameter.item())
        loss = next(self.losses)
        if isinstance(loss, Exception):
            raise loss
        return loss + (self.parameter - self.parameter.detach()).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("later_loss", "expected_evaluation_count"),
    [
        pytest.param(5.0, 13, id="early-stopping"),
        pytest.param(math.nan, 4, id="nan"),
        pytest.param(torch.linalg.LinAlgError("singular"), 4, id="failed-factorization"),
    ],
)
def test_adamw_restores_best_parameters(later_loss, expected_evaluation_count):
    module = ScriptedLoss([3.0, 2.0, 1.0] + [later_loss] * 50)
    fit_with_adamw(module, module)
    assert len(module.points) == expected_evaluation_count
    assert module.parameter.item() == module.points[2]
    assert module.points[1] == pytest.approx(-0.01)


def test_lbfgs_restores_best_parameters_after_failure():
    module = ScriptedLoss([3.0, 2.0, math.nan])
    fit_with_lbfgs(module, module)
    assert module.parameter.item() == module.points[1] != module.points[2]


@pytest.mark.parametrize("fit_model", [pytest.param(fit_with_adamw, marks=pytest.mark.slow), fit_with_lbfgs])
def test_fit_raises_if_initial_loss_is_not_finite(fit_model):
    module = ScriptedLoss([math.inf])
    with pytest.raises(FloatingPointError, match="initial parameters: the loss is inf"):
        fit_model(module, module)


@pytest.mark.slow
def test_neural_bandit_variance_matches_explicit_gradients():
    rng = np.random.default_rng(0)
    train_x, test_x = torch.from_numpy(rng.random((2, 6, 4)))
    bandit = NeuralBandit(width=8).fit(train_x, train_x[:, 0], blocks=1, rng=rng)

    def compute_squared_gradients(rows):
        gradients = [torch.autograd.grad(bandit.network(row), list(bandit.network.parameters())) for row in rows]
        return torch.stack([torch.nn.utils.parameters_to_vector(gradient) for gradient in gradients]).square()

    expected = (compute_squared_gradients(test_x) / (1 + compute_squared_gradients(train_x).sum(dim=0))).sum(dim=1)
    torch.testing.assert_close(bandit.posterior(test_x).deviation.square(), expected)
    torch.testing.assert_close(bandit.posterior(train_x).mean, train_x[:, 0], atol=0.05, rtol=0)
