"""Splitting a task's rows into train and test examples: deterministic, shuffled, and with no input twice."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dspy

Rows = Iterable[Mapping[str, Any]]


def sample_splits(
    read_rows: Callable[[str], Rows], inputs: list[str], train_size: int, test_size: int
) -> dict[str, list[dspy.Example]]:
    """Draw from `read_rows("train")` and `read_rows("test")`. An input that is in both goes to `testset` only."""
    # The command line passes both sizes as text.
    train_size = int(train_size)
    test_size = int(test_size)
    if min(train_size, test_size) < 1:
        raise ValueError(f"train_size and test_size must be at least 1, got {train_size} and {test_size}.")
    train_examples = _index_by_input(read_rows("train"), inputs)
    test_examples = _index_by_input(read_rows("test"), inputs)
    trainset = [example for key, example in train_examples.items() if key not in test_examples]
    return {"trainset": trainset[:train_size], "testset": list(test_examples.values())[:test_size]}


def split_generated(rows: Rows, inputs: list[str]) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Return 250 train and 120 test examples."""
    examples = list(_index_by_input(rows, inputs).values())
    return examples[:250], examples[250:370]


def _index_by_input(rows: Rows, inputs: list[str]) -> dict[tuple[str, ...], dspy.Example]:
    shuffled = list(rows)
    random.Random(0).shuffle(shuffled)
    return {tuple(row[name] for name in inputs): dspy.Example(**row).with_inputs(*inputs) for row in shuffled}
