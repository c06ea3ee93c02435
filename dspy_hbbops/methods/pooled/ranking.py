"""Ranking a fixed pool by the posterior of `ScoreModel`: the incumbent, the contenders and the early stop."""

import logging
from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import expit, ndtr

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.pooled.bracket_schedule import interpolate_by_budget
from dspy_hbbops.surrogates.blas_threads import limit_blas_threads
from dspy_hbbops.surrogates.kernel_components import build_kernel_components
from dspy_hbbops.surrogates.score_model import ScoreModel, compute_difference_deviations

logger = logging.getLogger(__name__)

# Contenders are ordered by posterior mean plus this many deviations. With few calls, one unlucky score is all that is
# known of an instruction, so uncertainty counts for more.
UCB_COEFFICIENTS = (1.0, 0.25)
# The prior expects one choice on each axis to stand out by as much as the budget can detect: a variance of this number
# over the calls, in units of the noise.
OUTLIER_VARIANCE_CALLS = 50
# The incumbent needs this fraction of the second largest example count, so it is among the last contenders.
MIN_INCUMBENT_EXAMPLE_FRACTION = 0.4
# The probability of a gain that replacing the original takes, with a prior of 0.5 that all candidates are equal. It
# rises with the budget: more calls compare more candidates, and a few calls can give only little evidence.
REPLACEMENT_PROBABILITIES = (1 / 3, 0.7)
# No early stop comes before two candidates have this many examples.
MIN_EXAMPLES_TO_STOP = 24


class PosteriorRanking:
    """`candidates` holds the evaluated candidates, best first."""

    def __init__(self, problem: Problem, weigh_examples: bool) -> None:
        self._problem = problem
        components = build_kernel_components(problem.space, problem.encoder)
        self._model = ScoreModel(
            components,
            problem.n_examples,
            weigh_examples=weigh_examples,
            outlier_variance=OUTLIER_VARIANCE_CALLS / problem.max_calls,
        )
        self.posterior = self._model.get_prior(len(problem.space.shape))
        self.candidates: list[Candidate] = []
        self._means: dict[Candidate, float] = {}
        self._second_largest_count = 0

    @limit_blas_threads()
    def refit(self) -> None:
        history = self._problem.history
        evaluated = list(history.evaluations)
        try:
            posterior = self._model.update(history, evaluated)
            if not np.isfinite(posterior.mean_weights).all():
                raise FloatingPointError("the posterior is not finite")
            self.posterior = posterior
        except (np.linalg.LinAlgError, FloatingPointError) as error:
            logger.warning("A GP fit failed, and the search goes on with the previous one: %s", error)
        self._means = dict(zip(evaluated, self.posterior.get_mean(evaluated).tolist(), strict=True))
        self._second_largest_count = min(sorted(map(len, history.evaluations.values()))[-2:])
        self.candidates = sorted(evaluated, key=self._get_sort_key, reverse=True)

    @limit_blas_threads()
    def choose_winner(self, finalists: Collection[Candidate]) -> Choice:
        """Return the best finalist, or else the incumbent, unless the evidence for it over the original is weak."""
        winner = next((candidate for candidate in self.candidates if candidate in finalists), self.candidates[0])
        original = self._problem.space.original
        gain_probability = None
        if original is not None and original != winner and self._has_score(original):
            gain_probability = self._compute_gain_probability(winner, original)
            if gain_probability < interpolate_by_budget(REPLACEMENT_PROBABILITIES, self._problem.max_calls):
                winner = original
                gain_probability = None
        estimate = self.posterior.mean_offset + self.posterior.scale * self._means[winner]
        return Choice(winner, estimate, gain_probability)

    @limit_blas_threads()
    def sort_by_ucb(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        mean, variance = self.posterior.get_marginals(candidates)
        coefficient = interpolate_by_budget(UCB_COEFFICIENTS, self._problem.max_calls)
        upper_bounds = (mean + coefficient * np.sqrt(variance)).round(decimals=12)
        return [candidates[index] for index in np.argsort(-upper_bounds, stable=True).tolist()]

    @limit_blas_threads()
    def compute_overtake_probability(self, candidates: Sequence[Candidate], margin: float) -> float:
        """Return a union bound on the probability that some candidate overtakes the incumbent by `margin`."""
        evaluations = self._problem.history.evaluations
        n_examples = self._problem.n_examples
        if len(self.candidates) < 2 or self._second_largest_count < min(MIN_EXAMPLES_TO_STOP, n_examples):
            return 1.0
        options = list(dict.fromkeys([*self.candidates, *candidates]))
        mean, covariance = self.posterior.get_joint_distribution(options)
        lead = mean[0] - mean + margin * self.posterior.spread / self.posterior.scale
        probabilities = ndtr(-lead / compute_difference_deviations(covariance, 0))
        # No call can change the order of two candidates that both have every example.
        is_unfinished = np.array([len(evaluations.get(candidate, ())) < n_examples for candidate in options])
        return float(probabilities[1:][is_unfinished[1:] | is_unfinished[0]].sum())

    def _compute_gain_probability(self, winner: Candidate, original: Candidate) -> float:
        mean, covariance = self.posterior.get_joint_distribution([winner, original])
        lead_probability = ndtr((mean[0] - mean[1]) / compute_difference_deviations(covariance, 0)[1])
        difference_probability = expit(self.posterior.log_evidence)
        return float(difference_probability * lead_probability)

    def _get_sort_key(self, candidate: Candidate) -> tuple[bool, bool, float, int]:
        """A candidate without any score comes last, whatever its relatives suggest."""
        count = len(self._problem.history.evaluations[candidate])
        has_enough_examples = count >= MIN_INCUMBENT_EXAMPLE_FRACTION * self._second_largest_count
        return self._has_score(candidate), has_enough_examples, round(self._means[candidate], 12), count

    def _has_score(self, candidate: Candidate) -> bool:
        outcomes = self._problem.history.evaluations.get(candidate, {})
        return any(outcome.failure is None for outcome in outcomes.values())
