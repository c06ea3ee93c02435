import pytest
import torch

from benchmarks.orthobo import compare_estimators, compute_agreement, compute_flip_rate, sample_repeats

ESTIMATES = torch.tensor([[3.0, 2.0, 1.0], [3.0, 1.0, 2.0], [2.0, 3.0, 1.0]])


def test_agreement_counts_pairs_of_repeats():
    assert compute_agreement(ESTIMATES) == pytest.approx(1 / 3)


def test_flip_rate_counts_reversed_adjacent_candidates():
    assert compute_flip_rate(ESTIMATES, reference=ESTIMATES[0]) == pytest.approx(2 / 6)


@pytest.mark.slow
def test_estimator_saves_published_variance_only_with_narrow_parameter_distribution():
    wide, narrow = (
        compare_estimators(sample_repeats("Michalewicz10", seed=0, repeat_count=24, max_deviation=max_deviation))
        for max_deviation in (1.0, 0.1)
    )
    assert 0.1 < wide["variance_saved"] < 0.5
    assert 0.5 < narrow["variance_saved"] < narrow["ceiling"]
