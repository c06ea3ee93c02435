"""Adding variants of the incumbent's demo sets. They cost nothing until the allocation chooses to evaluate them."""

import itertools
import math

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.growth import PoolGrower

# New sets take turns at these multiples of the parent's demo count.
DEMO_COUNT_FACTORS = (1, 2, 1, 0.5)
# Stands for the demo count of a parent without demos.
DEFAULT_DEMO_COUNT = 4


class DemoSetGrowth:
    def __init__(self, problem: Problem, grower: PoolGrower) -> None:
        self._problem = problem
        self._grower = grower
        self._factors = itertools.cycle(DEMO_COUNT_FACTORS)

    def add_variants(self, parent: Candidate, count: int) -> None:
        """Add `count` sets for each predictor. Up to half of each is a prefix of `parent`'s, which providers cache."""
        rng = self._problem.rng
        for factor in itertools.islice(self._factors, count):
            for predictor_index, indices in enumerate(parent.prompt_indices):
                demos = self._problem.space.predictors[predictor_index].demo_sets[indices.demo_set_index]
                demo_count = math.ceil(factor * (len(demos) or DEFAULT_DEMO_COUNT))
                demo_count = min(demo_count, self._grower.get_max_demo_count(predictor_index))
                if demo_count == 0:
                    continue
                bank_demos = [demo for demo in demos if demo.training_index is not None]
                retained_demos = bank_demos[: demo_count // 2]
                self._grower.add_demo_set(parent, predictor_index, demo_count, retained_demos, rng)
