"""Intervals for scores measured on a test set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95
RESAMPLE_COUNT = 1_000


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float


def compute_mean_interval(values: Sequence[float] | np.ndarray, lowest: float, highest: float) -> Interval:
    """Return a 95% t interval for the mean of values that lie between `lowest` and `highest`.

    Half an observation is added at each extreme, as in Agresti and Min's interval for paired proportions.
    Without it, a few examples that all agree would give an interval of no width.
    """
    from scipy.special import stdtrit

    padded_values = np.concatenate([values, [lowest, highest]])
    weights = np.concatenate([np.ones(len(values)), [0.5, 0.5]])
    center = np.average(padded_values, weights=weights)
    variance = np.average((padded_values - center) ** 2, weights=weights)
    half_width = stdtrit(len(values), (1 + CONFIDENCE) / 2) * np.sqrt(variance / len(values))
    low = max(lowest, float(center - half_width))
    high = min(highest, float(center + half_width))
    return Interval(float(np.mean(values)), low, high)


def compute_bootstrap_interval(statistic: Callable[[np.ndarray], float], sample_size: int, seed: int) -> Interval:
    """Return the 95% percentile interval of `statistic`, a function of example indices that may be undefined."""
    rng = np.random.default_rng(seed)
    value = statistic(np.arange(sample_size))
    resampled_values = np.array([statistic(rng.integers(sample_size, size=sample_size)) for _ in range(RESAMPLE_COUNT)])
    finite_values = [value, *resampled_values[np.isfinite(resampled_values)]]
    low, high = np.quantile(finite_values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(value, float(low), float(high))


@dataclass(frozen=True)
class PairedComparison:
    """The winner against the original on the same held-out examples."""

    winner: float
    original: float
    difference: Interval
    examples: int

    @classmethod
    def from_scores(cls, winner: Sequence[float], original: Sequence[float]) -> "PairedComparison":
        span = float(np.ptp([*winner, *original])) or 1.0
        difference = compute_mean_interval(np.subtract(winner, original), -span, span)
        return cls(float(np.mean(winner)), float(np.mean(original)), difference, len(winner))

    @property
    def verdict(self) -> str:
        if self.difference.low > 0:
            return "better than the original"
        return "worse than the original" if self.difference.high < 0 else "no clear difference"
