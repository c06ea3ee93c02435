"""The schema of a journal's `facts` table. No other module reads or writes that table."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any, Generic, NamedTuple, TypeVar

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import RungScored, Step
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.core.search_state import Choice, StopReason
from dspy_hbbops.storage.journal import Journal

T = TypeVar("T")
FORMAT_1_RELEASE = "0.1.0"


class Limits(NamedTuple):
    max_calls: int
    max_cost: float | None
    max_seconds: float | None


class Segment(NamedTuple):
    """A part of a search that runs under one set of limits and one release, and can therefore be replayed.

    It starts from the first `known_calls` calls and the first `known_additions` additions of the journal.
    `previous_winner` won the last segment that ran to completion.
    """

    limits: Limits
    release: str
    known_calls: int
    known_additions: int = 0
    previous_winner: Candidate | None = None


class FinishedSearch(NamedTuple):
    """The end of a search that ran to completion, so that reopening it needs no replay."""

    limits: Limits
    choice: Choice | None
    stop_reason: StopReason
    rungs: list[RungScored]


class StoredAddition(NamedTuple):
    """An instruction, or a demo set as pairs of a training index and whether the demo is a trace."""

    axis_index: int
    content: str | list[list[int]]
    operator: str
    parent: list[int] | None
    training_indices: list[int]


class MetadataField(Generic[T]):
    """One row of the table. It reads as None while the row is missing."""

    def __init__(self, key: str, decode: Callable[[Any], T], encode: Callable[[T], Any] = lambda value: value) -> None:
        self._key = key
        self._decode = decode
        self._encode = encode

    def __get__(self, metadata: "RunMetadata", owner: type) -> T | None:
        stored = metadata.journal.metadata.get(self._key)
        return None if stored is None else self._decode(stored)

    def __set__(self, metadata: "RunMetadata", value: T | None) -> None:
        metadata.journal.set_metadata(self._key, None if value is None else self._encode(value))


def _decode_segment(stored: dict[str, Any]) -> Segment:
    if "known_additions" not in stored:
        # Only format 1 lacks the field. Its stored release is unreliable if the package ran from a checkout.
        stored = {**stored, "release": FORMAT_1_RELEASE}
    previous_winner = stored.get("previous_winner") and Candidate(stored["previous_winner"])
    return Segment(**{**stored, "limits": Limits(*stored["limits"]), "previous_winner": previous_winner})


def _decode_steps(stored: list[Any]) -> list[Step]:
    return [Step(Candidate(candidate), *values) for candidate, *values in stored]


def _encode_steps(steps: list[Step]) -> list[Any]:
    return [list(vars(step).values()) for step in steps]


def _decode_finished_search(stored: dict[str, Any]) -> FinishedSearch:
    rungs = [
        RungScored(tuple(_decode_steps(steps)), calls, Candidate(leader), measured and Measurement(*measured), estimate)
        for steps, calls, leader, measured, estimate in stored["rungs"]
    ]
    choice = stored["choice"] and Choice(*stored["choice"])
    return FinishedSearch(Limits(*stored["limits"]), choice, StopReason[stored["stop_reason"]], rungs)


def _encode_finished_search(search: FinishedSearch) -> dict[str, Any]:
    return {
        "limits": search.limits,
        "choice": search.choice and astuple(search.choice),
        "stop_reason": search.stop_reason.name,
        "rungs": [astuple(rung) for rung in search.rungs],
    }


class RunMetadata:
    """Typed access to the decisions that a resumed run must keep. docs/journal.md describes each row."""

    identity = MetadataField[dict[str, Any]]("identity", dict)
    split = MetadataField[list[list[int]]]("split", list)
    pool = MetadataField[dict[str, Any]]("pool", dict)
    segment = MetadataField[Segment]("start", _decode_segment, Segment._asdict)
    finished_search = MetadataField[FinishedSearch]("finished", _decode_finished_search, _encode_finished_search)
    leader = MetadataField[Candidate]("leader", Candidate)
    steps = MetadataField[list[Step]]("steps", _decode_steps, _encode_steps)
    failed_usage = MetadataField[Usage]("wasted", lambda stored: Usage(*stored))
    mlflow_run_id = MetadataField[str]("mlflow_run_id", str)
    fingerprints = MetadataField[list[str]]("fingerprints", list)
    # What a later run can start from, and what this run took from an earlier one.
    warm_start_export = MetadataField[dict[str, Any]]("export", dict)
    warm_start_import = MetadataField[dict[str, Any]]("import", dict)
    # What `load_result` needs besides the other rows and the calls.
    report = MetadataField[dict[str, Any]]("report", dict)

    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def get_addition(self, index: int) -> StoredAddition | None:
        stored = self.journal.metadata.get(f"addition:{index}")
        return stored and StoredAddition(*stored)

    def set_addition(self, index: int, addition: StoredAddition) -> None:
        self.journal.set_metadata(f"addition:{index}", addition)

    def get_additions(self) -> list[StoredAddition]:
        additions: list[StoredAddition] = []
        while addition := self.get_addition(len(additions)):
            additions.append(addition)
        return additions

    def get_optimizer_run(self, optimizer_name: str, seed: int) -> Any:
        """Return what a comparison stored for this optimizer and seed, or None."""
        return self.journal.metadata.get(f"{optimizer_name}:{seed}")

    def set_optimizer_run(self, optimizer_name: str, seed: int, run: Any) -> None:
        self.journal.set_metadata(f"{optimizer_name}:{seed}", run)
