"""How wide a fixed pool a budget should search, on 5 x 50 grids: `python -m benchmarks.pool_sizes DIRECTORY`."""

import dataclasses
import sys

import numpy as np
import pandas as pd

from dspy_hbbops.benchmark.replay.score_tables import Table, read_tables
from dspy_hbbops.benchmark.replay.table_replay import Replay
from dspy_hbbops.methods.pooled.method import Pooled

# The calls that the light and medium presets leave for the search, and their validation examples.
PRESET_SIZES = ((330, 100), (1_250, 375))
SHAPES = ((3, 6), (5, 12), (5, 24), (5, 50))
SEEDS = range(20)


def compute_shortfall(grid: Table, shape: tuple[int, int], *, max_calls: int, n_examples: int, seed: int) -> float:
    """Search a random subgrid of `shape`, and compare its winner with the best prompt of the whole grid."""
    rng = np.random.default_rng([seed, 2])
    instructions = rng.permutation(grid.space.shape[0])[: shape[0]]
    demo_sets = rng.permutation(grid.space.shape[1])[: shape[1]]
    candidates = [
        candidate for candidate in grid.candidates if candidate[0] in instructions and candidate[1] in demo_sets
    ]
    scores = grid.scores[[grid.rows[candidate] for candidate in candidates]]
    subgrid = dataclasses.replace(grid, candidates=candidates, scores=scores)
    [answer] = Replay.draw(subgrid, seed, n_examples).generate_answers(Pooled(), [max_calls])
    return Replay.draw(grid, seed).compute_shortfall(answer.candidate)


def main(table_directory: str) -> None:
    grids = read_tables(table_directory)
    rows = [
        {
            "max_calls": max_calls,
            "shape": shape,
            "seed": seed,
            "shortfall": compute_shortfall(grid, shape, max_calls=max_calls, n_examples=n_examples, seed=seed),
        }
        for max_calls, n_examples in PRESET_SIZES
        for shape in SHAPES
        for seed in SEEDS
        for grid in grids
    ]
    seed_means = pd.DataFrame(rows).groupby(["max_calls", "shape", "seed"])["shortfall"].mean()
    print(seed_means.groupby(["max_calls", "shape"]).agg(["mean", "sem"]).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
