"""The candidates that reached each fidelity level, and those that were promoted from it."""

from collections.abc import Sequence
from typing import NamedTuple

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import Step


class LevelEntry(NamedTuple):
    step: Step
    is_promoted: bool


def deduplicate_steps(steps: Sequence[Step]) -> list[Step]:
    """Keep a candidate's first step at each level. Another bracket or a resumed run can repeat one."""
    first_steps: dict[tuple[Candidate, int], Step] = {}
    for step in steps:
        first_steps.setdefault((step.candidate, step.level), step)
    return list(first_steps.values())


def group_steps_by_level(steps: Sequence[Step]) -> dict[int, list[LevelEntry]]:
    """Return the levels in ascending order, each with its best candidate first."""
    sorted_steps = sorted(deduplicate_steps(steps), key=lambda step: (step.level, -step.mean))
    highest_levels = {step.candidate: step.level for step in sorted_steps}
    levels: dict[int, list[LevelEntry]] = {}
    for step in sorted_steps:
        entry = LevelEntry(step, is_promoted=highest_levels[step.candidate] > step.level)
        levels.setdefault(step.level, []).append(entry)
    return levels
