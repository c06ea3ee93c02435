"""How long a generated instruction and a generated demo set may be."""

import math
from typing import NamedTuple

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.pooled.candidate_filter import is_context_overflow
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.prompt_tokens import (
    MAX_DEMO_TOKENS,
    estimate_demo_tokens,
    estimate_prompt_tokens,
    estimate_text_tokens,
    get_context_window,
)

# A generated instruction may exceed the original by this much. The limit is fixed, so lineages cannot keep growing.
MAX_ADDED_TOKENS = 500
# The fraction of a context window that is filled, which allows for the error of the estimates.
CONTEXT_FRACTION = 0.8
# For the adapter's field descriptions and the reply.
RESERVED_TOKENS = 300
SAMPLED_INPUT_COUNT = 50


class TokenLimits(NamedTuple):
    """Limits for one predictor. Their sum is within `max_prompt_tokens`, so any instruction fits with any demo set."""

    instruction: int
    demos: float


def compute_token_limits(inputs: CompileInputs, name: str) -> TokenLimits:
    predictor = inputs.student.predictors[name]
    signature = predictor.signature
    original_instruction, original_demos = inputs.student.original_prompts[inputs.predictor_names.index(name)]
    # A module such as ReAct appends its protocol to every instruction.
    protocol_tokens = estimate_text_tokens(signature.instructions.removeprefix(original_instruction))
    instruction_tokens = max(map(estimate_text_tokens, inputs.instructions.get(name, [original_instruction])))
    added_tokens = 0 if name in inputs.instructions else MAX_ADDED_TOKENS
    demo_limit: float = MAX_DEMO_TOKENS if inputs.is_demo_count_searched else math.inf

    if (max_prompt_tokens := inputs.settings.max_prompt_tokens) is not None:
        provided_sets = inputs.demo_sets.get(name, [original_demos])
        demo_tokens = max(estimate_prompt_tokens(signature, "", demos) for demos in provided_sets)
        spare_tokens = max(0, max_prompt_tokens - protocol_tokens - instruction_tokens - demo_tokens)
        added_tokens = min(added_tokens, spare_tokens // 2 if name in inputs.demo_predictor_names else spare_tokens)
        demo_limit = min(demo_limit, demo_tokens + spare_tokens - added_tokens)

    if inputs.is_demo_count_searched and (window := get_context_window(predictor.lm or inputs.models.default_lm)):
        examples = inputs.data.datasets.trainset[:SAMPLED_INPUT_COUNT]
        input_tokens = sorted(estimate_demo_tokens(signature, example) for example in examples)
        typical_input_tokens = input_tokens[len(input_tokens) * 9 // 10]
        used_tokens = RESERVED_TOKENS + typical_input_tokens + protocol_tokens + instruction_tokens
        spare_tokens = max(0, int(CONTEXT_FRACTION * window) - used_tokens)
        demo_limit = min(demo_limit, spare_tokens - min(added_tokens, spare_tokens // 4))
    return TokenLimits(instruction=instruction_tokens + added_tokens, demos=demo_limit)


def find_overflowing_candidates(state: SearchState) -> set[Candidate]:
    """Return the candidates that overflowed the context window where the example alone is not the cause."""
    candidates = set()
    for history in (state.history, state.training_history):
        rows = history.evaluations
        for candidate, outcomes in rows.items():
            overflow_indices = [index for index, outcome in outcomes.items() if is_context_overflow(outcome)]
            fits_elsewhere = (
                index in row and row[index].failure is None for index in overflow_indices for row in rows.values()
            )
            if any(fits_elsewhere) or len(overflow_indices) > max(1, len(outcomes) / 2):
                candidates.add(candidate)
    return candidates
