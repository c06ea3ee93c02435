"""Estimating the tokens of a predictor's calls, from the prompts that the first pool would hold."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import dspy
import numpy as np

from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.sampling import sample_first_sets
from dspy_hbbops.teleprompt.candidates.token_limits import compute_token_limits
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.prompt_tokens import FIELD_MARKUP_TOKENS, estimate_demo_tokens, estimate_text_tokens

SAMPLED_EXAMPLE_COUNT = 20
SAMPLED_SET_COUNT = 50
# Assumed for an output field that no example shows, such as the reasoning.
UNSEEN_FIELD_TOKENS = 80
# What a rewrite is assumed to add to an instruction.
REWRITE_TOKENS = 100


class CallTokens(NamedTuple):
    """The tokens of one call of a predictor: the input under three prompts, and the output."""

    original_input: float
    mean_input: float
    max_input: float
    output: float


def estimate_call_tokens(inputs: CompileInputs, name: str) -> CallTokens:
    signature = inputs.student.predictors[name].signature
    original_instruction, original_demos = inputs.student.original_prompts[inputs.predictor_names.index(name)]
    examples = list(map(inputs.data.get_validation_example, range(min(SAMPLED_EXAMPLE_COUNT, inputs.n_examples))))
    zero_shot_tokens = statistics.fmean(_estimate_request_tokens(signature, example) for example in examples)
    output_tokens = statistics.fmean(_estimate_output_tokens(signature, example) for example in examples)

    instructions = inputs.instructions.get(name, [original_instruction])
    added_tokens = [estimate_text_tokens(text) - estimate_text_tokens(original_instruction) for text in instructions]
    if name in inputs.rewrite_predictor_names:
        added_tokens.append(min(REWRITE_TOKENS, compute_token_limits(inputs, name).instruction))
    set_tokens = _estimate_set_tokens(inputs, name, original_demos, examples[0])
    return CallTokens(
        original_input=zero_shot_tokens + set_tokens[0],
        mean_input=zero_shot_tokens + statistics.fmean(added_tokens) + statistics.fmean(set_tokens),
        max_input=zero_shot_tokens + max(added_tokens) + max(set_tokens),
        output=output_tokens,
    )


def _estimate_request_tokens(signature: type[dspy.Signature], example: dspy.Example) -> int:
    adapter = dspy.settings.adapter or dspy.XMLAdapter()
    prompt = adapter.format(
        signature, [], {field: example[field] for field in signature.input_fields if field in example}
    )
    texts = [str(prompt.system or ""), *(getattr(part, "text", "") for item in prompt.messages for part in item.parts)]
    return sum(map(estimate_text_tokens, texts))


def _estimate_output_tokens(signature: type[dspy.Signature], example: dspy.Example) -> int:
    return sum(
        FIELD_MARKUP_TOKENS + (estimate_text_tokens(str(example[field])) if field in example else UNSEEN_FIELD_TOKENS)
        for field in signature.output_fields
    )


def _estimate_set_tokens(
    inputs: CompileInputs, name: str, original_demos: Sequence[Any], example: dspy.Example
) -> list[float]:
    """Return the tokens of each demo set, the original's first."""
    signature = inputs.student.predictors[name].signature
    provided_sets = inputs.demo_sets.get(name, [original_demos])[:SAMPLED_SET_COUNT]
    set_tokens: list[float] = [sum(estimate_demo_tokens(signature, demo) for demo in demos) for demos in provided_sets]
    if name not in inputs.demo_predictor_names:
        return set_tokens
    max_tokens = compute_token_limits(inputs, name).demos
    training_examples = list(map(inputs.data.get_training_example, range(inputs.data.training_count)))
    bank = DemoBank(name, signature, training_examples, traces={})
    sampled_sets = sample_first_sets(inputs, name, bank, max_tokens, False, np.random.default_rng(0))
    # No trace exists yet. One also holds the fields that the examples lack.
    unseen_tokens = UNSEEN_FIELD_TOKENS * sum(field not in example for field in signature.fields)
    max_traces = min(inputs.max_traces, inputs.max_bootstrap_calls)
    for refs in sampled_sets[:SAMPLED_SET_COUNT]:
        trace_tokens = min(len(refs), max_traces) / 2 * unseen_tokens
        set_tokens.append(min(max_tokens, sum(map(bank.estimate_tokens, refs)) + trace_tokens))
    if not sampled_sets and max_traces:
        set_tokens.append(min(max_tokens, max_traces / 2 * (estimate_demo_tokens(signature, example) + unseen_tokens)))
    return set_tokens
