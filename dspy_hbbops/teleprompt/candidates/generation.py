"""One LM call that writes an instruction. These functions run in a worker."""

import copy
import random
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError, LMInvalidRequestError, LMUnsupportedFeatureError

from dspy_hbbops.teleprompt.inputs import CompileInputs

OUTPUT_FIELD = "proposed_instruction"
MIN_REPLY_TOKENS = 400
MIN_UNTAGGED_WORDS = 5
# Only a heading that names the instruction is removed. "Task:" or "Important:" is part of the text.
HEADING_PATTERN = re.compile(
    r"\A[*#\s]*(?:here is |here's )?(?:the |an? |my )?(?:proposed|new|improved|revised|rewritten|updated)[ _]"
    r"instructions?\**:[*\s]*",
    re.IGNORECASE,
)
WRAPPER_PATTERN = re.compile(r'```\w*\n((?:(?!```).)*)```|"([^"]*)"|“([^“”]*)”', re.DOTALL)


_random_state_lock = threading.Lock()


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """The constructor of `dspy.Predict` draws from the global generator."""
    with _random_state_lock:
        state = random.getstate()
        try:
            yield
        finally:
            random.setstate(state)


def get_reply_config(inputs: CompileInputs, lm: dspy.BaseLM) -> dict[str, Any]:
    """Return the options that replace the LM's own when it writes an instruction."""
    settings = inputs.settings
    config: dict[str, Any] = {}
    if settings.peer_options.init_temperature is not None:
        config["temperature"] = settings.peer_options.init_temperature
    # A task LM's limit is sized for the task's answers, and may be too small for any instruction.
    is_inherited = lm is not settings.prompt_model and lm is not settings.reflection_lm
    if is_inherited and 0 < (lm.kwargs.get("max_tokens") or 0) < MIN_REPLY_TOKENS:
        config["max_tokens"] = MIN_REPLY_TOKENS
    return config


def generate_instruction(
    predictor: dspy.Predict, fields: Mapping[str, str], config: Mapping[str, Any], is_single_call: bool = False
) -> str:
    """With `is_single_call`, the adapter makes no second LM call after a parse error."""
    if not is_single_call:
        return clean_instruction(call_predictor(predictor, fields, config)[OUTPUT_FIELD] or "")
    adapter = copy.copy(dspy.settings.adapter or dspy.XMLAdapter())
    adapter.use_json_adapter_fallback = False
    try:
        with dspy.context(adapter=adapter):
            return clean_instruction(call_predictor(predictor, fields, config)[OUTPUT_FIELD] or "")
    except AdapterParseError as error:
        return clean_instruction(_parse_untagged_reply(predictor.signature, error))


def clean_instruction(text: str) -> str:
    """Remove a heading such as "Proposed instruction:", and quotes or a code fence around the whole text."""
    text = HEADING_PATTERN.sub("", text).strip()
    if match := WRAPPER_PATTERN.fullmatch(text):
        text = next(group for group in match.groups() if group is not None)
    return text.strip()


def call_predictor(predictor: dspy.Predict, fields: Mapping[str, str], config: Mapping[str, Any]) -> dspy.Prediction:
    """Repeat the call without `temperature` if the model rejects that parameter."""
    try:
        return predictor(**fields, config=dict(config))
    except (LMInvalidRequestError, LMUnsupportedFeatureError) as error:
        if "temperature" not in config or "temperature" not in str(error).lower():
            raise
    return predictor(**fields, config={name: config[name] for name in config if name != "temperature"})


def _parse_untagged_reply(signature: type[dspy.Signature], error: AdapterParseError) -> str:
    """The only output is text, so a reply that ignores the adapter's format is that text."""
    reply = error.lm_response.strip()
    if OUTPUT_FIELD in reply:
        return dspy.JSONAdapter().parse(signature, reply)[OUTPUT_FIELD]
    # Markup or a few words are more likely a damaged reply or a gateway's error page.
    if reply.startswith(("<", "{", "[")) or len(reply.split()) < MIN_UNTAGGED_WORDS:
        raise error
    return reply
