"""Discarding generated instructions that are not worth an evaluation."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, get_args

import dspy

from dspy_hbbops.core.outcome import TRUNCATED_REPLY, Failure
from dspy_hbbops.teleprompt.candidates.generation import OUTPUT_FIELD
from dspy_hbbops.teleprompt.constraints import add_required_text
from dspy_hbbops.teleprompt.field_text import format_fields
from dspy_hbbops.teleprompt.prompt_tokens import estimate_text_tokens

# In scripts that are written without spaces, each character counts as a word.
WORD_PATTERN = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W_\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+")
# A shorter value is a term that a general rule may name.
MIN_COPIED_WORDS = 5
MIN_COPIED_BYTES = 20
# This many consecutive words from a longer value are a copy too.
MIN_EXCERPT_WORDS = 14
# This many short inputs, each with its expected output, are a lookup table.
MIN_TABLE_ROWS = 3
# Text in this many training examples is a template, a shared context or a label, not one example's own.
MIN_SHARED_COUNT = 3


class DiscardReason(StrEnum):
    """The values complete "N were discarded: 2 ..." in a note, and are stored in journals."""

    FAILED = "failed or empty"
    TRUNCATED = "truncated at max_tokens"
    TOO_LONG = "too long"
    BARE_VALUE = "only a label or an input"
    COPIED = "copied from examples"
    REPEATED = "repeated"


class InstructionFilter:
    """The checks for one predictor's instructions.

    Args:
        signature: The predictor's original signature. Text that it holds never counts as copied.
        examples: The training examples.
        max_tokens: The limit for an instruction with its required text.
        required_text: Text that is appended to an instruction that lacks it.
    """

    def __init__(
        self, signature: type[dspy.Signature], examples: Sequence[dspy.Example], max_tokens: int, required_text: str
    ) -> None:
        self.max_tokens = max_tokens
        self.required_text = required_text
        self._examples = examples
        descriptions = [str(field.json_schema_extra.get("desc")) for field in signature.fields.values()]
        self._user_text = join_words(" ".join([signature.instructions, required_text, *descriptions]))
        choices = [choice for field in signature.output_fields.values() for choice in get_args(field.annotation)]
        self._choices = {join_words(str(choice)) for choice in choices}
        self._field_prefixes = {join_words(name).rstrip() for name in (*signature.fields, "label", "answer", "output")}

    def review(self, reply: str, shown_indices: Sequence[int], known: Iterable[str]) -> str | DiscardReason:
        """Return the instruction with its required text, or the reason to discard it. `known` are the pool's."""
        words = join_words(reply.replace(self.required_text, ""))
        instruction = add_required_text(reply, self.required_text)
        if _normalize(instruction) in map(_normalize, known):
            return DiscardReason.REPEATED
        if words.isspace() or words == join_words(OUTPUT_FIELD):
            return DiscardReason.FAILED
        if estimate_text_tokens(instruction) > self.max_tokens:
            return DiscardReason.TOO_LONG
        if self._is_bare_value(words):
            return DiscardReason.BARE_VALUE
        if self._has_excerpt(words, shown_indices) or self._is_lookup_table(words, shown_indices):
            return DiscardReason.COPIED
        return instruction

    @functools.cached_property
    def _rows(self) -> list[dict[str, str]]:
        """The words of each example's values. They are computed on first use, while evaluations are in flight."""
        return [{name: join_words(text) for name, text in format_fields(example).items()} for example in self._examples]

    @functools.cached_property
    def _value_counts(self) -> Counter[str]:
        return Counter(value for row in self._rows for value in set(row.values()))

    def _is_bare_value(self, words: str) -> bool:
        variants = {words, *map(words.removeprefix, self._field_prefixes)}
        return any(variant in self._value_counts or variant in self._choices for variant in variants)

    def _has_excerpt(self, words: str, shown_indices: Sequence[int]) -> bool:
        instruction_excerpts = set(_iter_excerpts(words))
        for index in shown_indices:
            input_names = self._examples[index].inputs().keys()
            for name, value in self._rows[index].items():
                # A label may be a long phrase, and rules must be able to name it.
                if name not in input_names and self._value_counts[value] > 1:
                    continue
                excerpts = instruction_excerpts.intersection(_iter_excerpts(value))
                min_word_count = MIN_COPIED_WORDS if name in input_names else MIN_EXCERPT_WORDS // 2
                if len(value.split()) >= min_word_count and len(value.encode()) >= MIN_COPIED_BYTES and value in words:
                    excerpts.add(value)
                if any(map(self._is_specific, excerpts)):
                    return True
        return False

    def _is_specific(self, excerpt: str) -> bool:
        matching_rows = (row for row in self._rows if any(excerpt in value for value in row.values()))
        is_shared = len(list(itertools.islice(matching_rows, MIN_SHARED_COUNT))) == MIN_SHARED_COUNT
        return not is_shared and excerpt not in self._user_text

    def _is_lookup_table(self, words: str, shown_indices: Sequence[int]) -> bool:
        row_count = 0
        for index in shown_indices:
            row = self._rows[index]
            input_names = self._examples[index].inputs().keys()
            inputs = [row[name] for name in row if name in input_names and row[name] not in self._user_text]
            outputs = [row[name] for name in row if name not in input_names and row[name] in words]
            has_own_output = any(self._value_counts[output] == 1 for output in outputs)
            # One term beside a shared label is a rule, such as "a refund is billing".
            min_word_count = 1 if has_own_output else 2
            copied_inputs = (value for value in inputs if value in words and len(value.split()) >= min_word_count)
            if outputs and any(self._value_counts[value] < MIN_SHARED_COUNT for value in copied_inputs):
                row_count += 1
        return row_count >= MIN_TABLE_ROWS


def get_failure_reason(failure: Failure) -> DiscardReason:
    return DiscardReason.TRUNCATED if failure.reason == TRUNCATED_REPLY else DiscardReason.FAILED


def join_words(text: str) -> str:
    """Return the lowercase words between single spaces, so that a substring test respects word boundaries."""
    return f" {' '.join(WORD_PATTERN.findall(text.casefold()))} "


def format_discard_note(noun: str, total_count: int, reason_counts: Mapping[Any, int]) -> str:
    reasons = ", ".join(f"{count} {reason}" for reason, count in reason_counts.items())
    return f"{sum(reason_counts.values())} of {total_count} {noun} were discarded before any evaluation: {reasons}"


def _normalize(instruction: str) -> str:
    return " ".join(instruction.casefold().split()).rstrip(".")


def _iter_excerpts(joined_words: str) -> Iterator[str]:
    words = joined_words.split()
    for start in range(len(words) - MIN_EXCERPT_WORDS + 1):
        yield f" {' '.join(words[start : start + MIN_EXCERPT_WORDS])} "
