"""The regression that TRIPLE-GSE ranks candidates by (Shi et al., 2024).

x    [n, d]   features
y    [n]      mean scores
"""

import warnings

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import r2_score
from sklearn.neural_network import MLPRegressor

from dspy_hbbops.surrogates.posterior import standardize

MIN_ROWS = 10
HELD_OUT_FRACTION = 0.2


def predict_with_ensemble(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the predictions of three models at `x`, weighted by held-out R², or `y` if none beats a constant."""
    if len(y) < MIN_ROWS or np.ptp(y) == 0:
        return y
    inputs = x - x.mean(axis=0)
    targets = standardize(y.tolist()).numpy()
    seed = int(rng.integers(2**31))
    test_rows, train_rows = np.split(rng.permutation(len(y)), [int(HELD_OUT_FRACTION * len(y))])
    models: list[RegressorMixin] = [
        BayesianRidge(),
        GradientBoostingRegressor(n_estimators=50, max_features="sqrt", random_state=seed),
        MLPRegressor(hidden_layer_sizes=(32,), solver="lbfgs", alpha=10.0, max_iter=40, random_state=seed),
    ]
    weighted_predictions = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for model in models:
            model.fit(inputs[train_rows], targets[train_rows])
            weight = r2_score(targets[test_rows], model.predict(inputs[test_rows]))
            if weight > 0:
                weighted_predictions.append(weight * model.fit(inputs, targets).predict(inputs))
    return np.sum(weighted_predictions, axis=0) if weighted_predictions else y
