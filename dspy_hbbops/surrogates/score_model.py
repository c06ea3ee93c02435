"""A Gaussian process on every evaluation of a fixed pool.

    score(c, j) = difficulty(j) + scale * (r(j) f(c) + sqrt(r(j)) noise(c, j))

Symbols and shapes:
    C, J            the numbers of evaluated candidates and of examples
    difficulty [J]  has a flat prior, so only differences between candidates on one example count
    r [J]           the example variance ratio: the variance of an example's scores over the average example's
    f [C]           candidate quality; its prior covariance K [C, C] is a weighted sum of kernel components
    noise [C, J]    independent between examples; its covariance over candidates is another weighted sum

The evaluations reduce to a precision matrix [C, C] and an information vector [C], which is exact for any pattern of
missing evaluations. The cost is cubic in C, not in the number of evaluations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import History
from dspy_hbbops.surrogates.kernel_components import KernelComponent, to_index_array
from dspy_hbbops.surrogates.variance_weights import update_variance_weights

# An example's variance ratio is shrunk toward 1 with this many degrees of freedom.
VARIANCE_RATIO_PRIOR_COUNT = 2.7
# A priori, candidates differ by about a fifth of the noise deviation, and most noise is independent between them.
PRIOR_SIGNAL_VARIANCE = 0.05
PRIOR_INDEPENDENT_NOISE_FRACTION = 0.65
MIN_INDEPENDENT_NOISE_FRACTION = 0.05
# How many observations the prior of each weight is worth.
SIGNAL_PRIOR_COUNT = 1.0
NOISE_PRIOR_COUNT = 3.0
MAX_BLOCK_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class ScorePosterior:
    """The posterior of f. A score is `mean_offset + scale * f`.

    Attributes:
        weights: The prior variance of each of `components`.
        observed_indices: The evaluated candidates [C, axes].
        mean_weights: [C]. The posterior mean is K mean_weights.
        covariance_correction: [C, C]. The posterior covariance is K - K covariance_correction K.
        example_variance_ratio: r [J].
        spread: Twice the deviation of all scores, which is 1 for a balanced binary metric.
        log_evidence: The log Bayes factor against the hypothesis that all candidates are equal.
    """

    components: Sequence[KernelComponent]
    weights: np.ndarray
    observed_indices: np.ndarray
    mean_weights: np.ndarray
    covariance_correction: np.ndarray
    example_variance_ratio: np.ndarray
    scale: float = 1.0
    mean_offset: float = 0.0
    spread: float = 1.0
    log_evidence: float = 0.0

    def get_joint_distribution(
        self, candidates: Sequence[Candidate], axis_index: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and covariance of f, or of the part of f that the axis at `axis_index` explains."""
        indices = to_index_array(candidates)
        cross = self._compute_kernel(indices, self.observed_indices, axis_index)
        covariance = self._compute_kernel(indices, indices, axis_index) - cross @ self.covariance_correction @ cross.T
        return cross @ self.mean_weights, covariance

    def get_marginals(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of f."""
        cross = self._compute_kernel(to_index_array(candidates), self.observed_indices)
        variance = self.weights.sum() - (cross @ self.covariance_correction * cross).sum(axis=1)
        return cross @ self.mean_weights, np.maximum(variance, 1e-12)

    def get_mean(self, candidates: Sequence[Candidate]) -> np.ndarray:
        return self._compute_kernel(to_index_array(candidates), self.observed_indices) @ self.mean_weights

    def _compute_kernel(self, left: np.ndarray, right: np.ndarray, axis_index: int | None = None) -> np.ndarray:
        kernel = np.zeros((len(left), len(right)))
        for weight, component in zip(self.weights.tolist(), self.components, strict=True):
            if axis_index is None or component.axis_index == axis_index:
                kernel += weight * component(left, right)
        return kernel


@dataclass(frozen=True)
class SufficientStatistics:
    """The log likelihood of f is information' f - f' precision f / 2. The other two fields fit the noise weights."""

    precision: np.ndarray  # [C, C]
    information: np.ndarray  # [C]
    residual_products: np.ndarray  # [C, C]
    degrees_of_freedom: np.ndarray  # [C, C]


class ScoreModel:
    """Each `update` moves the weights by one fixed-point step, so that they track their optimum during a search.

    `outlier_variance` is the squared effect that the prior expects of one choice on each axis.
    """

    def __init__(
        self,
        components: Sequence[KernelComponent],
        n_examples: int,
        weigh_examples: bool = True,
        outlier_variance: float = 0.0,
    ) -> None:
        self.components = [*components, KernelComponent(None)]
        self._n_examples = n_examples
        self._weigh_examples = weigh_examples
        weights = np.array([component.prior_weight for component in self.components])
        outlier_fractions = np.array([component.outlier_fraction for component in self.components])
        self._signal_prior = PRIOR_SIGNAL_VARIANCE * weights / len(weights) + outlier_variance * outlier_fractions
        shared_noise = np.array([component.is_in_noise for component in components], dtype=float)
        shared_noise *= (1 - PRIOR_INDEPENDENT_NOISE_FRACTION) / max(shared_noise.sum(), 1)
        self._noise_prior = np.append(shared_noise, 1 - shared_noise.sum())
        self.signal_weights = self._signal_prior
        self.noise_weights = self._noise_prior
        self._posterior: ScorePosterior | None = None

    def get_prior(self, axis_count: int) -> ScorePosterior:
        return ScorePosterior(
            components=self.components,
            weights=self.signal_weights,
            observed_indices=np.zeros((0, axis_count), dtype=int),
            mean_weights=np.zeros(0),
            covariance_correction=np.zeros((0, 0)),
            example_variance_ratio=np.ones(self._n_examples),
        )

    def update(self, history: History, candidates: Sequence[Candidate]) -> ScorePosterior:
        """Return the posterior given all evaluations of `candidates` in `history`."""
        indices = to_index_array(candidates)
        values = history.to_matrix(candidates)[:, : self._n_examples]
        is_scored = ~np.isnan(values)
        spread = 2 * float(values[is_scored].std()) or 1.0
        variance_ratio, scale, difficulty = compute_example_statistics(values, spread)
        if not self._weigh_examples:
            variance_ratio = np.ones_like(variance_ratio)
        component_matrices = np.stack([component(indices, indices) for component in self.components], dtype=float)
        previous_mean = np.zeros(len(candidates))
        if self._posterior is not None:
            previous_mean = self._posterior.get_mean(candidates)
        statistics = compute_sufficient_statistics(
            values=np.where(is_scored, values - difficulty, 0.0) / scale,
            is_scored=is_scored,
            variance_ratio=variance_ratio,
            noise=np.tensordot(self.noise_weights, component_matrices, 1),
            quality=previous_mean,
        )
        self._update_weights(component_matrices, statistics)
        kernel = np.tensordot(self.signal_weights, component_matrices, 1)
        mean_weights, covariance_correction, log_evidence = condition_on_statistics(kernel, statistics)

        # Examples enter in random order, so a mean over the examples is unbiased even if one over evaluations is not.
        effects = scale * variance_ratio * (kernel @ mean_weights)[:, None]
        mean_offset = np.nanmean((values - effects)[:, is_scored.any(axis=0)], axis=0).mean()
        self._posterior = ScorePosterior(
            components=self.components,
            weights=self.signal_weights,
            observed_indices=indices,
            mean_weights=mean_weights,
            covariance_correction=covariance_correction,
            example_variance_ratio=np.concatenate([variance_ratio, np.ones(self._n_examples - len(variance_ratio))]),
            scale=scale,
            mean_offset=float(mean_offset),
            spread=spread,
            log_evidence=log_evidence,
        )
        return self._posterior

    def _update_weights(self, component_matrices: np.ndarray, statistics: SufficientStatistics) -> None:
        def project(matrix: np.ndarray) -> np.ndarray:
            return np.tensordot(component_matrices, matrix, 2)

        kernel = np.tensordot(self.signal_weights, component_matrices, 1)
        mean_weights, covariance_correction, _ = condition_on_statistics(kernel, statistics)
        signal_weights = update_variance_weights(
            self.signal_weights,
            observed=project(np.outer(mean_weights, mean_weights)),
            expected=project(covariance_correction),
            prior=self._signal_prior,
            prior_count=SIGNAL_PRIOR_COUNT,
        )
        noise_weights = update_variance_weights(
            self.noise_weights,
            observed=project(statistics.residual_products),
            expected=project(statistics.degrees_of_freedom),
            prior=self._noise_prior,
            prior_count=NOISE_PRIOR_COUNT,
        )
        noise_weights[-1] = max(noise_weights[-1], MIN_INDEPENDENT_NOISE_FRACTION * noise_weights.sum())
        self.signal_weights = signal_weights
        self.noise_weights = noise_weights / noise_weights.sum()


def compute_difference_deviations(covariance: np.ndarray, row: int) -> np.ndarray:
    """Return the deviation of each candidate's difference from the one in `row`."""
    return np.sqrt(np.maximum(covariance.diagonal() - 2 * covariance[row] + covariance[row, row], 1e-18))


def compute_example_statistics(values: np.ndarray, spread: float) -> tuple[np.ndarray, float, np.ndarray]:
    """Return r [J], the noise deviation on an average example, and each example's mean [J], from `values` [C, J]."""
    counts = (~np.isnan(values)).sum(axis=0)
    means = np.nansum(values, axis=0) / np.maximum(counts, 1)
    squares = np.nansum((values - means) ** 2, axis=0)
    degrees_of_freedom = np.maximum(counts - 1, 0)
    shrinkage_weight = 1 / (degrees_of_freedom + VARIANCE_RATIO_PRIOR_COUNT)
    # This fixed point of the shrinkage stays unbiased although high-variance examples are evaluated more often.
    # While all candidates agree, a pseudo-observation keeps the scale above zero.
    weighted_squares = squares @ shrinkage_weight if squares.max() > 1e-20 * spread**2 else spread**2 / 8
    variance = weighted_squares / max(degrees_of_freedom @ shrinkage_weight, 0.5)
    return (squares / variance + VARIANCE_RATIO_PRIOR_COUNT) * shrinkage_weight, float(variance**0.5), means


def compute_sufficient_statistics(
    *,
    values: np.ndarray,
    is_scored: np.ndarray,
    variance_ratio: np.ndarray,
    noise: np.ndarray,
    quality: np.ndarray,
) -> SufficientStatistics:
    """Integrate each example's difficulty out, and sum the examples' likelihoods of f.

    Args:
        values: Centered and scaled scores [C, J], zero where `is_scored` is False.
        is_scored: [C, J].
        variance_ratio: r [J].
        noise: The noise covariance [C, C].
        quality: The current estimate of f [C], from which residuals are taken.
    """
    count = len(values)
    # Index `count` is the padding of every block.
    noise = np.pad(noise, (0, 1))
    values = np.pad(values, ((0, 1), (0, 0)))
    quality = np.pad(quality, (0, 1))
    precision = np.zeros((count + 1) ** 2)
    degrees_of_freedom = np.zeros_like(precision)
    information = np.zeros_like(quality)
    whitened = np.zeros_like(values)
    for columns, rows in _generate_blocks(is_scored):
        mask = (rows < count).astype(float)
        pairs = rows[:, :, None] * (count + 1) + rows[:, None, :]
        inverse = np.linalg.inv(noise.take(pairs) + (1 - mask)[:, None] * np.eye(rows.shape[1]))
        row_sums = inverse @ mask[:, :, None]
        contrast = inverse - row_sums * row_sums.mT / row_sums.sum(axis=1, keepdims=True)
        scores = values[rows, columns[:, None]]
        ratio = variance_ratio[columns]
        products = contrast @ np.stack([scores, scores - ratio[:, None] * quality[rows]], axis=2)
        np.add.at(precision, pairs.ravel(), (contrast * ratio[:, None, None]).ravel())
        np.add.at(information, rows.ravel(), products[:, :, 0].ravel())
        # For the noise weights, each example is standardized by its own variance, and a constant one is left out.
        variance = np.square(scores).sum(axis=1) / (mask.sum(axis=1) - 1)
        has_variance = variance > 1e-12
        inverse_deviation = has_variance / np.sqrt(np.maximum(variance, 1e-12))
        whitened[rows, columns[:, None]] = products[:, :, 1] * inverse_deviation[:, None]
        np.add.at(degrees_of_freedom, pairs.ravel(), (contrast * has_variance[:, None, None]).ravel())
    return SufficientStatistics(
        precision=precision.reshape(count + 1, count + 1)[:count, :count],
        information=information[:count],
        residual_products=whitened[:count] @ whitened[:count].T,
        degrees_of_freedom=degrees_of_freedom.reshape(count + 1, count + 1)[:count, :count],
    )


def condition_on_statistics(
    kernel: np.ndarray, statistics: SufficientStatistics
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean weights, covariance correction and log evidence, without inverting the singular precision."""
    factors, pivots = lu_factor(np.eye(len(kernel)) + statistics.precision @ kernel, check_finite=False)
    right_side = np.hstack([statistics.precision, statistics.information[:, None]])
    solved = lu_solve((factors, pivots), right_side, check_finite=False)
    mean_weights = solved[:, -1]
    log_evidence = (statistics.information @ kernel @ mean_weights - np.log(np.abs(factors.diagonal())).sum()) / 2
    return mean_weights, solved[:, :-1], log_evidence.item()


def _generate_blocks(is_scored: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield examples with similar evaluation counts, and their candidates' rows padded to one width."""
    counts = is_scored.sum(axis=0)
    groups = np.ceil(np.log(np.maximum(counts, 4)) / np.log(1.5))
    for group in np.unique(groups[counts > 1]):
        members = np.flatnonzero((groups == group) & (counts > 1))
        width = counts[members].max()
        block_count = min(len(members), 1 + len(members) * width**2 // MAX_BLOCK_ELEMENTS)
        for columns in np.array_split(members, block_count):
            rows = np.argsort(~is_scored[:, columns].T, axis=1, kind="stable")[:, :width]
            padded_rows = np.where(np.arange(width) < counts[columns, None], rows, len(is_scored))
            yield columns, padded_rows
