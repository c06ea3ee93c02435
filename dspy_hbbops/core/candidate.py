"""A candidate: the index of one instruction and one demo set for each predictor."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, Self


class AxisKind(StrEnum):
    INSTRUCTION = "instruction"
    DEMO_SET = "demo set"


class Axis(NamedTuple):
    """One dimension of the search space: the instructions or the demo sets of one predictor."""

    predictor_index: int
    kind: AxisKind

    @classmethod
    def from_index(cls, axis_index: int) -> Self:
        predictor_index, is_demo_set = divmod(axis_index, 2)
        return cls(predictor_index, AxisKind.DEMO_SET if is_demo_set else AxisKind.INSTRUCTION)

    @property
    def axis_index(self) -> int:
        """The index of this axis in a candidate, and in `SearchSpace.shape`."""
        first_index = 2 * self.predictor_index
        return first_index + 1 if self.kind is AxisKind.DEMO_SET else first_index


class PromptIndices(NamedTuple):
    instruction_index: int
    demo_set_index: int


class Candidate(tuple[int, ...]):
    """One index for each axis. It is a flat tuple so that a list of candidates converts to an integer array."""

    __slots__ = ()

    @classmethod
    def from_prompt_indices(cls, prompt_indices: Iterable[tuple[int, int]]) -> Self:
        return cls(index for indices in prompt_indices for index in indices)

    @property
    def prompt_indices(self) -> list[PromptIndices]:
        """The instruction index and the demo set index of each predictor."""
        return [PromptIndices(*indices) for indices in zip(self[::2], self[1::2], strict=True)]

    def replace_choice(self, axis: Axis, choice_index: int) -> "Candidate":
        indices = list(self)
        indices[axis.axis_index] = choice_index
        return Candidate(indices)

    def replace_instruction(self, predictor_index: int, instruction_index: int) -> "Candidate":
        return self.replace_choice(Axis(predictor_index, AxisKind.INSTRUCTION), instruction_index)

    def replace_demo_set(self, predictor_index: int, demo_set_index: int) -> "Candidate":
        return self.replace_choice(Axis(predictor_index, AxisKind.DEMO_SET), demo_set_index)


def format_candidate_label(candidate: Candidate) -> str:
    """Return a short name such as `i2-d7`, which is safe in any key or file name."""
    labels = [f"i{indices.instruction_index}-d{indices.demo_set_index}" for indices in candidate.prompt_indices]
    return "_".join(labels)
