"""Choosing the evaluations that most reduce the posterior variance between the candidates that may be the best.

This is a greedy A-optimal design. It compares candidates on examples whose result is uncertain, so it skips the
examples that all solve or all fail, and it pairs a candidate with its closest relatives.

Symbols and shapes:
    M, S, J     the numbers of options, of shortlisted options and of examples
    K           the number of contrasts: principal components of the weighted differences in quality between the
                options that may be the best, each scaled to a posterior variance of 1
    loading     [K]: one evaluation adds its outer product to the precision of the contrasts
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dspy_hbbops.surrogates.censored_model import LIKELIHOOD_VARIANCE, LatentPosterior

MAX_CONTRASTS = 8
# A batch is chosen in about this many greedy steps, each of which gives one candidate its best examples.
STEPS_PER_BATCH = 8
# Evaluations of one example are correlated, so each one that is still pending discounts the next.
PENDING_DISCOUNT = 0.65


@dataclass(frozen=True)
class EvaluationForecast:
    """What the posterior expects of each shortlisted option on each example."""

    contrast_variances: np.ndarray  # [K]
    loadings: np.ndarray  # [J, S, K]
    low_score_probabilities: np.ndarray  # [J, S]: of a score below the middle of the range

    def compute_variance_reductions(self, precision: np.ndarray | None = None) -> np.ndarray:
        """Return the value [J, S] of each evaluation, once earlier ones have raised the contrasts' precision [K, K]."""
        loadings = self.loadings.reshape(-1, len(self.contrast_variances))
        if precision is not None:
            loadings = loadings @ np.linalg.inv(precision)
        return (loadings**2 @ self.contrast_variances).reshape(self.loadings.shape[:2])


def forecast_evaluations(
    posterior: LatentPosterior,
    *,
    mean: np.ndarray,
    covariance: np.ndarray,
    noise: np.ndarray,
    option_weights: np.ndarray,
    shortlist: np.ndarray,
    example_count: int,
) -> EvaluationForecast:
    """Predict the evaluations of `shortlist` on every example.

    Args:
        posterior: The fitted model, whose evaluated candidates are the first options.
        mean: The posterior mean of each option's quality [M].
        covariance: Its posterior covariance [M, M].
        noise: The noise covariance between the options [M, M].
        option_weights: How much each option's quality matters [M].
        shortlist: The indices of the options that may be evaluated [S].
        example_count: J.
    """
    contrast_variances, contrast_covariance = _compute_contrasts(covariance, option_weights)
    loadings = np.tile(contrast_covariance[shortlist], (example_count, 1, 1))
    latent_mean = np.tile(mean[shortlist], (example_count, 1))
    noise_variance = np.ones_like(latent_mean)
    shortlist_noise = noise[:, shortlist]
    for solution in posterior.solutions:
        block = solution.block
        cross = shortlist_noise[block.candidate_indices]
        regression = solution.inverse @ cross
        latent_mean[block.example_indices] += (solution.residual_weights[:, None] @ cross)[:, 0]
        noise_variance[block.example_indices] -= (regression * cross).sum(axis=1)
        loadings[block.example_indices] -= regression.mT @ contrast_covariance[block.candidate_indices]
    noise_variance = np.maximum(noise_variance, 0) + LIKELIHOOD_VARIANCE
    deviation = np.sqrt(noise_variance + np.einsum("jsk,jsk->js", loadings, loadings))
    link = posterior.link
    information = link.compute_information(latent_mean, deviation)
    loadings *= np.sqrt(information / noise_variance)[:, :, None]
    midpoint = link.to_latent((link.minimum + link.maximum) / 2)
    return EvaluationForecast(contrast_variances, loadings, ndtr((midpoint - latent_mean) / deviation))


def allocate_batch(forecast: EvaluationForecast, priorities: np.ndarray, batch_size: int) -> dict[int, list[int]]:
    """Return up to `batch_size` evaluations, as the examples for each index into the shortlist.

    `priorities` [J, S] multiplies each evaluation's value, and is 0 for those that must not be chosen.
    """
    priorities = priorities.copy()
    precision = np.eye(len(forecast.contrast_variances))
    step_size = max(1, round(batch_size / STEPS_PER_BATCH))
    batch: dict[int, list[int]] = {}
    while batch_size > 0 and priorities.any():
        count = min(step_size, batch_size, len(priorities))
        values = normalize_values(forecast.compute_variance_reductions(precision) * priorities, priorities > 0)
        column = int(np.partition(values, -count, axis=0)[-count:].sum(axis=0).argmax())
        examples = np.argsort(-values[:, column], kind="stable")[:count]
        examples = examples[priorities[examples, column] > 0]
        batch.setdefault(column, []).extend(examples.tolist())
        batch_size -= len(examples)
        priorities[examples] *= PENDING_DISCOUNT
        priorities[examples, column] = 0
        loadings = forecast.loadings[examples, column]
        precision += loadings.T @ loadings
    return batch


def normalize_values(values: np.ndarray, is_available: np.ndarray) -> np.ndarray:
    """Return integers that are positive where `is_available`, so that ties break by index, not by rounding error."""
    return np.round(values * (1e6 / max(values.max(), 1e-300))) + is_available


def _compute_contrasts(covariance: np.ndarray, option_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each contrast's variance before scaling [K], and its covariance with each option's quality [M, K]."""
    indices = np.flatnonzero(option_weights)
    weights = option_weights[indices] / option_weights.sum()
    differences = np.sqrt(weights)[:, None] * (np.eye(len(indices)) - weights)
    cross = differences @ covariance[indices]
    variances, directions = np.linalg.eigh(cross[:, indices] @ differences.T)
    # The differences sum to zero, so the smallest eigenvalue is zero.
    count = min(MAX_CONTRASTS, max(1, len(indices) - 1))
    variances = np.maximum(variances[-count:], 1e-12)
    return variances, cross.T @ directions[:, -count:] / np.sqrt(variances)
