"""What a comparison would cost, estimated with no model call."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import dspy
import numpy as np
import pandas as pd
from dspy.teleprompt.mipro_optimizer_v2 import AUTO_RUN_SETTINGS

from dspy_hbbops.benchmark.comparison import optimizer_names as names
from dspy_hbbops.benchmark.comparison.optimizer_runners import HBBOPS_RUN_NAME
from dspy_hbbops.benchmark.comparison.shared_setup import (
    LABELED_DEMO_COUNT,
    NEIGHBOR_COUNT,
    SharedSetup,
    count_mipro_search_calls,
)
from dspy_hbbops.reporting.formatting import format_count
from dspy_hbbops.teleprompt.plan import TokenEstimate
from dspy_hbbops.teleprompt.token_estimates import estimate_call_tokens

# Assumed input and output tokens of a peer's request that proposes or rewrites an instruction.
REFLECTION_TOKENS = (1_500, 200)
# MIPROv2 describes the program and the predictor before each proposal, and summarizes the data in batches.
MIPRO_CALLS_PER_PROPOSAL = 3
MIPRO_SUMMARY_BATCH_SIZE = 10
MIPRO_MAX_SUMMARY_CALLS = 11
# It takes about two calls to bootstrap one passing trace.
CALLS_PER_TRACE = 2
# A GEPA step runs a parent and its child on three examples each, and validates about half of the children.
GEPA_MINIBATCH_CALLS = 6
GEPA_ACCEPTANCE_RATE = 0.5


class RunEstimate(NamedTuple):
    """`cost` is in dollars, and NaN if a price is unknown."""

    metric_calls: int = 0
    reflection_calls: int = 0
    test_calls: int = 0
    tokens: float = 0.0
    cost: float = 0.0


@dataclass(frozen=True, repr=False)
class ComparisonPlan:
    """The estimated cost of what a comparison has left to run.

    Attributes:
        table: The fields of `RunEstimate` for each optimizer, summed over the seeds.
    """

    table: pd.DataFrame
    seed_count: int

    @property
    def estimated_tokens(self) -> int:
        return round(self.table["tokens"].sum())

    @property
    def estimated_cost(self) -> float | None:
        """Dollars, or None if a price is unknown."""
        cost = float(self.table["cost"].sum(skipna=False))
        return None if math.isnan(cost) else cost

    def __repr__(self) -> str:
        table = self.table.astype(float)
        table.loc["total"] = table.sum(skipna=False)
        formats = {**dict.fromkeys(table.columns, "{:,.0f}".format), "cost": "${:,.4f}".format}
        return (
            f"Planned cost of the comparison, for {format_count(self.seed_count, 'seed')}. All figures are estimates.\n"
            f"{table.to_string(formatters=formats, na_rep='unknown', index_names=False)}"
        )


def create_comparison_plan(estimates: Iterable[tuple[str, RunEstimate]], seed_count: int) -> ComparisonPlan:
    optimizer_names, rows = zip(*estimates, strict=True)
    table = pd.DataFrame(rows, index=pd.Index(optimizer_names, name="optimizer"))
    return ComparisonPlan(
        table.groupby("optimizer", sort=False).agg(lambda column: column.sum(skipna=False)), seed_count
    )


def estimate_run(setup: SharedSetup, name: str, test_calls: int) -> RunEstimate:
    """Estimate one optimizer's run on one seed, and the test of its program."""
    if name == names.HBBOPS:
        return _estimate_hbbops_run(setup, test_calls)
    models = setup.inputs.models
    metric_calls = 0
    reflection_calls = 0
    demo_count = {names.LABELED_FEW_SHOT: LABELED_DEMO_COUNT, names.NEAREST_NEIGHBORS: NEIGHBOR_COUNT}.get(name, 0)
    demo_caps = {"max_bootstrapped_demos": 0, "max_labeled_demos": demo_count}
    if name == names.MIPRO:
        metric_calls, reflection_calls = _count_mipro_calls(setup)
        demo_caps = {} if setup.is_fixed_pool else setup.mipro_demo_caps
    elif name in (names.GEPA, names.PARALLEL_GEPA):
        metric_calls, reflection_calls = _count_gepa_calls(setup)
    reflection_lm = models.prompt_lm if name == names.MIPRO else models.reflection_lm
    tokens, cost = _sum_estimates(
        *_estimate_program_calls(setup, metric_calls + test_calls, demo_caps),
        TokenEstimate(reflection_lm, reflection_calls, *REFLECTION_TOKENS),
    )
    return RunEstimate(metric_calls, reflection_calls, test_calls, tokens, cost)


