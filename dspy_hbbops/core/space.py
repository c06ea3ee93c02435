"""The pool of candidates: the instructions and demo sets of each predictor. It is append-only."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from dspy_hbbops.core.candidate import Axis, AxisKind, Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.prompt import Demo, Operator, Origin, Prompt

MAX_INSTRUCTIONS = 5_000
MAX_DEMO_SETS = 5_000
MAX_PREDICTORS = 50


@dataclass
class PredictorChoices:
    """The instructions and demo sets of one predictor.

    Attributes:
        instruction_origins: By instruction index. A missing entry means that the user provided it.
        demo_set_origins: The same by demo set index.
        retrieval_counts: By demo set index, the number of demos that an empty set retrieves for each input.
    """

    name: str
    instructions: list[str]
    demo_sets: list[Sequence[Demo]]
    instruction_origins: dict[int, Origin] = field(default_factory=dict)
    demo_set_origins: dict[int, Origin] = field(default_factory=dict)
    retrieval_counts: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_choice_counts(self.name, instruction_count=len(self.instructions), demo_set_count=len(self.demo_sets))

    @classmethod
    def from_values(
        cls, name: str, instructions: Iterable[str], demo_sets: Sequence[Sequence[Mapping[str, Any]]]
    ) -> Self:
        """Wrap plain demos. One that is in several sets is wrapped once, so that its text is formatted once."""
        demos = {id(fields): Demo(fields) for demo_set in demo_sets for fields in demo_set}
        return cls(name, list(instructions), [[demos[id(fields)] for fields in demo_set] for demo_set in demo_sets])

    @property
    def demo_texts(self) -> list[list[str]]:
        return [[demo.text for demo in demo_set] for demo_set in self.demo_sets]

    @property
    def demo_values(self) -> list[list[Mapping[str, Any]]]:
        return [[demo.fields for demo in demo_set] for demo_set in self.demo_sets]

    def get_prompt(self, instruction_index: int, demo_set_index: int) -> Prompt:
        return Prompt(
            instruction=self.instructions[instruction_index],
            demos=[demo.fields for demo in self.demo_sets[demo_set_index]],
            instruction_index=instruction_index,
            demo_set_index=demo_set_index,
            retrieval_count=self.retrieval_counts.get(demo_set_index, 0),
        )


class Addition(NamedTuple):
    """An instruction or a demo set that was appended to the first pool."""

    axis: Axis
    choice_index: int


@dataclass
class SearchSpace:
    """The product of the predictors' choices.

    Attributes:
        predictors: The choices of each predictor.
        allowed: If given, the only candidates in the pool.
        original: The candidate to beat, if any.
        additions: What was appended after construction, in order.
    """

    predictors: Sequence[PredictorChoices]
    allowed: Sequence[Candidate] | None = None
    original: Candidate | None = None
    additions: list[Addition] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.allowed is not None:
            self.allowed = list(map(Candidate, self.allowed))
        if self.original is not None:
            self.original = Candidate(self.original)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of choices on each axis."""
        counts = [(len(choices.instructions), len(choices.demo_sets)) for choices in self.predictors]
        return tuple(itertools.chain.from_iterable(counts))

    @property
    def axes(self) -> list[Axis]:
        return [Axis(predictor_index, kind) for predictor_index in range(len(self.predictors)) for kind in AxisKind]

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.allowed is None else len(self.allowed)

    def get_prompts(self, candidate: Candidate) -> dict[str, Prompt]:
        """Return the candidate's prompt for each predictor, by name."""
        pairs = zip(self.predictors, candidate.prompt_indices, strict=True)
        return {choices.name: choices.get_prompt(*indices) for choices, indices in pairs}

    def get_origin(self, axis: Axis, choice_index: int) -> Origin:
        choices = self.predictors[axis.predictor_index]
        origins = choices.demo_set_origins if axis.kind is AxisKind.DEMO_SET else choices.instruction_origins
        is_original = self.original is not None and self.original[axis.axis_index] == choice_index
        return origins.get(choice_index) or Origin(Operator.ORIGINAL if is_original else Operator.PROVIDED)

    def get_shown_examples(self, candidate: Candidate) -> set[int]:
        """Return the training examples that went into the candidate's demos, its instructions or their ancestors."""
        training_indices: set[int] = set()
        for predictor_index, indices in enumerate(candidate.prompt_indices):
            choices = self.predictors[predictor_index]
            demos = choices.demo_sets[indices.demo_set_index]
            training_indices.update(demo.training_index for demo in demos if demo.training_index is not None)
            origin = choices.instruction_origins.get(indices.instruction_index)
            while origin is not None:
                training_indices.update(origin.training_indices)
                if origin.parent is None:
                    break
                parent_index = origin.parent.prompt_indices[predictor_index].instruction_index
                origin = choices.instruction_origins.get(parent_index)
        return training_indices

    def add_instruction(self, predictor_index: int, instruction: str, origin: Origin) -> int:
        """Append an instruction and return its index."""
        choices = self.predictors[predictor_index]
        index = len(choices.instructions)
        choices.instructions.append(instruction)
        choices.instruction_origins[index] = origin
        self.additions.append(Addition(Axis(predictor_index, AxisKind.INSTRUCTION), index))
        return index

    def add_demo_set(
        self, predictor_index: int, demos: Sequence[Demo], origin: Origin, retrieval_count: int = 0
    ) -> int:
        """Append a demo set and return its index."""
        choices = self.predictors[predictor_index]
        index = len(choices.demo_sets)
        choices.demo_sets.append(demos)
        choices.demo_set_origins[index] = origin
        if retrieval_count:
            choices.retrieval_counts[index] = retrieval_count
        self.additions.append(Addition(Axis(predictor_index, AxisKind.DEMO_SET), index))
        return index

    def remove_additions(self) -> None:
        """Return to the first pool."""
        while self.additions:
            axis, index = self.additions.pop()
            choices = self.predictors[axis.predictor_index]
            if axis.kind is AxisKind.DEMO_SET:
                del choices.demo_sets[index], choices.demo_set_origins[index]
                choices.retrieval_counts.pop(index, None)
            else:
                del choices.instructions[index], choices.instruction_origins[index]

    def sample(self, count: int, rng: np.random.Generator) -> list[Candidate]:
        """Return up to `count` distinct candidates in random order, without enumerating a much larger product."""
        if self.allowed is not None or self.size <= 4 * count:
            candidates = self.allowed or list(map(Candidate, itertools.product(*map(range, self.shape))))
            return [candidates[index] for index in rng.permutation(len(candidates))[:count]]
        sampled: dict[Candidate, None] = {}
        while len(sampled) < count:
            # Shuffled cycles use every instruction and demo set about equally often.
            columns = [rng.permutation(np.resize(rng.permutation(size), count)) for size in self.shape]
            sampled.update(dict.fromkeys(map(Candidate, np.stack(columns, axis=1).tolist())))
        return list(sampled)[:count]

    def iter_neighbors(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yield the candidates that differ from `candidate` on exactly one axis."""
        for axis, size in zip(self.axes, self.shape, strict=True):
            for choice_index in range(size):
                neighbor = candidate.replace_choice(axis, choice_index)
                if neighbor != candidate and (self.allowed is None or neighbor in self._allowed_set):
                    yield neighbor

    @cached_property
    def _allowed_set(self) -> frozenset[Candidate]:
        return frozenset(self.allowed or ())


def validate_choice_counts(predictor_name: str, instruction_count: int, demo_set_count: int) -> None:
    limits = [("instructions", instruction_count, MAX_INSTRUCTIONS), ("demo sets", demo_set_count, MAX_DEMO_SETS)]
    for kind, count, limit in limits:
        if not 1 <= count <= limit:
            raise InputError(f"Expected 1 to {limit:,} {kind} for {predictor_name!r}, got {count:,}.")
