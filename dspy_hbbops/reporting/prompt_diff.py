"""Differences between prompts."""

import difflib
import re

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.core.text import sanitize_text
from dspy_hbbops.reporting.formatting import format_choice_text
from dspy_hbbops.reporting.run_report import RunReport

SENTENCE_BOUNDARY = re.compile(r"\s*\n\s*|(?<=[^\d\s][.!?]) +")


def format_prompt_diff(report: RunReport) -> str:
    space = report.state.space
    original_lines = _list_prompt_lines(space, space.original) if space.original else []
    winner_lines = _list_prompt_lines(space, report.winner)
    diff = difflib.unified_diff(original_lines, winner_lines, "original", "winner", lineterm="")
    unchanged_text = "The winner is the original prompt." if report.kept_original else "The texts do not differ."
    return sanitize_text("\n".join(diff), report.get_secrets()) or unchanged_text


def compare_sentences(old_text: str, new_text: str) -> list[tuple[str, str]]:
    """Return the sentences of both texts, each with "-", "+" or " ". An instruction is often a single line."""
    old_sentences = SENTENCE_BOUNDARY.split(old_text.strip())
    new_sentences = SENTENCE_BOUNDARY.split(new_text.strip())
    rows = []
    matcher = difflib.SequenceMatcher(a=old_sentences, b=new_sentences)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if operation == "equal":
            rows += [(" ", sentence) for sentence in old_sentences[old_start:old_end]]
        else:
            rows += [("-", sentence) for sentence in old_sentences[old_start:old_end]]
            rows += [("+", sentence) for sentence in new_sentences[new_start:new_end]]
    return rows


def _list_prompt_lines(space: SearchSpace, candidate: Candidate) -> list[str]:
    lines = []
    for predictor_index, choices in enumerate(space.predictors):
        axes = [axis for axis in space.axes if axis.predictor_index == predictor_index]
        texts = [format_choice_text(space, axis, candidate[axis.axis_index]) for axis in axes]
        lines += [f"[{choices.name}]", *"\n\n".join(filter(None, texts)).splitlines()]
    return lines