def _estimate_hbbops_run(setup: SharedSetup, test_calls: int) -> RunEstimate:
    """With a fixed pool, this includes the calls that build the pool."""
    choices = {"instructions": setup.inputs.instructions, "demo_sets": setup.inputs.demo_sets}
    optimizer = setup.create_optimizer(HBBOPS_RUN_NAME)
    if setup.is_fixed_pool:
        # The journal of an unfinished run belongs to the pool, which is not known here.
        optimizer.settings = dataclasses.replace(optimizer.settings, run_dir=None)
    plan = optimizer.plan(setup.student, **setup.compile_arguments, **choices)
    test_tokens, test_cost = _sum_estimates(*_estimate_program_calls(setup, test_calls, demo_caps={}))
    return RunEstimate(
        metric_calls=plan.max_metric_calls,
        reflection_calls=plan.proposal_calls + plan.reflection_calls,
        test_calls=test_calls,
        tokens=plan.estimated_tokens + test_tokens,
        cost=math.nan if plan.estimated_cost is None else plan.estimated_cost + test_cost,
    )


def _estimate_program_calls(setup: SharedSetup, call_count: int, demo_caps: dict[str, Any]) -> Iterator[TokenEstimate]:
    """Assume the longest prompt that `demo_caps` allow, for each predictor."""
    inputs = dataclasses.replace(
        setup.inputs, settings=dataclasses.replace(setup.inputs.settings, grow=False, **demo_caps)
    )
    for name, predictor in inputs.student.predictors.items():
        tokens = estimate_call_tokens(inputs, name)
        yield TokenEstimate(predictor.lm or inputs.models.default_lm, call_count, tokens.max_input, tokens.output)


def _sum_estimates(*estimates: TokenEstimate) -> tuple[float, float]:
    """Return the tokens, and the dollars or NaN."""
    costs = np.array([estimate.compute_cost() for estimate in estimates], dtype=float)
    return sum(estimate.total_tokens for estimate in estimates), float(costs.sum())


def _count_mipro_calls(setup: SharedSetup) -> tuple[int, int]:
    """Return the metric calls and the calls of the prompt model."""
    inputs = setup.inputs
    if setup.is_fixed_pool:
        return inputs.max_calls, 0
    candidate_count = AUTO_RUN_SETTINGS[setup.preset]["n"]
    predictor_count = len(inputs.predictor_names)
    axis_count = predictor_count if inputs.is_zero_shot else 2 * predictor_count
    trial_count = int(max(2 * axis_count * math.log2(candidate_count), 1.5 * candidate_count))
    trace_count = max(1, setup.mipro_demo_caps["max_bootstrapped_demos"] // 2)
    bootstrap_calls = candidate_count * min(CALLS_PER_TRACE * trace_count, len(setup.trainset))
    instruction_count = candidate_count if inputs.is_zero_shot else candidate_count // 2
    summary_calls = min(1 + math.ceil(len(setup.trainset) / MIPRO_SUMMARY_BATCH_SIZE), MIPRO_MAX_SUMMARY_CALLS)
    return (
        bootstrap_calls + count_mipro_search_calls(trial_count, len(setup.valset)),
        summary_calls + MIPRO_CALLS_PER_PROPOSAL * instruction_count * predictor_count,
    )


def _count_gepa_calls(setup: SharedSetup) -> tuple[int, int]:
    """Return the metric calls and the reflection calls. GEPA exceeds its budget to finish a validation."""
    validation_count = len(setup.valset)
    max_calls = setup.inputs.settings.max_metric_calls
    if max_calls is None:
        optimizer = dspy.GEPA(lambda *_: 0, auto=setup.preset, reflection_lm=setup.inputs.models.reflection_lm)
        candidate_count = AUTO_RUN_SETTINGS[setup.preset]["n"]
        max_calls = optimizer.auto_budget(len(setup.inputs.predictor_names), candidate_count, validation_count)
    step_calls = GEPA_MINIBATCH_CALLS + GEPA_ACCEPTANCE_RATE * validation_count
    return max_calls + validation_count, math.ceil(max_calls / step_calls)
