"""Token estimates that need no tokenizer, and the context window of an LM."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import dspy
from dspy.adapters.utils import serialize_for_json

from dspy_hbbops.core.prompt import CHARACTERS_PER_TOKEN
from dspy_hbbops.core.text import MEDIA_TYPE, SERIALIZED_MEDIA
from dspy_hbbops.teleprompt.metering import get_model_info

# The limit for one predictor's demos when the demo count is searched.
MAX_DEMO_TOKENS = 4_000
FIELD_MARKUP_TOKENS = 8
# About what providers charge for one image of medium size.
MEDIA_TOKENS = 800
# Digits, punctuation and other scripts take more tokens for their length than English words do.
TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,10}|[0-9]{1,3}|[\u0080-\u07ff]{1,3}|\S")


def estimate_text_tokens(text: str) -> int:
    return max(math.ceil(len(text) / CHARACTERS_PER_TOKEN), len(TOKEN_PATTERN.findall(text)))


def estimate_demo_tokens(signature: type[dspy.Signature], demo: Mapping[str, Any]) -> int:
    """Count only the signature's fields, because an adapter renders no others."""
    token_count = 0
    for name in signature.fields:
        if name in demo:
            value = demo[name]
            text = value if isinstance(value, str) else str(serialize_for_json(value))
            token_count += FIELD_MARKUP_TOKENS
            for index, part in enumerate(SERIALIZED_MEDIA.split(text)):
                # The parts at odd indices were between DSPy's markers.
                is_media = index % 2 == 1 and MEDIA_TYPE.search(part)
                token_count += MEDIA_TOKENS if is_media else estimate_text_tokens(part)
    return token_count


def estimate_prompt_tokens(
    signature: type[dspy.Signature], instruction: str, demos: Iterable[Mapping[str, Any]]
) -> int:
    """Return the tokens of an instruction and its demos, without the input and the adapter's field descriptions."""
    return estimate_text_tokens(instruction) + sum(estimate_demo_tokens(signature, demo) for demo in demos)


def get_context_window(lm: dspy.BaseLM) -> int | None:
    """Return the number of input tokens that `lm` accepts, or None if that is unknown."""
    window = get_model_info(lm).get("max_input_tokens") or getattr(lm.engine, "context_window", None)
    return window if isinstance(window, int) else None
