"""`fabolas` against random search and Hyperband on synthetic problems, to tell a bug from a poor fit to prompts.

The pool is a 20 x 20 grid over the Branin function, mapped to an accuracy. Run `python -m benchmarks.fabolas`.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.test_functions import Branin
from scipy.stats import norm

from dspy_hbbops import Prompt, select_prompt

RESULTS_PATH = Path(__file__).with_name("baselines") / "fabolas.jsonl"
GRID = np.array(list(itertools.product(np.linspace(0, 1, 20), repeat=2)))
EXAMPLE_COUNT = 160
MAX_CALLS = 10 * EXAMPLE_COUNT
METHODS = ("fabolas", "hyperband", "random")
# "learning curve" is the paper's setting. The other two have the scores of prompts, with and without useful features.
PROBLEMS = ("learning curve", "binary scores", "binary scores, shuffled features")
# The fraction of a binary score's latent variance that is the example's difficulty.
DIFFICULTY_FRACTION = 0.5


def compute_accuracies() -> np.ndarray:
    """Return each grid point's score at full fidelity, between 0.3 and 0.9."""
    branin = Branin()
    lower_bounds, upper_bounds = branin.bounds
    losses = branin(lower_bounds + (upper_bounds - lower_bounds) * torch.from_numpy(GRID)).numpy()
    return 0.3 + 0.6 * np.exp(-(losses - losses.min()) / 20)


def generate_scores(problem: str, accuracies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shape [candidates, examples], with the examples in the order in which a search evaluates them."""
    noise = rng.normal(size=(len(accuracies), EXAMPLE_COUNT))
    if problem == "learning curve":
        # The mean of the first k scores falls short of the accuracy by a multiple of (1 - k / n)^2, as in the paper.
        counts = np.arange(1, EXAMPLE_COUNT + 1)
        biases = (0.15 + 0.1 * GRID[:, :1]) * (1 - counts / EXAMPLE_COUNT) ** 2
        return np.diff(counts * (accuracies[:, None] - biases), prepend=0) + 0.02 * noise
    difficulties = rng.normal(size=EXAMPLE_COUNT)
    latent = DIFFICULTY_FRACTION**0.5 * difficulties + (1 - DIFFICULTY_FRACTION) ** 0.5 * noise
    return (latent < norm.ppf(accuracies)[:, None]).astype(float)


def run_search(problem: str, method: str, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    accuracies = compute_accuracies()
    scores = generate_scores(problem, accuracies, rng)
    features = rng.permutation(GRID) if "shuffled" in problem else GRID
    example_counts = np.zeros(len(GRID), dtype=int)

    def get_next_score(prompt: Prompt, example: int) -> float:
        example_counts[prompt.instruction_index] += 1
        return scores[prompt.instruction_index, example_counts[prompt.instruction_index] - 1]

    def encode_indices(texts: list[str]) -> list[np.ndarray]:
        return [features[int(text) if text.isdigit() else 0] for text in texts]

    instructions = map(str, range(len(GRID)))
    result = select_prompt(
        instructions, [], range(EXAMPLE_COUNT), get_next_score, MAX_CALLS, method, seed, encoder=encode_indices
    )
    regret = 100 * float(accuracies.max() - accuracies[result.best.instruction_index])
    return {
        "problem": problem,
        "method": method,
        "seed": seed,
        "calls": result.metric_calls,
        "regret": round(regret, 3),
    }


def iter_results(seeds: Sequence[int] = range(10)) -> Iterator[dict[str, Any]]:
    return itertools.starmap(run_search, itertools.product(PROBLEMS, METHODS, seeds))


if __name__ == "__main__":
    rows = list(iter_results())
    RESULTS_PATH.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    print(pd.DataFrame(rows).groupby(["problem", "method"], sort=False)["regret"].agg(["mean", "sem"]).round(2))
