"""Proposers that fit a surrogate to the observations.

x            [n, d]   features of the n observed candidates
y            [n]      their standardized mean scores
option_x     [m, d]   features of the m candidates that may be proposed
"""

import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from dspy_hbbops.acquisition.analytic import Acquisition, Query, log_ei, thompson
from dspy_hbbops.acquisition.orthogonal import sample_gp_draws, sample_tpe_draws
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.field_validation import (
    normalize_integer_fields,
    normalize_real_field,
    validate_function,
    validate_instance,
)
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.baselines.proposers import Observations, Proposer, Selector
from dspy_hbbops.methods.config import CONFIG_KEY
from dspy_hbbops.surrogates.features import FeatureMap, Features, principal_components, separate
from dspy_hbbops.surrogates.gp import GaussianProcess, KernelFactory, linear, matern52, rbf
from dspy_hbbops.surrogates.laplace import LaplaceApproximation
from dspy_hbbops.surrogates.posterior import Surrogate, standardize
from dspy_hbbops.surrogates.threads import limit_to_one_thread

logger = logging.getLogger(__name__)

FIT_ERRORS = (RuntimeError, ArithmeticError, ValueError)
MAX_FIT_ATTEMPTS = 2
PAPER_SURROGATE = GaussianProcess(separate, deep=True)
# TuRBO's side lengths of the trust region, in the unit cube.
INITIAL_SIDE_LENGTH = 0.8
MAX_SIDE_LENGTH = 1.6
MIN_SIDE_LENGTH = 0.5**7

# Maps `option_x` to m acquisition values.
FittedAcquisition = Callable[[torch.Tensor, Query], torch.Tensor]


def build_features(problem: Problem, feature_map: FeatureMap) -> Features:
    assert problem.encoder is not None
    return feature_map(problem.space, problem.encoder, problem.rng)


def log_fit_failure(error: Exception) -> None:
    logger.warning("A surrogate fit failed, and the search continues without it: %s", error)


@dataclass(frozen=True)
class SurrogateProposer(Proposer):
    """Refits only when the observations change. A failed fit is retried once, and then the proposal is random."""

    surrogate: Surrogate = field(default_factory=GaussianProcess)
    random_share: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        validate_instance("surrogate", self.surrogate, Surrogate, example="parts.GaussianProcess()")
        normalize_real_field(self, "random_share", minimum=0, maximum=1)

    @property
    def needs_encoder(self) -> bool:
        return True

    @abstractmethod
    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, problem: Problem) -> FittedAcquisition:
        """Fit the surrogate, with the arguments of `Surrogate.fit`, and bind the acquisition function to it."""

    def start(self, problem: Problem) -> Selector:
        features = build_features(problem, self.surrogate.features)

        @functools.lru_cache(maxsize=1)
        def fit_acquisition(observations: Observations) -> FittedAcquisition:
            x = features(observations.candidates)
            return self.fit(x, standardize(observations.values), features.blocks, problem)

        def select_candidate(observations: Observations | None, options: Sequence[Candidate]) -> Candidate:
            if observations is None or problem.rng.random() < self.random_share:
                return options[0]
            # Equal scores carry no information, and a fit to them would run to the last epoch.
            if len(set(observations.values)) == 1:
                return options[0]
            y = standardize(observations.values)
            query = Query(best=y.max().item(), observations=len(y), rng=problem.rng)
            for _ in range(MAX_FIT_ATTEMPTS):
                try:
                    with limit_to_one_thread():
                        values = fit_acquisition(observations)(features(options), query)
                    return options[int(values.nan_to_num(nan=-torch.inf).argmax())]
                except FIT_ERRORS as error:
                    fit_acquisition.cache_clear()
                    log_fit_failure(error)
            return options[0]

        return select_candidate


