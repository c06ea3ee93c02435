"""The score model's posterior for a finished search, whichever method ran it.

Symbols and shapes:
    C                   the number of candidates with an estimate; the winner has index 0
    mean [C]            posterior mean of the candidates' quality, in units of `ScorePosterior.scale`
    covariance [C, C]   its posterior covariance
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from dspy_hbbops.core.candidate import Axis, Candidate
from dspy_hbbops.core.history import History
from dspy_hbbops.core.prompt import Demo
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.reporting.token_counts import count_tokens
from dspy_hbbops.surrogates.blas_threads import limit_blas_threads
from dspy_hbbops.surrogates.demo_effects import DemoEffect, estimate_demo_effects
from dspy_hbbops.surrogates.kernel_components import build_kernel_components
from dspy_hbbops.surrogates.score_model import ScoreModel, ScorePosterior, compute_difference_deviations

MAX_FIT_STEPS = 6
# A step's cost follows the pairs of evaluations that share an example. More pairs also need fewer steps.
MAX_FITTED_PAIRS = 25_000_000
# The model is cubic in the candidates, and a method that tries more gives each too few examples to matter.
MAX_FITTED_CANDIDATES = 600
MIN_PROBABILITY_WITHIN_MARGIN = 0.8
Z_SCORE_95 = 1.96
# Stands for the demos of a retrieval candidate, which the model would otherwise take for zero-shot.
RETRIEVED_DEMOS = Demo({"retrieved": "demos"})


@dataclass(frozen=True)
class Effect:
    """What one instruction or demo set adds to a score, against the average on its axis, with a 95% interval."""

    axis: Axis
    choice_index: int
    mean: float
    low: float
    high: float


class Estimates:
    """The estimated scores of the winner and of the candidates with the most evaluations.

    Attributes:
        candidates: The keys of `scores`, `deviations` and `tokens.means`. The first is the winner.
        deviations: The standard deviation of each candidate's difference from the average candidate.
    """

    def __init__(self, state: SearchState) -> None:
        self._space = _represent_retrieval(state.space)
        history, example_count = _merge_histories(state)
        evaluations = history.evaluations
        required = (state.winner, state.space.original)
        by_priority = sorted(evaluations, key=lambda item: (item not in required, -len(evaluations[item])))
        fitted_candidates = by_priority[:MAX_FITTED_CANDIDATES]
        self.candidates = list(dict.fromkeys([state.winner, *fitted_candidates]))
        with limit_blas_threads():
            self._posterior = _fit_posterior(self._space, history, example_count, fitted_candidates)
            self._mean, self._covariance = self._posterior.get_joint_distribution(self.candidates)
        scores = self._posterior.mean_offset + self._posterior.scale * self._mean
        if fitted_candidates:
            # The model is linear, so near the ends of the metric's range it extrapolates beyond them.
            observed_scores = history.to_matrix(fitted_candidates)
            scores = scores.clip(np.nanmin(observed_scores), np.nanmax(observed_scores))
        deviations = self._posterior.scale * _compute_centered_deviations(self._covariance)
        self.scores: dict[Candidate, float] = dict(zip(self.candidates, scores.tolist(), strict=True))
        self.deviations: dict[Candidate, float] = dict(zip(self.candidates, deviations.tolist(), strict=True))
        self.tokens = count_tokens(state, self.candidates, lambda usage: usage.tokens)

    @cached_property
    def effects(self) -> list[Effect]:
        """By axis, best first. An axis on which only one choice was evaluated has none."""
        return [effect for axis in self._space.axes for effect in self._estimate_axis_effects(axis)]

    @cached_property
    def demo_effects(self) -> list[DemoEffect]:
        """By predictor, best first."""
        with limit_blas_threads():
            effects = estimate_demo_effects(self._space, self._posterior)
        real_effects = [effect for effect in effects if effect.demo_text != RETRIEVED_DEMOS.text]
        return sorted(real_effects, key=lambda effect: (effect.predictor_index, -effect.mean))

    def find_cheapest(self, margin: float) -> tuple[Candidate, float]:
        """Return the candidate with the fewest tokens that is probably within `margin`, and its estimated loss."""
        scale = self._posterior.scale
        losses = scale * (self._mean[0] - self._mean)
        deviations = scale * compute_difference_deviations(self._covariance, 0)
        is_within_margin = ndtr((margin - losses) / deviations) >= MIN_PROBABILITY_WITHIN_MARGIN
        eligible_indices = [0, *np.flatnonzero(is_within_margin).tolist()]
        cheapest = min((self.candidates[index] for index in eligible_indices), key=self.tokens.means.__getitem__)
        return cheapest, self.scores[self.candidates[0]] - self.scores[cheapest]

    def _estimate_axis_effects(self, axis: Axis) -> list[Effect]:
        choice_indices = sorted({candidate[axis.axis_index] for candidate in self.candidates})
        if len(choice_indices) < 2:
            return []
        probes = [self.candidates[0].replace_choice(axis, index) for index in choice_indices]
        with limit_blas_threads():
            mean, covariance = self._posterior.get_joint_distribution(probes, axis.axis_index)
        means = self._posterior.scale * (mean - mean.mean())
        half_widths = self._posterior.scale * Z_SCORE_95 * _compute_centered_deviations(covariance)
        effects = [
            Effect(axis, index, mean=value, low=value - half_width, high=value + half_width)
            for index, value, half_width in zip(choice_indices, means.tolist(), half_widths.tolist(), strict=True)
        ]
        return sorted(effects, key=lambda effect: -effect.mean)


def _represent_retrieval(space: SearchSpace) -> SearchSpace:
    predictors = []
    for choices in space.predictors:
        demo_sets = list(choices.demo_sets)
        for index in choices.retrieval_counts:
            demo_sets[index] = [RETRIEVED_DEMOS]
        predictors.append(dataclasses.replace(choices, demo_sets=demo_sets))
    return dataclasses.replace(space, predictors=predictors)


def _merge_histories(state: SearchState) -> tuple[History, int]:
    """Return one history, in which the training examples follow the validation examples, and its example count."""
    if not state.training_history.evaluations:
        return state.history, state.n_examples
    merged = History()
    column_indices: dict[tuple[History, int], int] = {}
    for history in (state.history, state.training_history):
        for candidate, outcomes in history.evaluations.items():
            for example_index, outcome in outcomes.items():
                column_index = column_indices.setdefault((history, example_index), len(column_indices))
                merged.add_outcome(candidate, column_index, outcome)
    return merged, len(column_indices)


def _fit_posterior(
    space: SearchSpace, history: History, example_count: int, candidates: Sequence[Candidate]
) -> ScorePosterior:
    model = ScoreModel(build_kernel_components(space, None), example_count)
    posterior = model.get_prior(len(space.shape))
    if candidates:
        counts = Counter(index for candidate in candidates for index in history.evaluations[candidate])
        pair_count = sum(count**2 for count in counts.values())
        for _ in range(min(MAX_FIT_STEPS, max(1, MAX_FITTED_PAIRS // pair_count))):
            posterior = model.update(history, candidates)
    return posterior


def _compute_centered_deviations(covariance: np.ndarray) -> np.ndarray:
    """Return the deviations of the differences from the average. The model observes only differences."""
    return np.sqrt(np.maximum(covariance.diagonal() - 2 * covariance.mean(axis=1) + covariance.mean(), 0))
