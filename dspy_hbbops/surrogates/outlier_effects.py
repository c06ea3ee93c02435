"""A spike-and-slab prior on each instruction's own effect, approximated by expectation propagation.

Most rewrites change little, but one that states a missing rule, or that breaks the output format, changes a lot. Under
a Gaussian prior its first scores would be taken for noise, and it would not be evaluated again.

Symbols and shapes:
    M, P    the numbers of candidates and of predictors
    G       the number of distinct instructions among the evaluated candidates
    ids     [M, P]: a number for each candidate's instruction that is unique across predictors
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr

OUTLIER_PROBABILITY = 0.05
# In units of the noise deviation: about 27 points of accuracy.
OUTLIER_DEVIATION = 0.7


@dataclass(frozen=True)
class OutlierEffects:
    """The Gaussian that stands in for the prior of each effect. All arrays are [G].

    Attributes:
        ids: The instructions, in ascending order.
        positive_probabilities: The posterior probability that the effect is an outlier, and a gain.
    """

    ids: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    positive_probabilities: np.ndarray

    @classmethod
    def from_prior(cls, ids: np.ndarray) -> "OutlierEffects":
        unique_ids = np.unique(ids)
        probabilities = np.full(len(unique_ids), OUTLIER_PROBABILITY)
        return cls(unique_ids, np.zeros(len(unique_ids)), probabilities * OUTLIER_DEVIATION**2, probabilities / 2)

    def get_positive_probabilities(self, ids: np.ndarray) -> np.ndarray:
        """Return `positive_probabilities` in the shape of `ids`."""
        effects = self._extend(ids)
        return effects.positive_probabilities[np.searchsorted(effects.ids, ids)]

    def compute_moments(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what the effects add to the prior mean [M] and covariance [M, M]."""
        effects = self._extend(ids)
        features = effects._build_features(ids)
        return features @ effects.means, (features * effects.variances) @ features.T

    def match_moments(
        self, ids: np.ndarray, mean_weights: np.ndarray, covariance_correction: np.ndarray
    ) -> "OutlierEffects":
        """Return the Gaussians that give each effect the posterior mean and variance that the mixture prior gives."""
        features = self._build_features(ids)
        marginal_precisions = np.einsum("mg,mg->g", features, covariance_correction @ features)
        # The likelihood of each effect, with its current Gaussian divided out.
        scale = 1 / np.maximum(1 - self.variances * marginal_precisions, 1e-6)
        precisions = scale * marginal_precisions
        information = scale * (features.T @ mean_weights) + precisions * self.means
        slab_variances = 1 / (precisions + OUTLIER_DEVIATION**-2)
        slab_means = slab_variances * information
        log_bayes_factors = (slab_means * information + np.log(slab_variances / OUTLIER_DEVIATION**2)) / 2
        probabilities = expit(logit(OUTLIER_PROBABILITY) + log_bayes_factors)
        posterior_means = probabilities * slab_means
        posterior_variances = probabilities * (slab_variances + (1 - probabilities) * slab_means**2)
        # A mixture can be wider than its likelihood, which no Gaussian prior reproduces.
        variances = 1 / np.maximum(1 / np.maximum(posterior_variances, 1e-9) - precisions, OUTLIER_DEVIATION**-2)
        means = posterior_means * (1 + variances * precisions) - variances * information
        return OutlierEffects(self.ids, means, variances, probabilities * ndtr(slab_means / np.sqrt(slab_variances)))

    def _extend(self, ids: np.ndarray) -> "OutlierEffects":
        """Add the unknown ones among `ids`, with the moments of the prior."""
        if np.array_equal(np.unique(ids), self.ids):
            return self
        effects = OutlierEffects.from_prior(np.concatenate([self.ids, ids.ravel()]))
        known = np.searchsorted(effects.ids, self.ids)
        effects.means[known] = self.means
        effects.variances[known] = self.variances
        effects.positive_probabilities[known] = self.positive_probabilities
        return effects

    def _build_features(self, ids: np.ndarray) -> np.ndarray:
        return (ids[:, :, None] == self.ids).any(axis=1).astype(float)
