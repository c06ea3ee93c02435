"""A Gaussian process on a latent score that the metric clips to its range, fitted by expectation propagation (EP).

    z(c, j) = f(c) + g(c, j)        score(c, j) = clip(center + z(c, j) / slope, minimum, maximum)

This is the Tobit model. A binary metric clips every score, which gives a probit model; a continuous metric clips
none, which gives linear regression. Unlike `ScoreModel`, it predicts each evaluation, so a search can choose them.

Symbols and shapes:
    C, J, n     the numbers of evaluated candidates, examples and evaluations
    B, W        the examples in one block, and the most evaluations that one of them has
    f [C]       candidate quality; its prior has mean m and covariance K, a weighted sum of signal components,
                and each instruction adds a heavy-tailed effect of its own
    g [C, J]    noise with variance 1, independent between examples; its covariance N over candidates is a weighted
                sum of noise components, one of which is constant: the example's difficulty
    site        the Gaussian pseudo-observation (mean, precision) that replaces one evaluation's likelihood
    A [B, W, W] the inverse of N plus the site variances, over the evaluations of one example

Given the sites, g is integrated out example by example. The cost is cubic in C and linear in J.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from dspy_hbbops.surrogates.outlier_effects import OutlierEffects
from dspy_hbbops.surrogates.variance_weights import update_variance_weights

# The variance of the likelihood. The rest of the noise is in g, where its weights are fitted.
LIKELIHOOD_VARIANCE = 0.02
# All sites are updated in parallel, which oscillates without damping.
EP_STEP_SIZE = 0.7
# A new site starts this far beyond the value at which its score is clipped.
INITIAL_SITE_OFFSET = 1.2
MIN_VARIANCE_REDUCTION = 1e-4
# How many observations the prior of each weight is worth.
SIGNAL_PRIOR_COUNT = 1.0
NOISE_PRIOR_COUNT = 2.0
# Examples whose evaluation counts are within this factor are padded to one width.
BLOCK_WIDTH_RATIO = 2
MAX_BLOCK_ELEMENTS = 2_000_000
QUADRATURE_POINTS = ndtri((np.arange(400) + 0.5) / 400)


@dataclass(frozen=True)
class Observations:
    """Evaluations as parallel arrays [n]. Each call of `fit` must extend the previous call's arrays."""

    candidate_indices: np.ndarray
    example_indices: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class KernelMatrices:
    """The prior over M candidates."""

    prior_mean: np.ndarray  # [M]
    signal_components: np.ndarray  # [signal weights, M, M]
    noise_components: np.ndarray  # [noise weights, M, M], with unit diagonals
    instruction_ids: np.ndarray  # [M, predictors], unique across predictors


@dataclass(frozen=True)
class QualityPrediction:
    """The posterior of f over M candidates. `neutral_mean` is what the same sites give if m is zero."""

    mean: np.ndarray  # [M]
    neutral_mean: np.ndarray  # [M]
    covariance: np.ndarray  # [M, M]


