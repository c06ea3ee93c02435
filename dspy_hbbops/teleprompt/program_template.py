"""Copies of a program with a candidate's instructions and demos."""

import functools
import numbers
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.secrets import iter_attribute_secrets, iter_secrets
from dspy_hbbops.core.space import MAX_PREDICTORS
from dspy_hbbops.teleprompt.copying import MAX_COPIED_VALUES, Copier, is_module_holder
from dspy_hbbops.teleprompt.demo_retriever import DemoRetriever, set_retriever

# An instruction and its demos for each predictor.
Binding = Sequence[tuple[str, Sequence[Any] | DemoRetriever]]

REACT_PROTOCOL = "\nYou are an Agent."


class ProgramTemplate:
    """A private copy of the user's program. Instructions exclude any protocol that a module such as ReAct appends.

    Attributes:
        program: The copy, which is never called.
        predictors: Its predictors that are not frozen, by name.
        nested_predictor_names: Those of them that DSPy's own `load` does not find in the user's program.
        original_prompts: The program's own instructions and demos.
    """

    def __init__(self, name: str, program: Any, finds_nested_predictors: bool = True) -> None:
        if not isinstance(program, dspy.Module):
            raise InputError(f"The {name} must be an instance of dspy.Module, got {program!r}.")
        self.program = copy_program(program) if finds_nested_predictors else Copier().copy_value(program)
        self.predictors = dict(self.program.named_predictors())
        if not 1 <= len(self.predictors) <= MAX_PREDICTORS:
            raise InputError(
                f"The {name} must have 1 to {MAX_PREDICTORS} predictors that are not frozen, "
                f"and has {len(self.predictors)}."
            )
        self.nested_predictor_names = [path for path in vars(self.program) if not path.isidentifier()]
        self._protocols = {path: _get_protocol(self.program, predictor) for path, predictor in self.predictors.items()}
        self.original_prompts: list[tuple[str, Sequence[Any]]] = [
            (predictor.signature.instructions.removesuffix(self._protocols[path]), list(predictor.demos))
            for path, predictor in self.predictors.items()
        ]
        self._signatures = {
            (path, instruction): predictor.signature
            for (path, predictor), (instruction, _) in zip(self.predictors.items(), self.original_prompts, strict=True)
        }

    @property
    def lms(self) -> list[Any]:
        """Each predictor's own LM or None, frozen predictors too."""
        return [predictor.lm for _, predictor in self.program.named_sub_modules(dspy.Predict)]

    @functools.cached_property
    def secrets(self) -> frozenset[str]:
        """The credentials in the program's LMs, clients and attributes."""
        return find_secrets(self.program)

    def build_program(self, binding: Binding) -> dspy.Module:
        return self.bind_copy(binding, Copier())[0]

    def bind_copy(self, binding: Binding, copier: Copier) -> tuple[dspy.Module, dict[str, dspy.Predict]]:
        """Return a new copy and its predictors."""
        program = copier.copy_value(self.program)
        predictors = {name: copier.copy_value(predictor) for name, predictor in self.predictors.items()}
        for (name, predictor), (instruction, demos) in zip(predictors.items(), binding, strict=True):
            predictor.signature = self.get_signature(name, instruction)
            if callable(demos):
                set_retriever(predictor, demos)
                predictor.demos = []
            else:
                predictor.demos = [copier.copy_value(demo) for demo in demos]
        return program, predictors

    def get_signature(self, name: str, instruction: str) -> type[dspy.Signature]:
        if (name, instruction) not in self._signatures:
            full_instruction = instruction.removesuffix(self._protocols[name]) + self._protocols[name]
            self._signatures[name, instruction] = self.predictors[name].signature.with_instructions(full_instruction)
        return self._signatures[name, instruction]


def copy_program(program: dspy.Module) -> dspy.Module:
    """Return a copy in which `named_predictors`, `save` and `load` also find the predictors in nested containers."""
    duplicate = Copier().copy_value(program)
    if duplicate is program:
        raise InputError(f"Cannot copy {type(program).__name__}: its __deepcopy__ returns the program itself.")
    visited_ids = {id(predictor) for predictor in duplicate.predictors()} | {id(duplicate)}
    attributes = vars(duplicate)
    for name, value in list(attributes.items()):
        # DSPy looks one container deep, so each deeper predictor also becomes an attribute named by its path.
        attributes.update(_iter_predictors(value, name, visited_ids))
    return duplicate


def find_secrets(value: Any) -> frozenset[str]:
    """Return the credentials in the LMs, clients and attributes that a program or a metric holds."""
    copier = Copier()
    copier.copy_value(value)
    secrets: set[str] = set()
    # The fields of a demo are task data, whatever their names.
    examples = [item for item in copier.visited_values if isinstance(item, dspy.Example)]
    demos = [demo for module in copier.modules if isinstance(module, dspy.Predict) for demo in module.demos]
    data_ids = {*map(id, demos), *(id(example._store) for example in examples)}
    for item in copier.visited_values:
        if isinstance(item, dspy.BaseLM | dspy.Predict):
            secrets.update(iter_secrets(item.kwargs if isinstance(item, dspy.BaseLM) else item.config))
        attributes = item if isinstance(item, dict) else getattr(item, "__dict__", None)
        if isinstance(attributes, Mapping) and len(attributes) <= MAX_COPIED_VALUES and id(item) not in data_ids:
            secrets.update(iter_attribute_secrets(attributes))
    return frozenset(secrets)


def set_score(program: dspy.Module, score: float | None) -> None:
    """Set `program.score` in percent as MIPROv2 does, unless the program uses that name for something else."""
    if isinstance(getattr(program, "score", None), numbers.Real | None):
        program.score = None if score is None else 100 * score


def _iter_predictors(value: Any, path: str, visited_ids: set[int]) -> Iterator[tuple[str, dspy.Predict]]:
    """Yield the path and the predictor for each one under `value` that is neither visited nor frozen."""
    if id(value) in visited_ids or (isinstance(value, dspy.Module) and getattr(value, "_compiled", False)):
        return
    if isinstance(value, dict | list | tuple | deque) and len(value) <= MAX_COPIED_VALUES:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        children = {f"{path}[{key!r}]": item for key, item in items}
    elif isinstance(value, dspy.Module) or is_module_holder(value):
        children = {f"{path}.{name}": item for name, item in vars(value).items()}
    else:
        return
    visited_ids.add(id(value))
    if isinstance(value, dspy.Predict):
        yield path, value
    for child_path, child in children.items():
        yield from _iter_predictors(child, child_path, visited_ids)


def _get_protocol(program: dspy.Module, predictor: dspy.Predict) -> str:
    """Return the text that one of DSPy's modules appended to the task's instruction."""
    instruction: str = predictor.signature.instructions
    for _, module in program.named_sub_modules(dspy.Module):
        if any(child is predictor for child in vars(module).values()):
            if isinstance(module, dspy.ReAct) and REACT_PROTOCOL in instruction:
                return instruction[instruction.rindex(REACT_PROTOCOL) :]
            task = getattr(getattr(module, "signature", None), "instructions", None)
            if task and type(module).__module__.startswith("dspy.") and instruction.startswith(task):
                return instruction.removeprefix(task)
    return ""
