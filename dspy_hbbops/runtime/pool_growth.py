"""Running a search's rewrites, and journaling what it adds to the pool before that is evaluated."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dspy_hbbops.core.candidate import Axis, AxisKind, Candidate
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.space import Addition, SearchSpace
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.storage.metadata import RunMetadata, StoredAddition


class CandidateFactory(Protocol):
    """The part of growth that knows the program and the data. `PoolGrower` describes the shared names."""

    @property
    def n_training_examples(self) -> int: ...

    @property
    def max_rewrites(self) -> int:
        """The cap on rewrite requests, summed over resumes."""

    def get_max_demo_count(self, predictor_index: int) -> int: ...

    def add_demo_set(
        self,
        parent: Candidate,
        predictor_index: int,
        demo_count: int,
        retained_demos: Sequence[Demo],
        rng: np.random.Generator,
    ) -> Candidate | None: ...

    def get_demo(self, predictor_index: int, training_index: int, is_trace: bool) -> Demo:
        """Return a demo of a stored set."""

    def create_rewrite_job(self, key: JobKey, request: RewriteRequest) -> Job: ...

    def add_rewrite(self, request: RewriteRequest, outcome: Outcome) -> Candidate | None:
        """Append the rewritten instruction and return the child, or return None if the rewrite is unusable."""


class ReplayDiverged(Exception):
    """A replayed search added something other than what the journal holds, as it may on other hardware."""


class PoolGrowth:
    """The `PoolGrower` that a method is given. Indices are assigned in request order, whatever the timing."""

    def __init__(self, factory: CandidateFactory, space: SearchSpace, dispatcher: JobDispatcher) -> None:
        self.n_training_examples = factory.n_training_examples
        self.get_max_demo_count = factory.get_max_demo_count
        self._factory = factory
        self._space = space
        self._dispatcher = dispatcher
        self._metadata = RunMetadata(dispatcher.journal)
        self._pending_rewrites: deque[tuple[JobKey, RewriteRequest]] = deque()
        self._request_count = 0
        # A copy, because workers may be adding outcomes.
        self._paid_keys = {key for key in dispatcher.journal.calls.copy() if key.kind is JobKind.REWRITE}

    @property
    def remaining_rewrites(self) -> int:
        return max(0, self._factory.max_rewrites - self._request_count)

    def add_demo_set(
        self,
        parent: Candidate,
        predictor_index: int,
        demo_count: int,
        retained_demos: Sequence[Demo],
        rng: np.random.Generator,
    ) -> Candidate | None:
        first_index = len(self._space.additions)
        child = self._factory.add_demo_set(parent, predictor_index, demo_count, retained_demos, rng)
        self._store_additions(first_index)
        return child

    def restore_additions(self, count: int | None, known_keys: Sequence[JobKey]) -> None:
        """Append the first `count` stored additions, or all, and count the rewrites among `known_keys`."""
        for stored in self._metadata.get_additions()[:count]:
            predictor_index = Axis.from_index(stored.axis_index).predictor_index
            parent = None if stored.parent is None else Candidate(stored.parent)
            origin = Origin(Operator(stored.operator), parent, tuple(stored.training_indices))
            if isinstance(stored.content, str):
                self._space.add_instruction(predictor_index, stored.content, origin)
            else:
                demos = [self._factory.get_demo(predictor_index, index, bool(trace)) for index, trace in stored.content]
                self._space.add_demo_set(predictor_index, demos, origin)
        self._request_count = sum(key.kind is JobKind.REWRITE for key in known_keys)

    def add_unused_rewrites(self, known_keys: Sequence[JobKey]) -> None:
        """Append the rewrites that an earlier segment paid for and ended before it collected."""
        origins = [self._space.get_origin(*addition) for addition in self._space.additions]
        for key in known_keys:
            if key.kind is JobKind.REWRITE:
                request = _decode_request(key)
                used = (origin for origin in origins if origin.operator is Operator.REWRITTEN)
                if not any(_is_origin_of(origin, request) for origin in used):
                    self._add_rewrite(request, self._dispatcher.journal.calls[key])

    def start_rewrite(self, request: RewriteRequest) -> None:
        key = _encode_request(request, self._request_count)
        self._request_count += 1
        if key not in self._paid_keys and len(self._paid_keys) >= self._factory.max_rewrites:
            raise ReplayDiverged
        self._paid_keys.add(key)
        self._pending_rewrites.append((key, request))
        self._dispatcher.submit([self._factory.create_rewrite_job(key, request)], first=True)

    def finish_oldest_rewrite(self) -> tuple[Outcome, Candidate | None]:
        key, request = self._pending_rewrites.popleft()
        [outcome] = self._dispatcher.collect([key])
        return outcome, self._add_rewrite(request, outcome)

    def _add_rewrite(self, request: RewriteRequest, outcome: Outcome) -> Candidate | None:
        first_index = len(self._space.additions)
        child = self._factory.add_rewrite(request, outcome)
        self._store_additions(first_index)
        return child

    def _store_additions(self, first_index: int) -> None:
        for index in range(first_index, len(self._space.additions)):
            addition = self._encode_addition(self._space.additions[index])
            stored = self._metadata.get_addition(index)
            if stored is None:
                self._metadata.set_addition(index, addition)
            elif stored != addition:
                raise ReplayDiverged

    def _encode_addition(self, addition: Addition) -> StoredAddition:
        axis, choice_index = addition
        choices = self._space.predictors[axis.predictor_index]
        content: str | list[list[int]]
        if axis.kind is AxisKind.INSTRUCTION:
            content = choices.instructions[choice_index]
        else:
            content = [_encode_demo(demo) for demo in choices.demo_sets[choice_index]]
        origin = self._space.get_origin(axis, choice_index)
        return StoredAddition(
            axis_index=axis.axis_index,
            content=content,
            operator=origin.operator.value,
            parent=None if origin.parent is None else list(map(int, origin.parent)),
            training_indices=list(map(int, origin.training_indices)),
        )


def _encode_demo(demo: Demo) -> list[int]:
    assert demo.training_index is not None, "A grown set holds only demos from the bank."
    return [demo.training_index, int(demo.is_trace)]


def _encode_request(request: RewriteRequest, sequence_number: int) -> JobKey:
    item = f"{sequence_number}-{','.join(map(str, request.training_indices))}"
    return JobKey.for_candidate(JobKind.REWRITE, request.parent, item)


def _decode_request(key: JobKey) -> RewriteRequest:
    indices = key.item.partition("-")[2].split(",")
    return RewriteRequest(key.candidate, tuple(int(index) for index in indices if index))


def _is_origin_of(origin: Origin, request: RewriteRequest) -> bool:
    return origin.parent == request.parent and set(origin.training_indices) <= set(request.training_indices)
