"""What a compile would do and cost, estimated with no model call."""

from dataclasses import dataclass
from typing import NamedTuple

import dspy

from dspy_hbbops.core.budget import get_baseline_size
from dspy_hbbops.core.prompt import format_demo
from dspy_hbbops.reporting.summary import format_rows
from dspy_hbbops.teleprompt.candidates.proposals import DEMOS_SHOWN, EXAMPLES_DESCRIBED, count_proposal_calls
from dspy_hbbops.teleprompt.candidates.reflection import MAX_REQUEST_TOKENS
from dspy_hbbops.teleprompt.candidates.retrieval_phase import count_reserved_calls
from dspy_hbbops.teleprompt.cost_sizing import limit_calls_to_cost
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.metering import get_token_prices
from dspy_hbbops.teleprompt.prompt_tokens import estimate_text_tokens
from dspy_hbbops.teleprompt.remaining_calls import CallCounts, subtract_paid_calls
from dspy_hbbops.teleprompt.token_estimates import REWRITE_TOKENS, CallTokens, estimate_call_tokens

# Assumed sizes, in tokens: a request's own text, and a written instruction.
REQUEST_TEXT_TOKENS = 450
WRITTEN_INSTRUCTION_TOKENS = 150
FAILURES_PER_REWRITE = 5


@dataclass(frozen=True)
class Plan:
    """Counts are upper bounds. Tokens and cost are estimates for one LM call by each predictor.

    For an existing `run_dir`, the calls, tokens and cost are those that are left to pay.

    Attributes:
        choices: The numbers of instructions and demo sets in the first pool, by predictor.
        reflection_tokens: The part of `estimated_tokens` that goes to the reflection LM.
        original_input_tokens: The input tokens of one call of the original program.
        max_input_tokens: The same for the longest prompt that is likely to be tried, and so for the winner at most.
        estimated_cost: Dollars, or None if a price is unknown.
        paid_metric_calls: The metric calls that the run in `run_dir` has already made.
    """

    choices: dict[str, tuple[int, int]]
    pool_size: int
    is_growing: bool
    validation_examples: int
    fidelity_levels: list[int]
    max_metric_calls: int
    bootstrap_calls: int
    proposal_calls: int
    reflection_calls: int
    test_calls: int
    reflection_tokens: int
    original_input_tokens: int
    max_input_tokens: int
    estimated_tokens: int
    estimated_cost: float | None
    paid_metric_calls: int

    def __repr__(self) -> str:
        counts = "; ".join(f"{texts:,} instructions x {sets:,} demo sets" for texts, sets in self.choices.values())
        growth = " at first; it grows during the search" if self.is_growing else ""
        levels = ", ".join(map(str, self.fidelity_levels))
        cost = "price unknown" if self.estimated_cost is None else f"about ${self.estimated_cost:,.4f}"
        rows = [
            ("Pool", f"up to {self.pool_size:,} prompts ({counts}){growth}"),
            ("Levels", f"{levels} of {self.validation_examples:,} validation examples"),
        ]
        if self.paid_metric_calls:
            rows.append(("Paid", f"{self.paid_metric_calls:,} metric calls; the lines below are what is left to pay"))
        rows += [
            ("Calls", f"at most {self.max_metric_calls:,} metric calls, up to {self.bootstrap_calls:,} to bootstrap"),
            ("Reflection", f"at most {self.reflection_calls:,} calls, about {self.reflection_tokens:,} tokens"),
            (
                "On top",
                f"{self.proposal_calls:,} calls to propose instructions, up to {self.test_calls:,} for the test",
            ),
            (
                "Prompt",
                f"about {self.original_input_tokens:,} input tokens a call for the original, "
                f"up to about {self.max_input_tokens:,} for the winner",
            ),
            (
                "Estimate",
                f"about {self.estimated_tokens:,} tokens, {cost}, if each predictor is called once an example",
            ),
        ]
        return format_rows(rows)


class TokenEstimate(NamedTuple):
    lm: dspy.BaseLM
    call_count: int
    input_tokens: float
    output_tokens: float

    @property
    def total_tokens(self) -> float:
        return self.call_count * (self.input_tokens + self.output_tokens)

    def compute_cost(self) -> float | None:
        if self.call_count == 0:
            return 0.0
        if (prices := get_token_prices(self.lm)) is None:
            return None
        input_price, output_price = prices
        return self.call_count * (self.input_tokens * input_price + self.output_tokens * output_price)


