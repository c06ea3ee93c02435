"""Minimizing a loss with autograd. The parameters end at the best point evaluated, even if a later step fails."""

import contextlib
import math
from collections.abc import Callable, Iterator

import scipy.optimize
import torch
from botorch.optim.closures import ForwardBackwardClosure, NdarrayOptimizationClosure
from botorch.optim.core import torch_minimize

LossFunction = Callable[[], torch.Tensor]

LEARNING_RATE = 0.01
MAX_EPOCHS = 3_000
EARLY_STOPPING_EPOCHS = 10
MAX_LBFGS_STEPS = 50
LBFGS_TOLERANCE = 1e-5
# Kernel parameters are logarithms, which only overflow beyond this bound.
MAX_LOG_PARAMETER = 12.0


def fit_with_adamw(module: torch.nn.Module, compute_loss: LossFunction, max_epochs: int = MAX_EPOCHS) -> None:
    """Train `module` until the loss has not improved for EARLY_STOPPING_EPOCHS, for at most `max_epochs`.

    Raises:
        FloatingPointError: The loss cannot be computed at the initial parameters.
    """
    with _restore_best_parameters(module, compute_loss) as checkpoint:
        optimizer = torch.optim.AdamW(checkpoint.parameters.values(), lr=LEARNING_RATE, fused=True)
        torch_minimize(
            ForwardBackwardClosure(checkpoint.evaluate_loss, checkpoint.parameters),
            checkpoint.parameters,
            optimizer=optimizer,
            step_limit=min(max_epochs, MAX_EPOCHS),
            stopping_criterion=_EarlyStopping(checkpoint),
        )


def fit_with_lbfgs(module: torch.nn.Module, compute_loss: LossFunction) -> None:
    """Fit the log parameters of `module` with L-BFGS-B.

    Raises:
        FloatingPointError: The loss cannot be computed at the initial parameters.
    """
    with _restore_best_parameters(module, compute_loss) as checkpoint:
        closure = ForwardBackwardClosure(checkpoint.evaluate_loss, checkpoint.parameters)
        objective = NdarrayOptimizationClosure(closure, checkpoint.parameters)
        # BoTorch's scipy_minimize would add a warning filter and change the BLAS thread count of the whole process.
        scipy.optimize.minimize(
            objective,
            objective.state,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(-MAX_LOG_PARAMETER, MAX_LOG_PARAMETER),
            options={"maxiter": MAX_LBFGS_STEPS, "ftol": LBFGS_TOLERANCE},
        )


class _Checkpoint:
    """Evaluates the loss, and keeps a copy of the trainable parameters at its minimum so far."""

    def __init__(self, module: torch.nn.Module, compute_loss: LossFunction) -> None:
        self.parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self.best_values: dict[str, torch.Tensor] = {}
        self.steps_since_improvement = 0
        self._compute_loss = compute_loss
        self._min_loss = math.inf

    def evaluate_loss(self) -> torch.Tensor:
        try:
            loss = self._compute_loss()
        except torch.linalg.LinAlgError as error:
            raise FloatingPointError(str(error)) from error
        loss_value = loss.item()
        if not math.isfinite(loss_value):
            raise FloatingPointError(f"the loss is {loss_value}")
        self.steps_since_improvement += 1
        if loss_value < self._min_loss:
            self._min_loss = loss_value
            self.best_values = {name: value.detach().clone() for name, value in self.parameters.items()}
            self.steps_since_improvement = 0
        return loss


class _EarlyStopping:
    """The paper's stopping rule as a BoTorch `StoppingCriterion`."""

    def __init__(self, checkpoint: _Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __call__(self, loss: torch.Tensor) -> bool:
        return self._checkpoint.steps_since_improvement >= EARLY_STOPPING_EPOCHS

    def reset(self) -> None:
        self._checkpoint.steps_since_improvement = 0


@contextlib.contextmanager
def _restore_best_parameters(module: torch.nn.Module, compute_loss: LossFunction) -> Iterator[_Checkpoint]:
    checkpoint = _Checkpoint(module, compute_loss)
    try:
        yield checkpoint
    except FloatingPointError as error:
        if not checkpoint.best_values:
            raise FloatingPointError(f"the fit failed at the initial parameters: {error}") from error
    with torch.no_grad():
        for name, value in checkpoint.best_values.items():
            checkpoint.parameters[name].copy_(value)
