"""The published methods and baselines, each a combination of shared components."""

import math
from collections.abc import Sequence

import numpy as np

from dspy_hbbops.acquisition.analytic import UCB
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.methods.base import Method, Problem
from dspy_hbbops.methods.baselines.cost_aware import CostAware
from dspy_hbbops.methods.baselines.model_proposers import (
    PAPER_SURROGATE,
    ModelProposer,
    OrthogonalProposer,
    TrustRegionProposer,
    build_features,
)
from dspy_hbbops.methods.baselines.schedulers import FullFidelity, Hyperband, SuccessiveHalving
from dspy_hbbops.methods.baselines.tpe import TPEProposer
from dspy_hbbops.surrogates.features import principal_components, random_projection, whole
from dspy_hbbops.surrogates.gp import GaussianProcess, matern52_for_many_dimensions
from dspy_hbbops.surrogates.neural_bandit import NeuralBandit


def regression_ranker(problem: Problem, candidates: Sequence[Candidate], means: Sequence[float]) -> Sequence[float]:
    """TRIPLE-GSE's `Ranker`: the predictions of a regression from whole-prompt embeddings to `means`."""
    from dspy_hbbops.surrogates.regression_ensemble import predict_with_ensemble

    x = build_features(problem, whole).rows(candidates)
    return predict_with_ensemble(x, np.array(means), problem.rng).tolist()


PUBLISHED_METHODS: dict[str, Method] = {
    "paper": Hyperband(ModelProposer(PAPER_SURROGATE, random_share=0.1)),
    "random": FullFidelity(),
    "hyperband": Hyperband(),
    "triple-sh": SuccessiveHalving(),
    "triple-gse": SuccessiveHalving(regression_ranker),
    "bo": FullFidelity(ModelProposer(GaussianProcess())),
    "hdbo": FullFidelity(ModelProposer(GaussianProcess(kernel=matern52_for_many_dimensions))),
    "bopca": FullFidelity(ModelProposer(GaussianProcess(principal_components))),
    "rembo": FullFidelity(ModelProposer(GaussianProcess(random_projection))),
    "deep-kernel": FullFidelity(ModelProposer(GaussianProcess(deep=True))),
    "structured-deep-kernel": FullFidelity(ModelProposer(PAPER_SURROGATE)),
    # EASE's nu = 0.1 multiplies the variance.
    "ease": FullFidelity(ModelProposer(NeuralBandit(), UCB(kappa=math.sqrt(0.1)))),
    "tpe": FullFidelity(TPEProposer()),
    "turbo": FullFidelity(TrustRegionProposer()),
    "fabolas": CostAware(),
    "orthobo": Hyperband(OrthogonalProposer(random_share=0.1)),
}
