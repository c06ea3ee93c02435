"""Making the student's own prompt and the provided choices satisfy the constraints."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.program_template import ProgramTemplate
from dspy_hbbops.teleprompt.prompt_tokens import estimate_demo_tokens, estimate_prompt_tokens, estimate_text_tokens
from dspy_hbbops.teleprompt.provided_choices import read_demo_sets, read_instructions, resolve_predictor_name
from dspy_hbbops.teleprompt.settings import Settings


class ConstrainedPrompts(NamedTuple):
    """The fields are those of `CompileInputs`. `notes` say what was changed or left out."""

    student: ProgramTemplate
    instructions: dict[str, list[str]]
    demo_sets: dict[str, list[Sequence[dspy.Example]]]
    required_texts: dict[str, str]
    notes: list[str]

    def list_demos(self) -> list[Any]:
        """Return each of the student's and the provided demos once."""
        all_sets = [demos for _, demos in self.student.original_prompts]
        all_sets += [demos for sets in self.demo_sets.values() for demos in sets]
        return list({id(demo): demo for demos in all_sets for demo in demos}.values())


def apply_constraints(
    settings: Settings, provided_student: ProgramTemplate, instructions: Any, demo_sets: Any
) -> ConstrainedPrompts:
    """Raises InputError if the constraints cannot be satisfied."""
    frozen_names = _resolve_frozen_predictors(settings.frozen_predictors, provided_student)
    required_texts = _resolve_required_texts(settings.required_text, provided_student, frozen_names)
    student = _add_required_texts(provided_student, required_texts)
    notes = []
    if student is not provided_student:
        notes.append("required_text was added to the original instruction, which lacked it")
    student = _trim_original_demos(student, settings.max_prompt_tokens, frozen_names, notes)
    provided_instructions = read_instructions(student, instructions, frozen_names)
    for name, texts in provided_instructions.items():
        texts[:] = dict.fromkeys(add_required_text(text, required_texts.get(name)) for text in texts)
    provided_sets = read_demo_sets(student, demo_sets, frozen_names)
    if settings.max_prompt_tokens is not None:
        notes += _remove_overlong_choices(student, settings.max_prompt_tokens, provided_instructions, provided_sets)
    return ConstrainedPrompts(student, provided_instructions, provided_sets, required_texts, notes)


def _resolve_frozen_predictors(aliases: Sequence[str], student: ProgramTemplate) -> list[str]:
    """Return the frozen predictors' names. The name of a module freezes every predictor in it."""
    predictor_names = list(student.predictors)
    frozen_names = set()
    for alias in aliases:
        nested_names = [name for name in predictor_names if name.startswith((f"{alias}.", f"{alias}["))]
        frozen_names.update(nested_names or [resolve_predictor_name("frozen_predictors", alias, predictor_names)])
    if len(frozen_names) == len(predictor_names):
        raise InputError(f"frozen_predictors={list(aliases)} leaves no predictor to optimize.")
    return [name for name in predictor_names if name in frozen_names]


def _resolve_required_texts(
    required_text: Any, student: ProgramTemplate, frozen_names: Sequence[str]
) -> dict[str, str]:
    """Return the required text by predictor name."""
    predictor_names = list(student.predictors)
    if required_text is None:
        return {}
    texts = required_text if isinstance(required_text, Mapping) else dict.fromkeys(predictor_names, required_text)
    required_texts = {}
    for alias, text in texts.items():
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"required_text must hold non-empty strings, got {text!r}.")
        name = resolve_predictor_name("required_text", alias, predictor_names)
        # DSPy strips the whitespace around an instruction.
        text = text.strip()
        if name in frozen_names and text not in student.predictors[name].signature.instructions:
            raise InputError(
                f"The predictor {name!r} is in frozen_predictors and its instruction lacks required_text. "
                "Add the text to it, or pass required_text as a dict that names the other predictors."
            )
        if text not in student.get_signature(name, add_required_text("Instruction.", text)).instructions:
            raise InputError(
                f"DSPy would change the indentation of required_text={text!r}. Remove its tabs and indents."
            )
        required_texts[name] = text
    return required_texts