@dataclass(frozen=True)
class ModelProposer(SurrogateProposer):
    """Proposes the candidate with the highest acquisition value.

    Args:
        surrogate: The model of the scores.
        acquisition: A function of a `Posterior` and a `Query` that returns one value for each candidate.
        random_share: The probability of a random proposal.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    acquisition: Acquisition = log_ei

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_function("acquisition", self.acquisition, example="parts.log_ei or parts.UCB()")

    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, problem: Problem) -> FittedAcquisition:
        model = self.surrogate.fit(x, y, blocks, problem.rng)
        return lambda option_x, query: self.acquisition(model.posterior(option_x), query)


@dataclass(frozen=True)
class TrustRegionProposer(SurrogateProposer):
    """TuRBO (Eriksson et al., 2019): Thompson sampling from a local GP, in a box around the best candidate.

    Args:
        surrogate: The local model.
        initial: The number of initial observations, which count as neither successes nor failures.
        successes_to_grow: The number of consecutive improvements after which the side length doubles.
        failures_to_shrink: The number of consecutive observations without one after which it halves.
        min_region_size: A pool is sparse, so the box is widened until it holds this many candidates.
        random_share: The probability of a random proposal.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    surrogate: Surrogate = field(default=GaussianProcess(principal_components))
    initial: int = 10
    successes_to_grow: int = 3
    failures_to_shrink: int = 4
    min_region_size: int = field(default=10, metadata={CONFIG_KEY: "fewest_inside"})

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_integer_fields(self, initial=1, successes_to_grow=1, failures_to_shrink=1, min_region_size=1)

    def compute_side_length(self, scores: Sequence[float]) -> float:
        """Return the side length of the box after `scores`. A box that has collapsed restarts at its initial size."""
        side_length = INITIAL_SIDE_LENGTH
        success_count = 0
        failure_count = 0
        for index in range(self.initial, len(scores)):
            is_success = scores[index] > max(scores[:index])
            success_count = success_count + 1 if is_success else 0
            failure_count = 0 if is_success else failure_count + 1
            if success_count == self.successes_to_grow:
                side_length = min(MAX_SIDE_LENGTH, 2 * side_length)
                success_count = 0
            if failure_count == self.failures_to_shrink:
                side_length /= 2
                failure_count = 0
            if side_length < MIN_SIDE_LENGTH:
                side_length = INITIAL_SIDE_LENGTH
        return side_length

    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, problem: Problem) -> FittedAcquisition:
        center = x[y.argmax()]
        side_length = self.compute_side_length(y.tolist())

        def get_region_mask(points: torch.Tensor, min_radius: float) -> torch.Tensor:
            distances = (points - center).abs().amax(dim=1)
            radius = distances.kthvalue(min(self.min_region_size, len(points))).values.clamp_min(min_radius)
            return distances <= radius

        is_local = get_region_mask(x, min_radius=side_length)
        model = self.surrogate.fit(x[is_local], y[is_local], blocks, problem.rng)

        def sample_in_region(option_x: torch.Tensor, query: Query) -> torch.Tensor:
            sample = thompson(model.posterior(option_x), query)
            return sample.where(get_region_mask(option_x, min_radius=side_length / 2), -torch.inf)

        return sample_in_region


@dataclass(frozen=True)
class OrthogonalProposer(SurrogateProposer):
    """OrthoBO: the logarithm of an ensemble's orthogonal EI, on the features that the surrogate's network has learned.

    Args:
        surrogate: The GP whose network is trained and then frozen.
        kernels: The ensemble has one GP for each, weighted by its posterior density.
        draws: The number of parameter draws for each member.
        tpe_weight: The weight of the ensemble's TPE member.
        floor: The lower bound of the ensemble's EI before the logarithm.
        random_share: The probability of a random proposal.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    surrogate: GaussianProcess = PAPER_SURROGATE
    kernels: Sequence[KernelFactory] = (matern52, rbf, linear)
    draws: int = 32
    tpe_weight: float = 0.1
    floor: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_instance("surrogate", self.surrogate, GaussianProcess, example="parts.GaussianProcess(deep=True)")
        if not isinstance(self.kernels, Sequence) or not self.kernels or not all(map(callable, self.kernels)):
            raise InputError(f"kernels must be a non-empty list of functions such as parts.rbf, got {self.kernels!r}.")
        normalize_integer_fields(self, draws=2)
        normalize_real_field(self, "tpe_weight", minimum=0, maximum=1)
        normalize_real_field(self, "floor", minimum=0)

    def fit(self, x: torch.Tensor, y: torch.Tensor, blocks: int, problem: Problem) -> FittedAcquisition:
        network = self.surrogate.fit(x, y, blocks, problem.rng).network.requires_grad_(False)
        z = network(x)
        members = [LaplaceApproximation(z, y, kernel) for kernel in self.kernels]
        log_densities = torch.stack([member.compute_log_density(member.mode) for member in members]).detach()
        # Divided by the number of observations, so that a few scores cannot drive a weight to zero.
        gp_weights = (1 - self.tpe_weight) * (log_densities / len(y)).softmax(dim=0)

        def compute_acquisition(option_x: torch.Tensor, query: Query) -> torch.Tensor:
            option_z = network(option_x)
            gp_draws = [sample_gp_draws(member, option_z, query, self.draws) for member in members]
            gp_estimates = torch.stack([draws.compute_orthogonal_mean() for draws in gp_draws])
            tpe_estimate = sample_tpe_draws(z, y, option_z, query.rng, self.draws).compute_orthogonal_mean()
            values = (gp_weights @ gp_estimates + self.tpe_weight * tpe_estimate).clamp_min(self.floor).log()
            # The floor creates ties, which plain log EI breaks.
            return log_ei(members[0].model.posterior(option_z), query).where(values == values.max(), -torch.inf)

        return compute_acquisition
