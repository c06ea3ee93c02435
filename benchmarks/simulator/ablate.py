"""Ablates the growing search on the simulator's worlds, without DSPy's runtime, and appends one JSON line a run.

usage: python -m benchmarks.simulator.ablate SIMULATOR_DIRECTORY OUTPUT_FILE SEED_COUNT

A fifth world, `planted`, has one rewrite that gains 40 points and no other effect.
"""

import argparse
import functools
import importlib
import itertools
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import NormalDist
from types import ModuleType
from unittest.mock import patch

from benchmarks.growth_tables import PLANTED_WORLD
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.prompt import Operator, Origin, Prompt
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.surrogates.lineage_kernel import SIGNAL_DEVIATIONS
from tests.methods.growth_harness import GrowthHarness, draw_normal

MAX_CALLS = 240
# `compile` withholds these from the search, for measuring retrieval.
RESERVED_CALLS = 24
FIRST_SEED = 10_000
# Each variant replaces constants of the package.
VARIANTS = {
    "full": {},
    "no rewrites": {"methods.pooled.rewrite_planner.FULL_WIDTH_PROBABILITY": float("inf")},
    "no new demo sets": {"methods.pooled.growing_search.MAX_DEMO_SETS_PER_STEP": 0},
    "no lineage": {
        "surrogates.lineage_kernel.LINEAGE_CORRELATION": 0.0,
        "surrogates.lineage_kernel.EXPECTED_REWRITE_GAIN": 0.0,
        "surrogates.lineage_kernel.SIGNAL_DEVIATIONS": SIGNAL_DEVIATIONS | {"rewrite_trend": 1e-3},
    },
    "no outliers": {"surrogates.outlier_effects.OUTLIER_PROBABILITY": 1e-6},
    "no margins": {
        "methods.pooled.pool_posterior.INSTRUCTION_MARGINS": (0.0, 0.0),
        "methods.pooled.pool_posterior.REPLACEMENT_MARGIN": 0.0,
    },
}


class SimulatedTask(GrowthHarness):
    """Takes its scores and rewrites from a simulator world."""

    def __init__(self, simulator: ModuleType, world_name: str, seed: int) -> None:
        super().__init__(self._score_prompts, seed, n_training_examples=150)
        self._simulator = simulator
        self._world = simulator.World(simulator.WORLDS[world_name], seed)
        self._world.draw_normal = functools.cache(self._world.draw_normal)

    def rewrite_instruction(self, request: RewriteRequest) -> Candidate:
        revision, _ = self._get_parts(self.space.get_prompts(request.parent)["p0"])
        child = self._world.create_revision(revision, frozenset(request.training_indices), repr(request))
        origin = Origin(Operator.REWRITTEN, request.parent, request.training_indices)
        return request.parent.replace_instruction(0, self.space.add_instruction(0, child, origin))

    def compute_gain(self) -> float:
        quality = self._world.get_quality(*self._get_parts(self.winner_prompts[0]))
        return 100 * (NormalDist().cdf(quality) - self._world.parameters.base_accuracy)

    def _score_prompts(self, prompts: list[Prompt], example: int) -> float:
        return float(self._world.is_correct(*self._get_parts(prompts[0]), example))

    def _get_parts(self, prompt: Prompt) -> tuple[str, tuple[int, ...]]:
        demos = self.space.predictors[0].demo_sets[prompt.demo_set_index]
        return self._simulator.find_revision(prompt.instruction), tuple(demo.training_index for demo in demos)


class PlantedTask(GrowthHarness):
    """One of the first four rewrites scores 0.7 and every other prompt 0.3, with independent noise."""

    def __init__(self, seed: int) -> None:
        super().__init__(self._score_prompts, seed, n_training_examples=150)

    def compute_gain(self) -> float:
        return 100 * (self._get_accuracy(self.winner_prompts[0]) - 0.3)

    def _score_prompts(self, prompts: list[Prompt], example: int) -> float:
        noise = draw_normal(self.seed, example, prompts[0].instruction_index, prompts[0].demo_set_index)
        return float(NormalDist().cdf(noise) < self._get_accuracy(prompts[0]))

    def _get_accuracy(self, prompt: Prompt) -> float:
        return 0.7 if prompt.instruction_index == 1 + self.seed % 4 else 0.3


def run_variant(simulator: ModuleType, variant: str, world_name: str, seed: int) -> float:
    task = PlantedTask(seed) if world_name == PLANTED_WORLD else SimulatedTask(simulator, world_name, seed)
    task.call_count = RESERVED_CALLS
    with ExitStack() as stack:
        for name, value in VARIANTS[variant].items():
            stack.enter_context(patch(f"dspy_hbbops.{name}", value))
        task.run_search(MAX_CALLS)
    return task.compute_gain()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("simulator_directory")
    parser.add_argument("output_file", type=Path)
    parser.add_argument("seed_count", type=int)
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.simulator_directory)
    simulator = importlib.import_module("world")
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seed_count)
    for seed, world_name, variant in itertools.product(seeds, [*simulator.WORLDS, PLANTED_WORLD], VARIANTS):
        gain = round(run_variant(simulator, variant, world_name, seed), 4)
        with arguments.output_file.open("a") as file:
            file.write(json.dumps({"variant": variant, "world": world_name, "seed": seed, "gain": gain}) + "\n")


if __name__ == "__main__":
    main()
