import numpy as np

from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.surrogates.lineage_kernel import LineageKernel
from tests.methods.growth_harness import GrowthHarness


def test_prior_favors_the_axes_that_the_earlier_winner_changed():
    harness = GrowthHarness(lambda prompts, example: 0.0)
    index = harness.space.add_instruction(0, "From an earlier run.", Origin(Operator.WARM_START))
    winner = harness.root.replace_instruction(0, index)
    candidates = [harness.root, winner, harness.add_demo_set(harness.root, 0, 4, [], np.random.default_rng(0))]
    cold_mean = LineageKernel(harness.space).compute_matrices(candidates).prior_mean
    warm_mean = LineageKernel(harness.space, winner).compute_matrices(candidates).prior_mean
    assert np.sign(warm_mean - cold_mean).tolist() == [0, 1, -1]
