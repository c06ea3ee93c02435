"""Where each candidate came from, derived from the origins of its instructions and demo sets."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from dspy_hbbops.core.candidate import Axis, AxisKind, Candidate
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Operator
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import Addition, SearchSpace
from dspy_hbbops.reporting.token_counts import get_outcomes

# A combination of choices from the first pool, and a new combination of choices that includes a later one.
FIRST_POOL = "first pool"
PAIRED = "paired"


class Derivation(NamedTuple):
    """How a candidate was made.

    Attributes:
        operator: An `Operator` value, FIRST_POOL or PAIRED.
        parents: What it was derived from. For a pairing, the candidates that introduced its added choices.
        generation: The length of the longest chain of parents.
        training_indices: For a rewrite, the failures that the reflection LM was shown.
    """

    operator: str
    parents: tuple[Candidate, ...] = ()
    generation: int = 0
    training_indices: tuple[int, ...] = ()


class Rewrite(NamedTuple):
    """`parent` is the candidate whose failures on `training_indices` were shown to the reflection LM."""

    axis: Axis
    parent: Candidate
    instruction_index: int
    training_indices: tuple[int, ...]

    @property
    def parent_instruction_index(self) -> int:
        return self.parent[self.axis.axis_index]


class MeasuredChange(NamedTuple):
    """Two candidates that differ only in one instruction, and their means."""

    before: Candidate
    after: Candidate
    before_mean: Measurement
    after_mean: Measurement


class Lineage:
    """A search may first evaluate an addition with other choices than its parent's. That candidate introduces it."""

    def __init__(self, state: SearchState) -> None:
        self._space = state.space
        self._addition_order = {addition: index for index, addition in enumerate(state.space.additions)}
        self._derivations: dict[Candidate, Derivation] = {}
        self._introducers: dict[Addition, Candidate] = {}
        evaluated = {*state.history.evaluations, *state.training_history.evaluations}
        for candidate in [*(step.candidate for step in state.steps), *sorted(evaluated)]:
            if additions := self._list_additions(candidate):
                self._introducers.setdefault(additions[0], candidate)
        # In order, so that `get_derivation` recurses no more than a few levels, however long a chain is.
        for addition in state.space.additions:
            if parent := self._space.get_origin(*addition).parent:
                child = parent.replace_choice(*addition)
                if child in evaluated or addition not in self._introducers:
                    self._introducers[addition] = child
                self.get_derivation(self._introducers[addition])

    def get_derivation(self, candidate: Candidate) -> Derivation:
        if candidate not in self._derivations:
            self._derivations[candidate] = self._derive_candidate(candidate)
        return self._derivations[candidate]

    def list_ancestors(self, candidate: Candidate) -> list[Candidate]:
        """Return the candidate and all that it descends from."""
        ancestors = [candidate]
        for descendant in ancestors:
            ancestors += [parent for parent in self.get_derivation(descendant).parents if parent not in ancestors]
        return ancestors

    def _derive_candidate(self, candidate: Candidate) -> Derivation:
        additions = self._list_additions(candidate)
        if not additions:
            return Derivation(Operator.ORIGINAL.value if candidate == self._space.original else FIRST_POOL)
        origin = self._space.get_origin(*additions[0])
        if self._introducers.get(additions[0], candidate) != candidate:
            operator = PAIRED
            parents = [self._introducers.get(addition) for addition in additions]
        else:
            operator = origin.operator.value
            inherited = self._list_additions(origin.parent) if origin.parent else []
            # Retrieval adds a demo set for several predictors at once, all with the same origin.
            others = (item for item in additions if item not in inherited and self._space.get_origin(*item) != origin)
            parents = [origin.parent, *map(self._introducers.get, others)]
        distinct_parents = tuple(dict.fromkeys(filter(None, parents)))
        generation = max((self.get_derivation(parent).generation + 1 for parent in distinct_parents), default=0)
        return Derivation(operator, distinct_parents, generation, () if operator == PAIRED else origin.training_indices)

    def _list_additions(self, candidate: Candidate) -> list[Addition]:
        """Return the candidate's choices that are not from the first pool, newest first."""
        choices = (Addition(axis, candidate[axis.axis_index]) for axis in self._space.axes)
        additions = [choice for choice in choices if choice in self._addition_order]
        return sorted(additions, key=self._addition_order.__getitem__, reverse=True)


def list_rewrites(space: SearchSpace, candidate: Candidate) -> list[Rewrite]:
    """Return the rewrites that led to the candidate's instructions: by predictor, oldest first."""
    return [
        rewrite
        for predictor_index in range(len(space.predictors))
        for rewrite in reversed(list(_iter_rewrites(space, candidate, predictor_index)))
    ]


def measure_candidate(state: SearchState, candidate: Candidate) -> Measurement | None:
    """Return the mean of all its validation and training evaluations, whose examples the method may have selected."""
    floor = min(state.history.floor, state.training_history.floor)
    scores = [floor if outcome.score is None else outcome.score for outcome in get_outcomes(state, candidate)]
    return Measurement(fmean(scores), len(scores)) if scores else None


def measure_rewrite(state: SearchState, rewrite: Rewrite) -> MeasuredChange | None:
    """Of the pairs that differ only in this rewrite, return the one whose smaller sample is the largest."""
    changes = []
    for after in sorted({*state.history.evaluations, *state.training_history.evaluations}):
        if after[rewrite.axis.axis_index] == rewrite.instruction_index:
            before = after.replace_choice(rewrite.axis, rewrite.parent_instruction_index)
            if (before_mean := measure_candidate(state, before)) and (after_mean := measure_candidate(state, after)):
                changes.append(MeasuredChange(before, after, before_mean, after_mean))
    return max(changes, key=lambda item: min(item.before_mean.examples, item.after_mean.examples), default=None)


def find_shown_outcome(state: SearchState, parent: Candidate, training_index: int) -> Outcome | None:
    """Return the failure that a rewrite was shown: the parent's, or that of a candidate with its instructions."""
    evaluations = state.training_history.evaluations
    instruction_indices = [indices.instruction_index for indices in parent.prompt_indices]
    for candidate in (parent, *evaluations):
        has_same_instructions = [item.instruction_index for item in candidate.prompt_indices] == instruction_indices
        if has_same_instructions and training_index in evaluations.get(candidate, ()):
            return evaluations[candidate][training_index]
    return None


def _iter_rewrites(space: SearchSpace, candidate: Candidate, predictor_index: int) -> Iterator[Rewrite]:
    axis = Axis(predictor_index, AxisKind.INSTRUCTION)
    instruction_index = candidate[axis.axis_index]
    origin = space.get_origin(axis, instruction_index)
    while origin.operator is Operator.REWRITTEN and origin.parent is not None:
        yield Rewrite(axis, origin.parent, instruction_index, origin.training_indices)
        instruction_index = origin.parent[axis.axis_index]
        origin = space.get_origin(axis, instruction_index)
