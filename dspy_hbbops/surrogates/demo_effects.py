"""Each demo's additive effect on the score, from the shared-demos component of a `ScorePosterior`.

That component is a linear model: a set of n demos contributes the sum of their coefficients over sqrt(n).
"""

from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.candidate import Axis
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.surrogates.demo_overlap import EMPTY_SET_TEXT, build_demo_membership
from dspy_hbbops.surrogates.score_model import ScorePosterior


@dataclass(frozen=True)
class DemoEffect:
    """The posterior mean and deviation of what a demo adds, in score units, to the evaluated sets that contain it."""

    predictor_index: int
    demo_text: str
    mean: float
    deviation: float


def estimate_demo_effects(space: SearchSpace, posterior: ScorePosterior) -> list[DemoEffect]:
    """Return an effect for each demo of an evaluated candidate, on every predictor with more than one demo set."""
    effects = []
    for weight, component in zip(posterior.weights.tolist(), posterior.components, strict=True):
        if not component.is_demo_overlap or component.axis_index is None:
            continue
        predictor_index = Axis.from_index(component.axis_index).predictor_index
        texts, membership = build_demo_membership(space.predictors[predictor_index].demo_texts)
        rows = membership[posterior.observed_indices[:, component.axis_index]]
        used_columns = [column for column in np.unique(rows.indices) if texts[column] != EMPTY_SET_TEXT]
        features = rows[:, used_columns].toarray()
        means = weight * features.T @ posterior.mean_weights
        reductions = weight**2 * (posterior.covariance_correction @ features * features).sum(axis=0)
        deviations = np.sqrt(np.maximum(weight - reductions, 0))
        scales = posterior.scale * features.sum(axis=0) / np.count_nonzero(features, axis=0)
        for column, mean, deviation in zip(used_columns, scales * means, scales * deviations, strict=True):
            effects.append(DemoEffect(predictor_index, texts[column], float(mean), float(deviation)))
    return effects
