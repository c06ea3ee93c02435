import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import fabolas
from dspy_hbbops import InputError, parts, select_prompt
from dspy_hbbops.surrogates import fitting
from dspy_hbbops.surrogates.regression_ensemble import predict_with_ensemble

PEAK_INDEX = 137
COMPOSED_PROPOSERS = {
    "thompson": parts.ModelProposer(parts.GaussianProcess(kernel=parts.rbf), parts.thompson),
    "inducing-points": parts.ModelProposer(parts.GaussianProcess(exact_up_to=10), parts.UCB(None)),
    "log-pi": parts.ModelProposer(acquisition=parts.log_pi),
}


@functools.cache
def compute_regret(method, n_examples=1):
    """Search with the calls for 20 of 200 candidates, whose score falls with their distance from PEAK_INDEX."""

    def encode_numbers(texts):
        return [[float(text) if text.isdigit() else 0.0] for text in texts]

    def score(prompt, example):
        return -abs(prompt.instruction_index - PEAK_INDEX)

    instructions = map(str, range(200))
    return -select_prompt(
        instructions, [], range(n_examples), score, 20 * n_examples, method, encoder=encode_numbers
    ).score


@pytest.mark.parametrize("n_examples", [1, 40])
def test_random_search_misses_peak(n_examples):
    assert compute_regret("random", n_examples) > 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["paper", "bo", "hdbo", "bopca", "turbo", "orthobo"])
def test_named_method_finds_peak(method, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EPOCHS", 50)
    assert compute_regret(method) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPOSED_PROPOSERS)
def test_composed_method_finds_peak(name):
    assert compute_regret(parts.FullFidelity(COMPOSED_PROPOSERS[name])) <= 1


@pytest.mark.slow
def test_fabolas_finds_peak_with_partial_evaluations():
    assert compute_regret("fabolas", n_examples=40) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_fabolas_trusts_own_scores_when_features_are_uninformative(seed):
    # A typical candidate of this problem has a regret of over 40 points.
    assert fabolas.run_search("binary scores, shuffled features", "fabolas", seed)["regret"] < 20


@pytest.mark.parametrize(
    ("scores", "expected_side_length"),
    [
        pytest.param([1, 2], 0.8, id="two-successes"),
        pytest.param([1, 2, 3], 1.6, id="three-successes"),
        pytest.param([1, 2, 3, 4, 5, 6], 1.6, id="upper-bound"),
        pytest.param([0] * 4, 0.4, id="four-failures"),
        pytest.param([0, 0, 0, 1, 0], 0.8, id="interrupted-failures"),
        pytest.param([0] * 28, 0.8, id="restart"),
    ],
)
def test_trust_region_side_length_follows_scores(scores, expected_side_length):
    assert parts.TrustRegionProposer(initial=1).compute_side_length([0, *scores]) == expected_side_length


@pytest.mark.slow
def test_regression_ensemble_removes_noise_from_means():
    rng = np.random.default_rng(0)
    x = rng.random((120, 4))
    noisy_means = x[:, 0] + 0.25 * rng.normal(size=120)
    assert np.corrcoef(noisy_means, x[:, 0])[0, 1] < 0.9
    assert np.corrcoef(predict_with_ensemble(x, noisy_means, rng), x[:, 0])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("component", "name", "value"),
    [
        (parts.ModelProposer, "random_share", 1.5),
        (parts.OrthogonalProposer, "draws", 1),
        (parts.OrthogonalProposer, "kernels", ()),
        (parts.OrthogonalProposer, "surrogate", parts.NeuralBandit()),
        (parts.CostAware, "eta", 1),
        (parts.CostAware, "rounds", 0),
        (parts.Hyperband, "eta", 1),
        (parts.Hyperband, "eta", 2.5),
        (parts.Hyperband, "b_min", 0),
        (parts.UCB, "delta", 0),
    ],
)
def test_component_rejects_out_of_range_setting(component, name, value):
    with pytest.raises(InputError, match=name):
        component(**{name: value})


@pytest.mark.slow
def test_custom_method_example_finds_best_prompt():
    best = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_method.py"))["result"].best
    assert (best.instruction_index, best.demo_set_index) == (3, 4)
