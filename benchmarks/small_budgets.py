"""Fixed pools with few metric calls, on synthetic binary scores: `python -m benchmarks.small_budgets`.

It counts how often a method finds a much better instruction, and how often it replaces a slightly better original.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtri

from dspy_hbbops import Prompt, select_prompt

RESULTS_PATH = Path(__file__).parent / "tables/small-budgets.jsonl"
BETTER_INSTRUCTION = "better instruction"
BETTER_ORIGINAL = "better original"
METHODS = ("pooled", "triple-sh", "hyperband")
BUDGETS = (60, 120)
# The numbers of instructions and of demo sets. The original is the first instruction without demos.
SHAPES = ((3, 6), (4, 4), (5, 10), (5, 50))
EXAMPLE_COUNT = 100
# Replacing the original is measured on fewer seeds, because the methods differ widely in it.
SEED_COUNTS = {BETTER_INSTRUCTION: 60, BETTER_ORIGINAL: 20}


def generate_accuracies(case: str, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    if case == BETTER_ORIGINAL:
        accuracies = np.full(shape, 0.7)
        accuracies[0, 0] = 0.73
    else:
        accuracies = np.full(shape, rng.choice([0.35, 0.5]))
        accuracies[rng.integers(1, shape[0])] += 0.4
    return accuracies


def generate_scores(accuracies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shape [instructions, demo sets, examples]. In half of the problems, examples differ in difficulty."""
    difficulty_variance = rng.choice([0, 0.5])
    difficulty = rng.normal(0, np.sqrt(difficulty_variance), EXAMPLE_COUNT)
    noise = rng.normal(0, np.sqrt(1 - difficulty_variance), (*accuracies.shape, EXAMPLE_COUNT))
    return difficulty + noise < ndtri(accuracies)[:, :, None]


def run_search(case: str, seed: int, shape: tuple[int, int], max_calls: int, method: str) -> dict[str, Any]:
    rng = np.random.default_rng([seed, *shape])
    accuracies = generate_accuracies(case, shape, rng)
    scores = generate_scores(accuracies, rng)

    def get_score(prompt: Prompt, example: int) -> bool:
        return scores[prompt.instruction_index, prompt.demo_set_index, example]

    instructions = [f"Instruction {index}" for index in range(shape[0])]
    demo_sets = [[], *([{"demo": index}] for index in range(1, shape[1]))]
    result = select_prompt(
        instructions, demo_sets, range(EXAMPLE_COUNT), get_score, max_calls, method, seed, original=(0, 0)
    )
    return {
        "case": case,
        "pool": "{} x {}".format(*shape),
        "method": method,
        "budget": max_calls,
        "seed": seed,
        "calls": result.metric_calls,
        "is_best": bool(accuracies[result.winner] == accuracies.max()),
    }


def iter_results() -> Iterator[dict[str, Any]]:
    for case, seed_count in SEED_COUNTS.items():
        yield from itertools.starmap(run_search, itertools.product([case], range(seed_count), SHAPES, BUDGETS, METHODS))


if __name__ == "__main__":
    RESULTS_PATH.write_text("".join(f"{json.dumps(row)}\n" for row in iter_results()))
