"""The instructions and demo sets that the user passes to `compile`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import read_list, read_texts
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.teleprompt.examples import to_example
from dspy_hbbops.teleprompt.program_template import ProgramTemplate

T = TypeVar("T")


def read_instructions(student: ProgramTemplate, instructions: Any, frozen_names: Sequence[str]) -> dict[str, list[str]]:
    """Return distinct instructions by predictor name, the student's own first."""
    originals = {name: text for name, (text, _) in zip(student.predictors, student.original_prompts, strict=True)}
    return {
        name: _deduplicate([originals[name], *_read_instruction_list(items)], get_key=str.strip)
        for name, items in _group_by_predictor("instructions", instructions, list(originals), frozen_names).items()
    }


def read_demo_sets(
    student: ProgramTemplate, demo_sets: Any, frozen_names: Sequence[str]
) -> dict[str, list[Sequence[dspy.Example]]]:
    """Return distinct demo sets by predictor name, the student's own first."""
    originals = {name: demos for name, (_, demos) in zip(student.predictors, student.original_prompts, strict=True)}
    return {
        name: _deduplicate([originals[name], *_read_demo_set_list(items)], get_key=compute_digest)
        for name, items in _group_by_predictor("demo_sets", demo_sets, list(originals), frozen_names).items()
    }


def resolve_predictor_name(parameter: str, alias: str, predictor_names: Sequence[str]) -> str:
    """Return the predictor that `alias` names. A ChainOfThought called `answer` holds `answer.predict`."""
    if alias in predictor_names:
        return alias
    matches = [name for name in predictor_names if name.startswith(f"{alias}.")]
    if len(matches) != 1:
        raise InputError(f"{parameter} names the predictor {alias!r}; expected one of {list(predictor_names)}.")
    return matches[0]


def _group_by_predictor(
    parameter: str, value: Any, predictor_names: list[str], frozen_names: Sequence[str]
) -> dict[str, Any]:
    """Return the provided items by predictor name. A frozen predictor gets none, so it keeps only its own."""
    open_names = [name for name in predictor_names if name not in frozen_names]
    if value is None:
        items_by_name = {}
    elif isinstance(value, Mapping):
        items_by_name = {resolve_predictor_name(parameter, alias, predictor_names): value[alias] for alias in value}
    elif len(open_names) == 1:
        items_by_name = {open_names[0]: value}
    else:
        raise InputError(f"With several predictors, {parameter} must be a dict with keys among {predictor_names}.")
    for name in frozen_names:
        if name in items_by_name:
            raise InputError(f"{parameter} names the predictor {name!r}, which is in frozen_predictors.")
        items_by_name[name] = []
    return items_by_name


def _deduplicate(items: list[T], get_key: Callable[[T], str]) -> list[T]:
    distinct_items: dict[str, T] = {}
    for item in items:
        distinct_items.setdefault(get_key(item), item)
    return list(distinct_items.values())


def _read_instruction_list(items: Any) -> list[str]:
    texts = read_texts("instructions", items, may_be_empty=True)
    if not all(text.strip() for text in texts):
        raise InputError("instructions holds an empty instruction, which DSPy would replace with one of its own.")
    return texts


def _read_demo_set_list(items: Any) -> list[list[dspy.Example]]:
    listed_sets = read_list("demo_sets", items, may_be_empty=True)
    demo_sets = [read_list("each demo set", demos, may_be_empty=True) for demos in listed_sets]
    # Sets share their demos, so each is copied once.
    distinct_demos = {id(demo): demo for demos in demo_sets for demo in demos}
    copies = {key: to_example("each demo", demo) for key, demo in distinct_demos.items()}
    return [[copies[id(demo)] for demo in demos] for demos in demo_sets]