def add_required_text(instruction: str, required_text: str | None) -> str:
    return instruction if not required_text or required_text in instruction else f"{instruction}\n\n{required_text}"


def _add_required_texts(student: ProgramTemplate, required_texts: Mapping[str, str]) -> ProgramTemplate:
    """Return `student`, or a copy in which the instructions that lacked their required text end with it."""
    binding = [
        (add_required_text(instruction, required_texts.get(name)), demos)
        for name, (instruction, demos) in zip(student.predictors, student.original_prompts, strict=True)
    ]
    if all(new[0] == old[0] for new, old in zip(binding, student.original_prompts, strict=True)):
        return student
    return ProgramTemplate("student", student.build_program(binding))


def _trim_original_demos(
    student: ProgramTemplate, max_prompt_tokens: int | None, frozen_names: Sequence[str], notes: list[str]
) -> ProgramTemplate:
    """Return `student`, or a copy without the last demos that take it past `max_prompt_tokens`, with a note."""
    if max_prompt_tokens is None:
        return student
    binding = []
    dropped_count = 0
    for name, (instruction, demos) in zip(student.predictors, student.original_prompts, strict=True):
        instruction_tokens = _estimate_instruction_tokens(student, name, instruction)
        demo_tokens = (estimate_demo_tokens(student.predictors[name].signature, demo) for demo in demos)
        # Item k is the size of the prompt with k demos.
        token_counts = list(itertools.accumulate(demo_tokens, initial=instruction_tokens))
        min_token_count = token_counts[-1 if name in frozen_names else 0]
        if min_token_count > max_prompt_tokens:
            part = "frozen prompt" if name in frozen_names else "instruction, with any required_text,"
            raise InputError(
                f"Cannot satisfy max_prompt_tokens={max_prompt_tokens}: the {part} of the predictor {name!r} "
                f"takes about {min_token_count:,} tokens. Shorten it, or raise the limit."
            )
        kept_count = bisect.bisect_right(token_counts, max_prompt_tokens) - 1
        dropped_count += len(demos) - kept_count
        binding.append((instruction, list(demos[:kept_count])))
    if not dropped_count:
        return student
    notes.append(f"the original lost its last {dropped_count:,} demos, which took it past max_prompt_tokens")
    return ProgramTemplate("student", student.build_program(binding))


def _remove_overlong_choices(
    student: ProgramTemplate,
    max_prompt_tokens: int,
    instructions: Mapping[str, list[str]],
    demo_sets: Mapping[str, list[Any]],
) -> list[str]:
    """Remove provided choices until every pairing is within `max_prompt_tokens`, and return notes."""
    removed_count = 0
    for name, (original_instruction, original_demos) in zip(student.predictors, student.original_prompts, strict=True):
        texts = instructions.get(name, [original_instruction])
        sets = demo_sets.get(name, [original_demos])
        removed_count += len(texts) + len(sets)
        signature = student.predictors[name].signature
        max_text_tokens = max_prompt_tokens - estimate_prompt_tokens(signature, "", original_demos)
        token_counts = {text: _estimate_instruction_tokens(student, name, text) for text in texts}
        texts[:] = [text for text in texts if token_counts[text] <= max_text_tokens]
        max_demo_tokens = max_prompt_tokens - max(token_counts[text] for text in texts)
        sets[:] = [demos for demos in sets if estimate_prompt_tokens(signature, "", demos) <= max_demo_tokens]
        removed_count -= len(texts) + len(sets)
    if not removed_count:
        return []
    return [
        f"{removed_count:,} provided instructions or demo sets were left out, because they exceed max_prompt_tokens"
    ]


def _estimate_instruction_tokens(student: ProgramTemplate, name: str, instruction: str) -> int:
    """Count the instruction as it is sent, with any protocol that a module such as ReAct adds."""
    return estimate_text_tokens(student.get_signature(name, instruction).instructions)
