"""Prompts, demos, and the record of where an instruction or a demo set came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.text import replace_media

# For estimates, where no tokenizer or reported count is at hand.
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Prompt:
    """One instruction with one demo set.

    Attributes:
        instruction: The instruction's text.
        demos: The demos, as dicts or `dspy.Example`s.
        instruction_index: The instruction's index among its predictor's instructions.
        demo_set_index: The demo set's index among its predictor's demo sets.
        retrieval_count: The number of demos that are retrieved for each input in place of `demos`, or 0.
    """

    instruction: str
    demos: list[Any]
    instruction_index: int
    demo_set_index: int
    retrieval_count: int = 0

    @property
    def text(self) -> str:
        return "\n\n".join([self.instruction, *map(format_demo, self.demos)])


@dataclass(frozen=True, eq=False)
class Demo:
    """A demo and the example that it was made from. Demo sets share `Demo` objects, which compare by identity.

    Attributes:
        fields: The dict or `dspy.Example` that goes into the prompt.
        source_key: The input key of the source example, on which a prompt with this demo is never scored.
        training_index: The source's index among the training examples, or None for a demo that the user provided.
        is_trace: Whether `fields` is a bootstrapped trace rather than a labeled example.
    """

    fields: Mapping[str, Any]
    source_key: str | None = None
    training_index: int | None = None
    is_trace: bool = False

    @cached_property
    def text(self) -> str:
        return format_demo(self.fields)


class Operator(StrEnum):
    """How an instruction or a demo set was made. The values are stored in journals."""

    ORIGINAL = "original"
    PROVIDED = "provided"
    PROPOSED = "proposed"
    SAMPLED = "sampled"
    REWRITTEN = "rewritten"
    RECOMBINED = "recombined"
    RETRIEVED = "retrieved"
    WARM_START = "warm start"


@dataclass(frozen=True)
class Origin:
    """The provenance of an instruction or a demo set.

    Attributes:
        operator: How it was made.
        parent: The candidate that it was derived from, if any.
        training_indices: The training examples that were in the request that wrote the instruction.
    """

    operator: Operator
    parent: Candidate | None = None
    training_indices: tuple[int, ...] = ()


def format_demo(fields: Mapping[str, Any]) -> str:
    return replace_media("\n".join(f"{name}: {value}" for name, value in fields.items() if name != "augmented"))
