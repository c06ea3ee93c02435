"""Which examples a model may be shown, and which are for validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dspy_hbbops.core.budget import MAX_EXAMPLES

TRAINING_FRACTION = 0.2
# Sets of up to 32 demos, and failures to reflect on, need more training examples.
LARGE_TRAINING_FRACTION = 0.4
# The larger fraction yields to the examples on which the winner is measured.
PROTECTED_VALIDATION_EXAMPLES = 60
MAX_TRAINING_EXAMPLES = 1_000


class Split(NamedTuple):
    """Shuffled indices: `demos` into the trainset, and `validation` into the valset if there is one."""

    demos: list[int]
    validation: list[int]


def create_split(
    train_keys: Sequence[str],
    validation_keys: Sequence[str] | None,
    seed: int,
    needs_training: bool,
    needs_large_training: bool = False,
) -> Split:
    """The split does not depend on the budget, so a larger budget continues on the same examples."""
    rng = np.random.default_rng([seed, 0])
    order = rng.permutation(len(train_keys)).tolist()
    distinct_indices = list({train_keys[index]: index for index in order}.values()) if needs_training else []
    if validation_keys is None:
        training_indices = distinct_indices[: _get_training_count(len(distinct_indices), needs_large_training)]
        training_keys = {train_keys[index] for index in training_indices}
        validation_indices = [index for index in order if train_keys[index] not in training_keys]
        return Split(training_indices, validation_indices[:MAX_EXAMPLES])
    scored_keys = set(validation_keys)
    separate_indices = [index for index in distinct_indices if train_keys[index] not in scored_keys]
    # If valset covers trainset, demos come from inside it, and each is left out when its own example is scored.
    training_indices = separate_indices or distinct_indices
    validation_indices = rng.permutation(len(validation_keys))[:MAX_EXAMPLES].tolist()
    return Split(training_indices[:MAX_TRAINING_EXAMPLES], validation_indices)


def _get_training_count(example_count: int, needs_large_training: bool) -> int:
    count = max(1, round(TRAINING_FRACTION * example_count))
    if needs_large_training:
        spare_count = example_count - PROTECTED_VALIDATION_EXAMPLES
        large_count = round(LARGE_TRAINING_FRACTION * example_count)
        count = max(count, min(large_count, spare_count) if spare_count >= count else large_count)
    return min(count, MAX_TRAINING_EXAMPLES, max(0, example_count - 1))
