"""The validated data sets of a compile, and their split."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.examples import ProgramInputs, compute_input_key
from dspy_hbbops.teleprompt.split import Split


@dataclass(frozen=True)
class Datasets:
    """Keys are equal for examples with equal inputs. `overlap_count` test examples were dropped as not held out."""

    trainset: list[dspy.Example]
    valset: list[dspy.Example] | None
    testset: list[dspy.Example]
    train_keys: list[str]
    validation_keys: list[str] | None
    overlap_count: int

    @cached_property
    def can_separate(self) -> bool:
        """Whether a split can have training examples that are not validation examples."""
        if self.validation_keys is None:
            return len(set(self.train_keys)) > 1
        return not set(self.train_keys) <= set(self.validation_keys)


@dataclass(frozen=True)
class SplitData:
    """The data sets in the order of a split. Training examples may be shown to a model; validation examples not."""

    datasets: Datasets
    split: Split

    @property
    def training_count(self) -> int:
        return len(self.split.demos)

    @property
    def validation_count(self) -> int:
        return len(self.split.validation)

    def get_training_example(self, index: int) -> dspy.Example:
        return self.datasets.trainset[self.split.demos[index]]

    def get_training_key(self, index: int) -> str:
        return self.datasets.train_keys[self.split.demos[index]]

    def get_validation_example(self, index: int) -> dspy.Example:
        return (self.datasets.valset or self.datasets.trainset)[self.split.validation[index]]

    def get_validation_key(self, index: int) -> str:
        return (self.datasets.validation_keys or self.datasets.train_keys)[self.split.validation[index]]

    def compute_demo_key(self, demo: Mapping[str, Any]) -> str:
        """Return the key of the example that a provided demo was made from, judging by its inputs."""
        return compute_input_key(demo, self.datasets.trainset[0]._input_keys)


def read_datasets(
    program: dspy.Module, trainset: Any, valset: Any, testset: Any, provided_demos: Iterable[Mapping[str, Any]]
) -> Datasets:
    """Raises InputError if a row does not fit `program`, or if no test example is held out."""
    program_inputs = ProgramInputs(program)
    train_examples = program_inputs.read_examples("trainset", trainset)
    validation_examples = None if valset is None else program_inputs.read_examples("valset", valset)
    train_keys = list(map(compute_input_key, train_examples))
    validation_keys = None if validation_examples is None else list(map(compute_input_key, validation_examples))
    test_examples = [] if testset is None else program_inputs.read_examples("testset", testset)
    held_out_examples = []
    if test_examples:
        used_keys = {*train_keys, *(validation_keys or ())}
        used_keys.update(compute_input_key(demo, train_examples[0]._input_keys) for demo in provided_demos)
        held_out_examples = [example for example in test_examples if compute_input_key(example) not in used_keys]
        if not held_out_examples:
            raise InputError("Every example of testset is also in the other data, so none is held out.")
    return Datasets(
        trainset=train_examples,
        valset=validation_examples,
        testset=held_out_examples,
        train_keys=train_keys,
        validation_keys=validation_keys,
        overlap_count=len(test_examples) - len(held_out_examples),
    )
