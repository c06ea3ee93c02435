"""The size of the first pool and of the validation set that suit a budget."""

import math
from dataclasses import dataclass

from dspy_hbbops.methods.pooled.schedule import get_first_demo_counts
from dspy_hbbops.teleprompt.settings import Settings

MAX_DEFAULT_INSTRUCTIONS = 12
MAX_DEFAULT_DEMO_SETS = 50
MIN_VALIDATION_EXAMPLES = 100


@dataclass(frozen=True)
class Sizes:
    """`instructions` and `demo_sets` are for each predictor, and count the student's own."""

    instructions: int
    demo_sets: int
    bootstrap_calls: int
    validation: int


def compute_sizes(
    settings: Settings, max_calls: int, predictor_count: int, *, is_zero_shot: bool, is_growing: bool, can_rewrite: bool
) -> Sizes:
    """A fixed pool is wide, which did best at every budget measured. A growing pool starts small."""
    instruction_count = min(max(2, round(math.sqrt(max_calls / predictor_count) / 4)), MAX_DEFAULT_INSTRUCTIONS)
    if can_rewrite:
        # A proposal costs as much as a rewrite, and has seen no failure.
        instruction_count = 1
    elif is_zero_shot:
        instruction_count *= 2
    if is_growing:
        demo_set_count = 1 + len(get_first_demo_counts(max_calls))
        bootstrap_calls = max_calls // 20
    else:
        demo_set_count = min(max(3, max_calls // predictor_count // 8), MAX_DEFAULT_DEMO_SETS)
        bootstrap_calls = max_calls // 10
    return Sizes(
        instructions=settings.num_instructions or instruction_count,
        demo_sets=settings.num_demo_sets or demo_set_count,
        bootstrap_calls=0 if settings.max_bootstrapped_demos == 0 else bootstrap_calls,
        validation=max(MIN_VALIDATION_EXAMPLES, max_calls // 4),
    )
