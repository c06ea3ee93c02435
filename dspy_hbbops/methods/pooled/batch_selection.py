"""Choosing a growing search's next batch: first the screening of possible outliers, then the race of the contenders."""

import math

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.pooled.allocation import PENDING_DISCOUNT, allocate_batch
from dspy_hbbops.methods.pooled.evaluation_table import EvaluationTable
from dspy_hbbops.methods.pooled.pool_posterior import PoolPosterior

SHORTLIST_SIZE = 24
SHORTLIST_UCB_COEFFICIENT = 0.5
# An instruction that is a positive outlier with probability p is evaluated SLOPE * log(OFFSET * max_calls * p) times.
SCREENING_SLOPE = 12
SCREENING_OFFSET = 2.0
MAX_SCREENING_EVALUATIONS = 48
POSSIBLE_OUTLIER_PROBABILITY = 0.04
PROBABLE_OUTLIER_PROBABILITY = 0.25
# The model is cubic in the evaluated candidates.
MAX_EVALUATED_CANDIDATES = 250


class BatchSelector:
    def __init__(self, problem: Problem, table: EvaluationTable, posterior: PoolPosterior) -> None:
        self._problem = problem
        self._table = table
        self._posterior = posterior

    def create_batch(self, batch_size: int) -> list[Trial]:
        batch_size = min(batch_size, self._problem.calls_left())
        if batch_size <= 0:
            return []
        # Once the incumbent is a clear gain, improving on it competes for the calls, so less is screened.
        unscreened = self._list_unscreened(POSSIBLE_OUTLIER_PROBABILITY if self._posterior.has_clear_gain() else 0.0)
        candidates = unscreened or self._select_shortlist()
        if not candidates:
            return []
        is_available = np.column_stack([self._table.get_available_columns(candidate) for candidate in candidates])
        priorities = is_available * PENDING_DISCOUNT ** self._table.pending_counts[:, None]
        forecast = self._posterior.forecast_options(candidates, is_screening=bool(unscreened))
        trials = []
        for index, columns in allocate_batch(forecast, priorities, batch_size).items():
            trials += self._table.create_trials(candidates[index], columns)
        return trials

    def has_probable_outlier(self) -> bool:
        return bool(self._list_unscreened(PROBABLE_OUTLIER_PROBABILITY))

    def _list_unscreened(self, min_probability: float) -> list[Candidate]:
        """Return the possible outliers with few evaluations, which a design on variances alone would neglect."""
        if len(self._table.requested_candidates) >= MAX_EVALUATED_CANDIDATES:
            return []
        candidates = []
        for candidate, probability in self._posterior.compute_outlier_probabilities().items():
            scaled_probability = max(1, SCREENING_OFFSET * self._problem.max_calls * probability)
            target_count = min(MAX_SCREENING_EVALUATIONS, SCREENING_SLOPE * math.log(scaled_probability))
            if probability > min_probability and self._table.count_instruction_evaluations(candidate) < target_count:
                candidates.append(candidate)
        return [item for item in candidates if self._table.get_available_columns(item).any()][:SHORTLIST_SIZE]

    def _select_shortlist(self) -> list[Candidate]:
        """Return the options that the final decision compares, then those with the highest upper confidence bounds."""
        posterior = self._posterior
        deviations = posterior.compute_difference_deviations(int(posterior.ranking[0]))
        upper_bounds = (posterior.net_quality + SHORTLIST_UCB_COEFFICIENT * deviations).round(8)
        candidates = [posterior.options[index] for index in np.argsort(-upper_bounds, kind="stable")]
        if len(self._table.requested_candidates) >= MAX_EVALUATED_CANDIDATES:
            candidates = [candidate for candidate in candidates if candidate in self._table.requested_candidates]
        ordered = dict.fromkeys([posterior.reference, posterior.incumbent, *posterior.list_ablations(), *candidates])
        return [item for item in ordered if posterior.is_allowed[posterior.option_indices[item]]][:SHORTLIST_SIZE]
