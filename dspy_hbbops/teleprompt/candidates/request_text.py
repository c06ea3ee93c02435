"""The parts that proposal requests and reflection requests have in common."""

import re
from collections.abc import Mapping

import dspy

MAX_REQUESTED_WORDS = 150
# Models overshoot a word limit, so the request leaves a margin below the limit that is enforced.
REQUESTED_WORDS_PER_TOKEN = 0.5
REQUEST_FIELDS = (
    *("current_instruction", "task", "failures", "request", "proposed_instruction"),
    *("examples", "observations", "dataset_description", "task_demos", "basic_instruction", "tip"),
)
# The first character of an adapter's field marker, of DSPy's media marker, or of a chat template's special token.
DELIMITER_PATTERN = re.compile(
    rf"<(?=\s*/?\s*(?:{'|'.join(REQUEST_FIELDS)})\s*>|<CUSTOM-TYPE|\|)|\[(?=\[\s*##)|[\x85\u2028\u2029]", re.IGNORECASE
)


def shorten_text(text: str, max_characters: int) -> str:
    """Keep both ends, because a question or a conclusion often comes last."""
    if len(text) <= max_characters:
        return text
    tail_length = max_characters // 3
    return f"{text[: max_characters - tail_length]} [...] {text[-tail_length:]}"


def escape_delimiters(text: str) -> str:
    """Keep data from opening or closing a field of the request. The escapes are JSON's."""
    return DELIMITER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_pipeline(predictors: Mapping[str, dspy.Predict], target_name: str) -> str:
    """Describe a program with several predictors. It is empty for a single predictor."""
    if len(predictors) == 1:
        return ""
    steps = "; ".join(
        f"{name} ({', '.join(predictor.signature.input_fields)} -> {', '.join(predictor.signature.output_fields)})"
        for name, predictor in predictors.items()
    )
    return f"The program has these steps: {steps}. The instruction is for {target_name}."


def format_requirements(current_instruction: str, max_tokens: int, required_text: str) -> str:
    current_word_count = len(current_instruction.split())
    allowed_word_count = max(current_word_count, int(REQUESTED_WORDS_PER_TOKEN * max_tokens))
    word_count = min(allowed_word_count, max(MAX_REQUESTED_WORDS, current_word_count + MAX_REQUESTED_WORDS // 2))
    requirements = f"Use at most {word_count} words."
    return f"{requirements} Include this text verbatim:\n{required_text}" if required_text else requirements
