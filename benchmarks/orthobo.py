"""OrthoBO's estimator of expected improvement against plain Monte Carlo, on the test functions of its paper.

Run `python -m benchmarks.orthobo`. docs/other-methods.md explains the columns.

    estimates    [R, m]   the EI of m candidates in each of R repeats
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.test_functions import Ackley, Hartmann, Levy, Michalewicz
from scipy.stats import qmc

from dspy_hbbops.acquisition.analytic import Query
from dspy_hbbops.acquisition.orthogonal import Draws, sample_gp_draws
from dspy_hbbops.surrogates.gp import matern52
from dspy_hbbops.surrogates.laplace import PRIOR_DEVIATION, LaplaceApproximation
from dspy_hbbops.surrogates.posterior import standardize
from dspy_hbbops.surrogates.threads import limit_to_one_thread

RESULTS_PATH = Path(__file__).with_name("baselines") / "orthobo.jsonl"
FUNCTIONS = {"Hartmann6": Hartmann(6), "Ackley8": Ackley(8), "Michalewicz10": Michalewicz(10), "Levy16": Levy(16)}
# The first is the `orthobo` method's. The second is the cap in OptunaHub's OrthoBO sampler.
MAX_DEVIATIONS = (PRIOR_DEVIATION, 0.1)
OBSERVATION_COUNT = 32
CANDIDATE_COUNT = 256
DRAW_COUNT = 32
# Flips are counted among this many of the best candidates, because the order of the rest decides nothing.
RANKED_COUNT = 20


def iter_results(seeds: Sequence[int] = range(5), repeat_count: int = 64) -> Iterator[dict[str, Any]]:
    """Yield percentages for each cap on the deviation of q, each function and each seed's data set."""
    for max_deviation, name, seed in itertools.product(MAX_DEVIATIONS, FUNCTIONS, seeds):
        with limit_to_one_thread():
            fractions = compare_estimators(sample_repeats(name, seed, repeat_count, max_deviation))
        percentages = {key: round(100 * value, 2) for key, value in fractions.items()}
        yield {"max_deviation": max_deviation, "function": name, "seed": seed, "draws": DRAW_COUNT, **percentages}


def sample_repeats(function_name: str, seed: int, repeat_count: int, max_deviation: float) -> list[Draws]:
    function = FUNCTIONS[function_name]
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(qmc.Sobol(function.dim, seed=rng).random(OBSERVATION_COUNT))
    candidates = torch.from_numpy(qmc.Sobol(function.dim, seed=rng).random(CANDIDATE_COUNT))
    lower_bounds, upper_bounds = function.bounds
    y = standardize((-function(lower_bounds + (upper_bounds - lower_bounds) * x)).tolist())
    laplace = LaplaceApproximation(x, y, matern52, max_deviation)
    query = Query(best=y.max().item(), observations=len(y), rng=rng)
    return [sample_gp_draws(laplace, candidates, query, DRAW_COUNT) for _ in range(repeat_count)]


def compare_estimators(repeats: Sequence[Draws]) -> dict[str, float]:
    plain = torch.stack([draws.compute_plain_mean() for draws in repeats])
    orthogonal = torch.stack([draws.compute_orthogonal_mean() for draws in repeats])
    return {
        "variance_saved": 1 - (orthogonal.var(dim=0).sum() / plain.var(dim=0).sum()).item(),
        "ceiling": compute_ceiling(repeats),
        "agreement_plain": compute_agreement(plain),
        "agreement_orthogonal": compute_agreement(orthogonal),
        "flips_plain": compute_flip_rate(plain, reference=plain.mean(dim=0)),
        "flips_orthogonal": compute_flip_rate(orthogonal, reference=plain.mean(dim=0)),
    }


def compute_ceiling(repeats: Sequence[Draws]) -> float:
    """Return the fraction of the variance that the best linear control variate would save."""
    values = torch.cat([draws.values for draws in repeats])
    controls = torch.cat([draws.controls for draws in repeats])
    centered = values - values.mean(dim=0)
    explained = controls @ torch.linalg.lstsq(controls, centered).solution
    return (explained.square().sum() / centered.square().sum()).item()


def compute_agreement(estimates: torch.Tensor) -> float:
    """Return the probability that two repeats rank the same candidate first."""
    counts = estimates.argmax(dim=1).bincount()
    return int(counts @ (counts - 1)) / (len(estimates) * (len(estimates) - 1))


def compute_flip_rate(estimates: torch.Tensor, reference: torch.Tensor) -> float:
    """Return how often a repeat reverses two candidates that are adjacent in the ranking by `reference`."""
    ranking = reference.argsort(descending=True)[:RANKED_COUNT]
    return (estimates[:, ranking].diff(dim=1) > 0).double().mean().item()


if __name__ == "__main__":
    rows = list(iter_results())
    RESULTS_PATH.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    groups = pd.DataFrame(rows).drop(columns=["seed", "draws"]).groupby(["max_deviation", "function"], sort=False)
    print(groups.mean().assign(standard_error=groups["variance_saved"].sem()).round(1).to_string())
