"""Fitting the weights of a covariance that is a weighted sum of fixed components."""

import numpy as np


def update_variance_weights(
    weights: np.ndarray, *, observed: np.ndarray, expected: np.ndarray, prior: np.ndarray, prior_count: float
) -> np.ndarray:
    """Return the weights after one step of MacKay's fixed-point iteration on the marginal likelihood.

    The gamma prior lets a weight shrink toward zero, but not collapse in one step.

    Args:
        weights: The current weights.
        observed: For each component K, r' K r, where r is the inverse covariance times the residuals.
        expected: The expectation of `observed` under the current weights: the trace of K times the inverse covariance.
        prior: The weights' prior means.
        prior_count: How many observations the prior is worth.
    """
    numerator = weights * np.maximum(observed, 0) + prior_count
    return numerator / (np.maximum(expected, 0) + prior_count / np.maximum(prior, 1e-30))
