"""The paired interval's coverage, by simulation."""

import numpy as np
import pytest

from dspy_hbbops.core.statistics import PairedComparison

SIMULATION_COUNT = 1_000
# 95%, less three standard errors of the simulation.
MIN_COVERAGE = 0.95 - 3 * (0.95 * 0.05 / SIMULATION_COUNT) ** 0.5
BETTER_SCORES = [1] * 70 + [0] * 30
WORSE_SCORES = [1] * 55 + [0] * 45


def measure_coverage(draw_scores, true_difference):
    intervals = [PairedComparison.from_scores(*draw_scores()).difference for _ in range(SIMULATION_COUNT)]
    return np.mean([interval.low <= true_difference <= interval.high for interval in intervals])


@pytest.mark.slow
@pytest.mark.parametrize("example_count", [10, 40, 300])
@pytest.mark.parametrize(("win_rate", "loss_rate"), [(0.1, 0.1), (0.3, 0.05), (0.03, 0.0), (0.8, 0.02)])
def test_interval_covers_difference_of_binary_scores(example_count, win_rate, loss_rate):
    rng = np.random.default_rng(0)

    def draw_scores():
        draws = rng.random(example_count)
        return (draws < win_rate).astype(float), (draws > 1 - loss_rate).astype(float)

    assert measure_coverage(draw_scores, win_rate - loss_rate) >= MIN_COVERAGE


@pytest.mark.parametrize("example_count", [10, 300])
def test_interval_covers_difference_of_skewed_scores(example_count):
    rng = np.random.default_rng(0)

    def draw_scores():
        return -rng.exponential(20, example_count), -rng.exponential(50, example_count)

    assert measure_coverage(draw_scores, true_difference=30) >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("winner", "original", "expected_verdict"),
    [
        (BETTER_SCORES, WORSE_SCORES, "better than the original"),
        (WORSE_SCORES, BETTER_SCORES, "worse than the original"),
        ([1, 1], [0, 0], "no clear difference"),
    ],
)
def test_verdict_follows_interval(winner, original, expected_verdict):
    assert PairedComparison.from_scores(winner, original).verdict == expected_verdict