def create_plan(inputs: CompileInputs) -> Plan:
    call_tokens = {name: estimate_call_tokens(inputs, name) for name in inputs.predictor_names}
    call_cost = _sum_costs(_estimate_program_tokens(inputs, call_tokens, student_calls=1, teacher_calls=0))
    inputs = limit_calls_to_cost(inputs, call_cost or 0.0)
    calls, paid_calls = subtract_paid_calls(_count_calls(inputs), inputs)
    student_calls = calls.metric - calls.bootstrap + calls.test
    proposal_estimate, reflection_estimate = _estimate_generation_tokens(inputs, calls)
    estimates = [
        *_estimate_program_tokens(inputs, call_tokens, student_calls, teacher_calls=calls.bootstrap),
        proposal_estimate,
        reflection_estimate,
    ]
    levels = inputs.method.get_remaining_levels(
        n_examples=inputs.n_examples,
        max_calls=inputs.max_calls - count_reserved_calls(inputs),
        spent_calls=inputs.max_bootstrap_calls + get_baseline_size(inputs.n_examples, inputs.max_calls),
        pool_size=inputs.max_pool_size,
        is_growing=inputs.is_growing,
    )
    return Plan(
        choices=inputs.max_choice_counts,
        pool_size=inputs.max_pool_size,
        is_growing=inputs.is_growing,
        validation_examples=inputs.n_examples,
        fidelity_levels=levels,
        max_metric_calls=calls.metric,
        bootstrap_calls=calls.bootstrap,
        proposal_calls=calls.proposal,
        reflection_calls=calls.reflection,
        test_calls=calls.test,
        reflection_tokens=round(reflection_estimate.total_tokens),
        original_input_tokens=round(sum(tokens.original_input for tokens in call_tokens.values())),
        max_input_tokens=round(sum(tokens.max_input for tokens in call_tokens.values())),
        estimated_tokens=round(sum(estimate.total_tokens for estimate in estimates)),
        estimated_cost=_sum_costs(estimates),
        paid_metric_calls=paid_calls,
    )


def _count_calls(inputs: CompileInputs) -> CallCounts:
    exhaustive_calls = (
        inputs.max_bootstrap_calls + inputs.max_pool_size * inputs.n_examples + count_reserved_calls(inputs)
    )
    return CallCounts(
        metric=inputs.max_calls if inputs.is_growing else min(inputs.max_calls, exhaustive_calls),
        bootstrap=inputs.max_bootstrap_calls,
        proposal=count_proposal_calls(inputs),
        reflection=inputs.max_rewrites,
        test=inputs.max_test_calls,
    )


def _estimate_program_tokens(
    inputs: CompileInputs, call_tokens: dict[str, CallTokens], student_calls: int, teacher_calls: int
) -> list[TokenEstimate]:
    estimates = []
    for name, tokens in call_tokens.items():
        student_lm = inputs.student.predictors[name].lm or inputs.models.default_lm
        teacher_lm = inputs.teacher.predictors[name].lm or inputs.models.default_teacher_lm
        estimates.append(TokenEstimate(student_lm, student_calls, tokens.mean_input, tokens.output))
        estimates.append(TokenEstimate(teacher_lm, teacher_calls, tokens.mean_input, tokens.output))
    return estimates


def _estimate_generation_tokens(inputs: CompileInputs, calls: CallCounts) -> tuple[TokenEstimate, TokenEstimate]:
    """Return the estimates for the prompt model and the reflection LM."""
    example_tokens = estimate_text_tokens(format_demo(inputs.data.datasets.trainset[0]))
    instruction_tokens = max(estimate_text_tokens(text) for text, _ in inputs.student.original_prompts)
    base_tokens = REQUEST_TEXT_TOKENS + instruction_tokens
    proposal_tokens = base_tokens + (DEMOS_SHOWN + EXAMPLES_DESCRIBED) / 2 * example_tokens
    # A failure shows the example, the wrong answer and the feedback.
    reflection_tokens = min(
        MAX_REQUEST_TOKENS, base_tokens + REWRITE_TOKENS + FAILURES_PER_REWRITE * 2 * example_tokens
    )
    output_tokens = instruction_tokens + WRITTEN_INSTRUCTION_TOKENS
    return (
        TokenEstimate(inputs.models.prompt_lm, calls.proposal, proposal_tokens, output_tokens),
        TokenEstimate(inputs.models.reflection_lm, calls.reflection, reflection_tokens, output_tokens),
    )


def _sum_costs(estimates: list[TokenEstimate]) -> float | None:
    costs = [cost for estimate in estimates if (cost := estimate.compute_cost()) is not None]
    return sum(costs) if len(costs) == len(estimates) else None