@dataclass(frozen=True)
class ScoreLink:
    """The map between scores and z. It is invariant to adding a constant and to a positive factor."""

    minimum: float
    maximum: float
    center: float
    slope: float

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> "ScoreLink":
        """By Stein's lemma, the unclipped fraction over the scores' deviation gives z a variance of about 1."""
        minimum = float(scores.min())
        maximum = float(scores.max())
        unclipped_fraction = float(np.mean((scores > minimum) & (scores < maximum)))
        slope = unclipped_fraction / float(scores.std()) if unclipped_fraction else 0.0
        return cls(minimum, maximum, float(scores.mean()), slope)

    def to_latent(self, scores: np.ndarray | float) -> np.ndarray:
        return self.slope * (np.asarray(scores) - self.center)

    def get_censoring(self, scores: np.ndarray) -> np.ndarray:
        """Return 1 where z is only known to be above the score's latent value, -1 where below, and 0 where equal."""
        return np.where(scores == self.maximum, 1.0, 0.0) - np.where(scores == self.minimum, 1.0, 0.0)

    def compute_expected_score(self, mean: float, variance: float) -> float:
        if self.slope == 0:
            return self.minimum + (self.maximum - self.minimum) * float(ndtr(mean / np.sqrt(variance)))
        latent = mean + np.sqrt(variance) * QUADRATURE_POINTS
        return float(np.clip(self.center + latent / self.slope, self.minimum, self.maximum).mean())

    def compute_information(self, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        """Return a clipped score's Fisher information about the mean of z, as a fraction of an unclipped one's."""
        lower = np.clip((self.to_latent(self.minimum) - mean) / deviation, -6, 6)
        upper = np.clip((self.to_latent(self.maximum) - mean) / deviation, -6, 6)
        lower_density = _compute_density(lower)
        upper_density = _compute_density(upper)
        unclipped = ndtr(upper) - ndtr(lower) + lower * lower_density - upper * upper_density
        return unclipped + lower_density**2 / ndtr(lower) + upper_density**2 / ndtr(-upper)


@dataclass(frozen=True)
class ExampleBlock:
    """Examples with similar evaluation counts. Rows are padded to one width, and `mask` is False on the padding."""

    example_indices: np.ndarray  # [B]
    observation_indices: np.ndarray  # [B, W]
    candidate_indices: np.ndarray  # [B, W]
    pair_indices: np.ndarray  # [B, W, W], into a flattened [C, C] matrix
    mask: np.ndarray  # [B, W]


@dataclass(frozen=True)
class BlockSolution:
    block: ExampleBlock
    inverse: np.ndarray  # A [B, W, W], zero on the padding
    residual_weights: np.ndarray  # [B, W]: A times the site means minus the posterior mean of f


@dataclass(frozen=True)
class LatentPosterior:
    """The posterior of f has mean m + K mean_weights and covariance K - K covariance_correction K."""

    link: ScoreLink
    signal_weights: np.ndarray
    noise_weights: np.ndarray
    outlier_effects: OutlierEffects
    mean_weights: np.ndarray  # [C]
    covariance_correction: np.ndarray  # [C, C]
    solutions: list[BlockSolution]

    def predict_quality(self, matrices: KernelMatrices) -> QualityPrediction:
        """Predict M candidates, of which the first C are the evaluated ones."""
        count = len(self.mean_weights)
        prior_mean, kernel = _compute_prior(matrices, self.signal_weights, self.outlier_effects)
        cross = kernel[:, :count]
        regression = cross @ self.covariance_correction
        mean = prior_mean + cross @ self.mean_weights
        neutral_mean = mean - matrices.prior_mean + regression @ matrices.prior_mean[:count]
        return QualityPrediction(mean, neutral_mean, kernel - regression @ cross.T)


class CensoredScoreModel:
    """Keeps the sites and the weights between calls of `fit`, so a few iterations after each batch are enough."""

    def __init__(self, signal_prior: np.ndarray, noise_prior: np.ndarray) -> None:
        self._signal_prior = signal_prior
        self._noise_prior = noise_prior
        self._signal_weights = signal_prior
        self._noise_weights = noise_prior
        self._site_means = np.zeros(0)
        self._site_precisions = np.zeros(0)
        self._censoring = np.zeros(0)

    def fit(self, observations: Observations, matrices: KernelMatrices, iteration_count: int) -> LatentPosterior:
        """Run EP, with one fixed-point update of the weights in each iteration but the first.

        Args:
            observations: Every evaluation so far, in the order of the previous call.
            matrices: The prior over the C evaluated candidates.
            iteration_count: How many times the sites are updated.
        """
        link = ScoreLink.from_scores(observations.scores)
        latent = link.to_latent(observations.scores)
        censoring = link.get_censoring(observations.scores)
        self._initialize_sites(latent, censoring)
        blocks = list(_generate_blocks(observations, candidate_count=len(matrices.prior_mean)))
        outlier_effects = OutlierEffects.from_prior(matrices.instruction_ids)
        for iteration in range(iteration_count):
            posterior = self._condition_on_sites(link, blocks, matrices, outlier_effects)
            covariance = posterior.predict_quality(matrices).covariance
            precisions = [
                solution.inverse - solution.inverse @ covariance.take(solution.block.pair_indices) @ solution.inverse
                for solution in posterior.solutions
            ]
            self._update_sites(posterior, precisions, latent=latent, censoring=censoring)
            # In the first iteration the new sites are only guesses, and equal scores say nothing about variances.
            if iteration > 0 and link.minimum < link.maximum:
                self._update_signal_weights(posterior, matrices.signal_components)
                self._update_noise_weights(posterior, precisions, matrices.noise_components)
            outlier_effects = outlier_effects.match_moments(
                matrices.instruction_ids, posterior.mean_weights, posterior.covariance_correction
            )
        return self._condition_on_sites(link, blocks, matrices, outlier_effects)

    def _initialize_sites(self, latent: np.ndarray, censoring: np.ndarray) -> None:
        """Keep a fitted site unless a new minimum or maximum has changed its censoring."""
        site_means = latent + INITIAL_SITE_OFFSET * censoring
        site_precisions = np.where(censoring == 0, 1 / LIKELIHOOD_VARIANCE, 1.0)
        kept = np.flatnonzero(self._censoring * censoring[: len(self._censoring)] > 0)
        site_means[kept] = self._site_means[kept]
        site_precisions[kept] = self._site_precisions[kept]
        self._site_means = site_means
        self._site_precisions = site_precisions
        self._censoring = censoring

    def _condition_on_sites(
        self, link: ScoreLink, blocks: list[ExampleBlock], matrices: KernelMatrices, outlier_effects: OutlierEffects
    ) -> LatentPosterior:
        prior_mean, kernel = _compute_prior(matrices, self._signal_weights, outlier_effects)
        noise = np.tensordot(self._noise_weights, matrices.noise_components, 1)
        count = len(prior_mean)
        precision = np.zeros((count, count))
        information = np.zeros(count)
        inverses = []
        for block in blocks:
            pair_mask = block.mask[:, :, None] & block.mask[:, None, :]
            site_variances = np.eye(block.mask.shape[1]) / self._site_precisions[block.observation_indices][:, None]
            inverse = np.linalg.inv(noise.take(block.pair_indices) * pair_mask + site_variances) * pair_mask
            weighted_means = _multiply_rows(inverse, self._site_means[block.observation_indices])
            precision += _sum_by_pair(block, inverse, count)
            information += np.bincount(block.candidate_indices.ravel(), weighted_means.ravel(), count)
            inverses.append(inverse)
        right_side = np.column_stack([precision, information - precision @ prior_mean])
        solved = np.linalg.solve(np.eye(count) + precision @ kernel, right_side)
        mean = prior_mean + kernel @ solved[:, -1]
        solutions = []
        for block, inverse in zip(blocks, inverses, strict=True):
            residuals = self._site_means[block.observation_indices] - mean[block.candidate_indices]
            solutions.append(BlockSolution(block, inverse, _multiply_rows(inverse, residuals)))
        return LatentPosterior(
            link=link,
            signal_weights=self._signal_weights,
            noise_weights=self._noise_weights,
            outlier_effects=outlier_effects,
            mean_weights=solved[:, -1],
            covariance_correction=solved[:, :-1],
            solutions=solutions,
        )

    def _update_sites(
        self, posterior: LatentPosterior, precisions: list[np.ndarray], *, latent: np.ndarray, censoring: np.ndarray
    ) -> None:
        """Match the moments of each cavity (leave-one-out) distribution times its likelihood."""
        residual_weights = np.zeros(len(latent))
        marginal_precisions = np.zeros(len(latent))
        for solution, precision in zip(posterior.solutions, precisions, strict=True):
            mask = solution.block.mask
            indices = solution.block.observation_indices[mask]
            residual_weights[indices] = solution.residual_weights[mask]
            marginal_precisions[indices] = precision.diagonal(axis1=1, axis2=2)[mask]
        cavity_mean = self._site_means - residual_weights / marginal_precisions
        cavity_variance = np.maximum(1 / marginal_precisions - 1 / self._site_precisions, 0)
        deviation = np.sqrt(cavity_variance + LIKELIHOOD_VARIANCE)
        margin = censoring * (cavity_mean - latent) / deviation
        mills_ratio = np.exp(-(margin**2) / 2 - log_ndtr(margin)) / np.sqrt(2 * np.pi)
        reduction = np.clip(mills_ratio * (mills_ratio + margin), MIN_VARIANCE_REDUCTION, 1)
        is_censored = censoring != 0
        site_precisions = 1 / np.where(is_censored, deviation**2 / reduction - cavity_variance, LIKELIHOOD_VARIANCE)
        site_means = np.where(is_censored, cavity_mean + censoring * mills_ratio * deviation / reduction, latent)
        old_weights = (1 - EP_STEP_SIZE) * self._site_precisions
        new_weights = EP_STEP_SIZE * site_precisions
        self._site_precisions = old_weights + new_weights
        self._site_means = (old_weights * self._site_means + new_weights * site_means) / self._site_precisions

    def _update_signal_weights(self, posterior: LatentPosterior, components: np.ndarray) -> None:
        self._signal_weights = update_variance_weights(
            self._signal_weights,
            observed=np.tensordot(components, np.outer(posterior.mean_weights, posterior.mean_weights), 2),
            expected=np.tensordot(components, posterior.covariance_correction, 2),
            prior=self._signal_prior,
            prior_count=SIGNAL_PRIOR_COUNT,
        )

    def _update_noise_weights(
        self, posterior: LatentPosterior, precisions: list[np.ndarray], components: np.ndarray
    ) -> None:
        count = len(posterior.mean_weights)
        observed = np.zeros((count, count))
        expected = np.zeros((count, count))
        for solution, precision in zip(posterior.solutions, precisions, strict=True):
            residual_weights = solution.residual_weights
            observed += _sum_by_pair(solution.block, residual_weights[:, :, None] * residual_weights[:, None], count)
            expected += _sum_by_pair(solution.block, precision, count)
        weights = update_variance_weights(
            self._noise_weights,
            observed=np.tensordot(components, observed, 2),
            expected=np.tensordot(components, expected, 2),
            prior=self._noise_prior,
            prior_count=NOISE_PRIOR_COUNT,
        )
        self._noise_weights = weights / weights.sum()


def _compute_prior(
    matrices: KernelMatrices, signal_weights: np.ndarray, outlier_effects: OutlierEffects
) -> tuple[np.ndarray, np.ndarray]:
    outlier_mean, outlier_kernel = outlier_effects.compute_moments(matrices.instruction_ids)
    kernel = np.tensordot(signal_weights, matrices.signal_components, 1)
    return matrices.prior_mean + outlier_mean, kernel + outlier_kernel


def _generate_blocks(observations: Observations, candidate_count: int) -> Iterator[ExampleBlock]:
    order = np.argsort(observations.example_indices, kind="stable")
    examples, starts, counts = np.unique(observations.example_indices[order], return_index=True, return_counts=True)
    groups = np.ceil(np.log(np.maximum(counts, 4)) / np.log(BLOCK_WIDTH_RATIO) - 1e-9)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        offsets = np.arange(counts[members].max())
        block_size = max(1, MAX_BLOCK_ELEMENTS // len(offsets) ** 2)
        for first in range(0, len(members), block_size):
            rows = members[first : first + block_size]
            observation_indices = order[np.minimum(starts[rows, None] + offsets, len(order) - 1)]
            candidate_indices = observations.candidate_indices[observation_indices]
            yield ExampleBlock(
                example_indices=examples[rows],
                observation_indices=observation_indices,
                candidate_indices=candidate_indices,
                pair_indices=candidate_indices[:, :, None] * candidate_count + candidate_indices[:, None, :],
                mask=offsets < counts[rows, None],
            )


def _sum_by_pair(block: ExampleBlock, values: np.ndarray, candidate_count: int) -> np.ndarray:
    """Add `values` [B, W, W] into a [C, C] matrix."""
    sums = np.bincount(block.pair_indices.ravel(), values.ravel(), candidate_count**2)
    return sums.reshape(candidate_count, candidate_count)


def _multiply_rows(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _compute_density(values: np.ndarray) -> np.ndarray:
    return np.exp(-(values**2) / 2) / np.sqrt(2 * np.pi)
