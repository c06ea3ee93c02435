"""The public components of a method. Pass a composed method as `method=`; see docs/other-methods.md."""

from dspy_hbbops.acquisition.analytic import UCB, Acquisition, Query, log_ei, log_pi, thompson
from dspy_hbbops.core.history import Trial
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.baselines.cost_aware import CostAware
from dspy_hbbops.methods.baselines.model_proposers import ModelProposer, OrthogonalProposer, TrustRegionProposer
from dspy_hbbops.methods.baselines.proposers import Observations, Proposer, RandomProposer
from dspy_hbbops.methods.baselines.published import regression_ranker
from dspy_hbbops.methods.baselines.schedulers import FullFidelity, Hyperband, SuccessiveHalving
from dspy_hbbops.methods.baselines.tpe import TPEProposer
from dspy_hbbops.methods.pooled.method import Pooled
from dspy_hbbops.surrogates.features import Features, principal_components, random_projection, separate, whole
from dspy_hbbops.surrogates.gp import GaussianProcess, linear, matern52, matern52_for_many_dimensions, rbf
from dspy_hbbops.surrogates.neural_bandit import NeuralBandit
from dspy_hbbops.surrogates.posterior import Posterior, Surrogate

__all__ = [
    "UCB",
    "Acquisition",
    "Choice",
    "CostAware",
    "Features",
    "FullFidelity",
    "GaussianProcess",
    "Hyperband",
    "Method",
    "ModelProposer",
    "NeuralBandit",
    "Observations",
    "OrthogonalProposer",
    "Pooled",
    "Posterior",
    "Problem",
    "Proposer",
    "Query",
    "RandomProposer",
    "Search",
    "SuccessiveHalving",
    "Surrogate",
    "TPEProposer",
    "Trial",
    "TrustRegionProposer",
    "linear",
    "log_ei",
    "log_pi",
    "matern52",
    "matern52_for_many_dimensions",
    "principal_components",
    "random_projection",
    "rbf",
    "regression_ranker",
    "separate",
    "thompson",
    "whole",
]
