"""The posterior of a growing search over its options, and the utility by which it ranks them.

Symbols and shapes:
    option      an evaluated candidate, or one that differs from a leading candidate on one axis; there are M
    reference   the original, or the first candidate if the pool has no original
    net quality [M]: the posterior mean quality, minus a penalty for length; it decides what is worth evaluating
    utility     [M]: the net quality, minus a margin for a changed instruction; it decides what is returned
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import ndtr

from dspy_hbbops.core.candidate import AxisKind, Candidate
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.pooled.allocation import EvaluationForecast, forecast_evaluations
from dspy_hbbops.methods.pooled.evaluation_table import EvaluationTable
from dspy_hbbops.surrogates.censored_model import CensoredScoreModel
from dspy_hbbops.surrogates.lineage_kernel import LineageKernel, get_noise_prior, get_signal_prior

# Each doubling of the prompt's length has to gain this fraction of the score range.
LENGTH_PENALTY = 0.004
# Near the ends of the range, quality adds little score. The conversion assumes that it adds at least this much.
MIN_SCORE_PER_QUALITY = 0.06
# The characters that a prompt has besides its instruction and demos, such as the field descriptions.
PROMPT_OVERHEAD_CHARACTERS = 300
# While no demo set has changed a score, each doubling by demos costs this quality, which outweighs their prior.
INEFFECTIVE_DEMO_PENALTY = 0.5
# A new instruction has to beat the user's own, with the same demos, by this many posterior deviations. The margin rises
# with the gain of the demos alone, because the prior credits part of any large gain to the instruction.
INSTRUCTION_MARGINS = (0.35, 2.0)
DEMO_GAINS_AT_MARGINS = (0.25, 0.5)
# Once demos alone gain this much quality, a new instruction must also be ahead by this many deviations under a prior
# that expects no gain from rewrites. Otherwise it ranks just below the same demos with the user's own instruction.
MIN_DEMO_GAIN = 0.1
MIN_EVIDENCE_DEVIATIONS = 1.0
UNSUPPORTED_PENALTY = 1e-3
# A larger deviation is one that the winner's measurement will reduce.
MAX_MARGIN_DEVIATION = 0.15
# A candidate has to beat the original by this many posterior deviations to replace it.
REPLACEMENT_MARGIN = 0.6
CLEAR_GAIN_PROBABILITY = 0.9
LEADING_OPTION_COUNT = 2
MAX_NEIGHBORS = 150
POSTERIOR_SAMPLE_COUNT = 400
# The design weights this many options by their probability of being the best, and adds weight to the two between
# which the final decision lies.
CONTENDER_COUNT = 12
INCUMBENT_WEIGHT = 0.2
REFERENCE_WEIGHT = 0.1
# Without the two ablations of the incumbent, the prior would split a gain between its instructions and its demos.
ABLATION_WEIGHT = 0.15
INITIAL_EP_ITERATIONS = 8
EP_ITERATIONS = 2


class PoolPosterior:
    """Call `refit` after new outcomes, and `update_options` after the space has grown.

    Attributes:
        options: The evaluated candidates in the table's order, then the others.
        mean: The posterior mean of each option's quality [M].
        covariance: Its posterior covariance [M, M].
        is_allowed: Whether each option may be evaluated and returned [M]. The utility of the others is -inf.
        ranking: The indices of the options, by descending utility.
    """

    def __init__(self, problem: Problem, table: EvaluationTable, reference: Candidate) -> None:
        self.reference = reference
        self._problem = problem
        self._table = table
        self._model = CensoredScoreModel(get_signal_prior(), get_noise_prior())
        self._earlier_winner = next(iter(problem.initial_candidates), None)
        self._kernel = LineageKernel(problem.space, self._earlier_winner)
        self._leading_options = [reference]
        self._restored_options: dict[Candidate, Candidate] = {}
        self._lengths: dict[Candidate, int] = {}
        self._headroom = 1.0
        self._reference_quality = 0.0
        self._best_quality = 0.0
        self.refit(INITIAL_EP_ITERATIONS)

    @property
    def incumbent(self) -> Candidate:
        """The option with the highest utility, evaluated or not."""
        return self._leading_options[0]

    def list_ablations(self) -> list[Candidate]:
        """Return the incumbent with the reference's instructions, and with its demo sets, if it changes both."""
        ablations = [
            combine_candidates(instructions=self.reference, demo_sets=self.incumbent),
            combine_candidates(instructions=self.incumbent, demo_sets=self.reference),
        ]
        if self.incumbent in ablations:
            return []
        return [ablation for ablation in ablations if ablation in self.option_indices]

    def compute_outlier_probabilities(self) -> dict[Candidate, float]:
        """Return, for each instruction that the incumbent lacks, the probability that it is a positive outlier.

        The key is the best option that differs from the incumbent's instructions in that one.
        """
        ids = self._instruction_ids
        is_changed = ids != ids[self.ranking[0]]
        probabilities = (self._latent.outlier_effects.get_positive_probabilities(ids) * is_changed).max(axis=1)
        is_selected = self.is_allowed & (is_changed.sum(axis=1) == 1)
        indices = self.ranking[is_selected[self.ranking]]
        _, first_positions = np.unique(ids[indices], axis=0, return_index=True)
        return {self.options[index]: probabilities[index] for index in indices[np.sort(first_positions)]}

    def refit(self, iteration_count: int = EP_ITERATIONS) -> None:
        # Less gain is to be expected once the reference solves over a half, or the best option over three quarters.
        self._headroom = float(min(1, 2 * ndtr(-self._reference_quality), 4 * ndtr(-self._best_quality)))
        matrices = self._kernel.compute_matrices(list(self._table.candidate_indices), self._headroom)
        self._latent = self._model.fit(self._table.build_observations(), matrices, iteration_count)
        self.update_options()

    def update_options(self, required_options: Iterable[Candidate] = ()) -> None:
        """List the options again and predict them. `required_options` are included until the next call."""
        self.options = self._list_options(required_options)
        self.option_indices = {option: index for index, option in enumerate(self.options)}
        self.reference_index = self.option_indices[self.reference]
        matrices = self._kernel.compute_matrices(self.options, self._headroom)
        self._noise = np.tensordot(self._latent.noise_weights, matrices.noise_components, 1)
        prediction = self._latent.predict_quality(matrices)
        self.mean = prediction.mean
        self.covariance = prediction.covariance
        self._neutral_mean = prediction.neutral_mean
        self._reference_quality = float(self.mean[self.reference_index])
        self._best_quality = float(self.mean.max())
        self._instruction_ids = matrices.instruction_ids
        self.is_allowed = self._table.candidate_filter.compute_allowed_mask(self.options)
        lengths = np.array([self._get_length(option) for option in self.options])
        length_penalties = self.convert_to_quality(LENGTH_PENALTY) * np.log2(lengths)
        self.net_quality = np.where(self.is_allowed, self.mean - length_penalties, -np.inf)
        restored = np.array([self.option_indices[self._restore_instructions(option)] for option in self.options])
        deviations = np.minimum(self.compute_difference_deviations(restored), MAX_MARGIN_DEVIATION)
        demo_gains = self._neutral_mean[restored] - self._neutral_mean[self.reference_index]
        margin = np.interp(demo_gains.max(), DEMO_GAINS_AT_MARGINS, INSTRUCTION_MARGINS)
        utility = self.net_quality - margin * deviations
        self._is_unsupported = self._find_unsupported_instructions(restored, deviations, demo_gains.max())
        capped_utility = np.minimum(utility, self.net_quality[restored] - UNSUPPORTED_PENALTY)
        self.utility = np.where(self._is_unsupported, capped_utility, utility)
        if not self._table.has_effect(AxisKind.DEMO_SET):
            self.utility -= INEFFECTIVE_DEMO_PENALTY * self._compute_demo_growth()
        self.utility = self.utility.round(9)
        self.ranking = np.argsort(-self.utility, kind="stable")
        self._leading_options = [self.options[index] for index in self.ranking[:LEADING_OPTION_COUNT]]
        self._samples: np.ndarray | None = None

    def _find_unsupported_instructions(
        self, restored: np.ndarray, deviations: np.ndarray, demo_gain: float
    ) -> np.ndarray:
        """Return whether each option [M] changes an instruction on no more than the prior's expectation of a gain."""
        is_changed = (restored != np.arange(len(restored))) & self.is_allowed[restored]
        if not self._table.has_effect(AxisKind.INSTRUCTION):
            return is_changed
        if demo_gain < MIN_DEMO_GAIN:
            return np.zeros_like(is_changed)
        if self._earlier_winner is not None:
            # The earlier run has supplied the evidence for its winner's instructions.
            earlier_ids = self._instruction_ids[self.option_indices[self._earlier_winner]]
            is_changed &= (self._instruction_ids != earlier_ids).any(axis=1)
        return is_changed & (self._neutral_mean - self._neutral_mean[restored] < MIN_EVIDENCE_DEVIATIONS * deviations)

    def _compute_demo_growth(self) -> np.ndarray:
        """Return the doublings in length [M] that each option's demos add to a prompt with the reference's."""
        get_lengths = self._table.candidate_filter.get_demo_lengths
        lengths = PROMPT_OVERHEAD_CHARACTERS + np.array([sum(get_lengths(option)) for option in self.options])
        return np.maximum(0, np.log2(lengths / lengths[self.reference_index]))

    def convert_to_quality(self, score_fraction: float) -> float:
        """Return the quality that raises the best option's score by `score_fraction` of the score range."""
        lower, upper = (self._latent.link.compute_expected_score(self._best_quality + step, 1) for step in (-0.1, 0.1))
        score_per_quality = (upper - lower) / 0.2
        return score_fraction / max(score_per_quality, MIN_SCORE_PER_QUALITY)

    def compute_difference_deviations(self, indices: int | np.ndarray) -> np.ndarray:
        """Return the deviation [M] of each option's quality minus that of the option at one index, or at its own."""
        variances = self.covariance.diagonal()
        covariances = self.covariance[np.arange(len(variances)), indices]
        return np.sqrt(np.maximum(variances + variances[indices] - 2 * covariances, 1e-18))

    def compute_guarded_utility(self) -> np.ndarray:
        """Return the utility [M] minus the margin for replacing the original."""
        if self._problem.space.original is None:
            return self.utility
        return (self.utility - REPLACEMENT_MARGIN * self.compute_difference_deviations(self.reference_index)).round(8)

    def compute_expected_improvements(self) -> np.ndarray:
        """Return each option's expected gain in utility over the reference [M], if it could be declined afterward."""
        if not self.is_allowed[self.reference_index] or self._problem.space.original is None:
            return self.utility
        gains = np.where(self.is_allowed, self.utility - self.utility[self.reference_index], 0)
        deviations = self.compute_difference_deviations(self.reference_index)
        margins = gains / deviations
        improvements = gains * ndtr(margins) + deviations * np.exp(-(margins**2) / 2) / np.sqrt(2 * np.pi)
        return np.where(self._is_unsupported, 0, improvements).round(9)

    def compute_gain_probability(self, index: int) -> float:
        """Return the probability that an option beats the reference, under a prior that expects no gain."""
        gain = self._neutral_mean[index] - self._neutral_mean[self.reference_index]
        return float(ndtr(gain / self.compute_difference_deviations(self.reference_index)[index]))

    def has_clear_gain(self, min_probability: float = CLEAR_GAIN_PROBABILITY) -> bool:
        return self.compute_gain_probability(int(self.ranking[0])) > min_probability

    def compute_overtake_probability(self, margin: float) -> float:
        """Return the probability that some option beats the incumbent by the fraction `margin` of the score range."""
        samples = self._get_samples()
        return float(np.mean(samples.max(axis=1) > samples[:, self.ranking[0]] + self.convert_to_quality(margin)))

    def estimate_score(self, index: int) -> float:
        fraction = self._latent.link.compute_expected_score(self.mean[index], 1 + self.covariance[index, index])
        return self._table.min_score + self._table.score_range * fraction

    def forecast_options(self, shortlist: Sequence[Candidate], is_screening: bool = False) -> EvaluationForecast:
        """Predict the evaluations of `shortlist`, and their value for finding the best option.

        With `is_screening`, their value is that of comparing the shortlist with the incumbent.
        """
        indices = np.array([self.option_indices[candidate] for candidate in shortlist])
        if is_screening:
            weights = np.zeros(len(self.options))
            weights[indices] = 1
            weights[self.ranking[0]] = 1
        else:
            weights = self._compute_design_weights()
        return forecast_evaluations(
            self._latent,
            mean=self.mean,
            covariance=self.covariance,
            noise=self._noise,
            option_weights=weights,
            shortlist=indices,
            example_count=self._table.column_count,
        )

    def _compute_design_weights(self) -> np.ndarray:
        best_counts = np.bincount(self._get_samples().argmax(axis=1), minlength=len(self.options))
        contenders = self.ranking[np.argsort(-best_counts[self.ranking], kind="stable")[:CONTENDER_COUNT]]
        weights = np.zeros(len(self.options))
        weights[contenders] = (best_counts[contenders] + 0.5) / POSTERIOR_SAMPLE_COUNT
        weights[self.ranking[0]] += INCUMBENT_WEIGHT
        weights[self.reference_index] += REFERENCE_WEIGHT
        for ablation in self.list_ablations():
            weights[self.option_indices[ablation]] += ABLATION_WEIGHT
        return weights

    def _get_samples(self) -> np.ndarray:
        """Return joint posterior samples of the net quality [POSTERIOR_SAMPLE_COUNT, M]."""
        if self._samples is None:
            factor = np.linalg.cholesky(self.covariance + 1e-8 * np.eye(len(self.options)))
            normals = self._problem.rng.standard_normal((POSTERIOR_SAMPLE_COUNT // 2, len(self.options)))
            deviations = normals @ factor.T
            self._samples = self.net_quality + np.concatenate([deviations, -deviations])
        return self._samples

    def _list_options(self, required_options: Iterable[Candidate]) -> list[Candidate]:
        problem = self._problem
        centers = dict.fromkeys([*self._leading_options, self.reference])
        neighbors = list(dict.fromkeys(option for center in centers for option in problem.space.iter_neighbors(center)))
        if len(neighbors) > MAX_NEIGHBORS:
            neighbors = [neighbors[index] for index in problem.rng.permutation(len(neighbors))[:MAX_NEIGHBORS]]
        options = [*self._table.candidate_indices, *centers, *problem.initial_candidates, *required_options, *neighbors]
        return list(dict.fromkeys([*options, *map(self._restore_instructions, options)]))

    def _restore_instructions(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with the original's instructions."""
        if self._problem.space.original is None:
            return candidate
        if candidate not in self._restored_options:
            self._restored_options[candidate] = combine_candidates(instructions=self.reference, demo_sets=candidate)
        return self._restored_options[candidate]

    def _get_length(self, candidate: Candidate) -> int:
        if candidate not in self._lengths:
            prompts = self._problem.space.get_prompts(candidate).values()
            length = sum(PROMPT_OVERHEAD_CHARACTERS + len(prompt.instruction) for prompt in prompts)
            self._lengths[candidate] = length + sum(self._table.candidate_filter.get_demo_lengths(candidate))
        return self._lengths[candidate]


def combine_candidates(*, instructions: Candidate, demo_sets: Candidate) -> Candidate:
    """Return the candidate with the instructions of one candidate and the demo sets of another."""
    pairs = zip(instructions.prompt_indices, demo_sets.prompt_indices, strict=True)
    return Candidate.from_prompt_indices((first.instruction_index, second.demo_set_index) for first, second in pairs)
