"""Deciding whether a stored search is reopened, replayed, or continued in a new segment."""

import functools
import importlib.metadata

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.pooled.method import Pooled
from dspy_hbbops.storage.format_1 import infer_finished_search
from dspy_hbbops.storage.metadata import FORMAT_1_RELEASE, FinishedSearch, Limits, RunMetadata, Segment


@functools.cache
def get_package_version() -> str:
    try:
        return importlib.metadata.version("dspy-hbbops")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def get_limits(budget: Budget) -> Limits:
    return Limits(budget.max_calls, budget.max_cost, budget.max_seconds)


def find_finished_search(metadata: RunMetadata, method: Method, n_examples: int) -> FinishedSearch | None:
    """Return the stored search if its last segment ran to completion."""
    segment = metadata.segment
    if metadata.finished_search is None and segment is not None and segment.release == FORMAT_1_RELEASE:
        return infer_finished_search(metadata, segment.limits, n_examples, may_converge=isinstance(method, Pooled))
    return metadata.finished_search


def can_replay(segment: Segment, budget: Budget, method: Method) -> bool:
    """Return whether `method` would repeat the requests that it made in `segment`."""
    if segment.limits != get_limits(budget) or budget.max_seconds is not None:
        return False
    if segment.release == FORMAT_1_RELEASE:
        # Of that release's methods, only `pooled` has changed its schedule.
        return not isinstance(method, Pooled)
    return segment.release == get_package_version()


def start_segment(metadata: RunMetadata, budget: Budget, finished_search: FinishedSearch | None = None) -> Segment:
    """Store and return a segment that starts from everything that earlier segments paid for."""
    previous_segment = metadata.segment
    previous_winner = None if previous_segment is None else previous_segment.previous_winner
    if finished_search is not None and finished_search.choice is not None:
        previous_winner = finished_search.choice.candidate
    segment = Segment(
        limits=get_limits(budget),
        release=get_package_version(),
        # The calls before the first segment include the original's first trial, which the method is told about.
        known_calls=0 if previous_segment is None else len(metadata.journal.calls),
        known_additions=len(metadata.get_additions()),
        previous_winner=previous_winner,
    )
    metadata.segment = segment
    if metadata.finished_search is not None:
        metadata.finished_search = None
    return segment
