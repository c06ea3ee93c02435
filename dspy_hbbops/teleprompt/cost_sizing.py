"""Sizing a compile to `max_cost`, as `max_metric_calls` would."""

import dataclasses
import math

from dspy_hbbops.core.errors import BudgetError
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.runtime.call_allowance import MAX_RESERVED_FRACTION
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.token_estimates import estimate_call_tokens

# The usual ratio of the prices of an output token and an input token.
OUTPUT_PRICE_RATIO = 4


def estimate_mean_call_cost(inputs: CompileInputs, original_usage: Usage, call_count: int) -> float:
    """Scale the measured cost of the original's calls to the longer prompts of the pool."""
    estimates = [estimate_call_tokens(inputs, name) for name in inputs.predictor_names]
    added_tokens = sum(estimate.mean_input - estimate.original_input for estimate in estimates)
    measured_tokens = (original_usage.input_tokens + OUTPUT_PRICE_RATIO * original_usage.output_tokens) / call_count
    growth = max(0.0, added_tokens) / measured_tokens if measured_tokens else 0.0
    return original_usage.cost / call_count * (1 + growth)


def limit_calls_to_cost(inputs: CompileInputs, call_cost: float) -> CompileInputs:
    """Return `inputs` with no more calls than `max_cost` buys besides the test, or than the method needs."""
    max_cost = inputs.settings.max_cost
    if max_cost is None or call_cost <= 0:
        return inputs
    affordable_calls = max_cost / call_cost
    test_calls = min(inputs.max_test_calls, MAX_RESERVED_FRACTION * affordable_calls)
    max_calls = max(1, math.floor(min(inputs.max_calls, affordable_calls - test_calls)))
    while max_calls < inputs.max_calls and not _is_sufficient(inputs, max_calls):
        max_calls = min(inputs.max_calls, math.ceil(1.25 * max_calls))
    return dataclasses.replace(inputs, max_calls=max_calls)


def _is_sufficient(inputs: CompileInputs, max_calls: int) -> bool:
    try:
        inputs.method.check_budget(inputs.get_problem_size, max_calls)
    except BudgetError:
        return False
    return True
