"""A report as tables. A column that holds a model's estimate has "estimated" in its name."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import pandas as pd

from dspy_hbbops.core.candidate import Axis, AxisKind, Candidate, format_candidate_label
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.text import sanitize_text
from dspy_hbbops.reporting.estimates import Z_SCORE_95
from dspy_hbbops.reporting.formatting import UNKNOWN_DEMOS_FIELD, format_answer, format_choice_label, format_choice_text
from dspy_hbbops.reporting.held_out import classify_change, format_fields, format_prediction
from dspy_hbbops.reporting.levels import group_steps_by_level
from dspy_hbbops.reporting.lineage import Lineage, measure_candidate
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.reporting.token_counts import get_outcomes

MAX_TEXT_LENGTH = 2_000

Sanitizer = Callable[[str], str]


def build_tables(report: RunReport) -> dict[str, pd.DataFrame]:
    secrets = report.get_secrets()
    sanitize = functools.cache(lambda text: sanitize_text(text, secrets, MAX_TEXT_LENGTH))
    return {
        "leaderboard": _build_leaderboard(report, sanitize),
        "lineage": _build_lineage(report, sanitize),
        "effects": _build_effects(report, sanitize),
        "demo_effects": _build_demo_effects(report, sanitize),
        "fidelity_levels": _build_fidelity_levels(report),
        "winner_examples": _build_winner_examples(report, sanitize),
        "test_examples": _build_test_examples(report, sanitize),
        "failures": _build_failures(report, sanitize),
    }


def _build_leaderboard(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    """The winner, then the others by their estimated score."""
    state = report.state
    estimates = report.estimates
    get_text = functools.cache(lambda axis, index: sanitize(format_choice_text(state.space, axis, index)))
    token_column = "tokens_per_call" if estimates.tokens.is_measured else "estimated_tokens_per_call"
    text_columns = _get_axis_columns(report, sanitize)
    dataset_scores = report.dataset_scores.finalists if report.dataset_scores else {}

    def build_row(candidate: Candidate) -> dict[str, Any]:
        outcomes = get_outcomes(state, candidate)
        measured = state.history.get_prefix_mean(candidate)
        return {
            "prompt": format_candidate_label(candidate),
            "role": _format_role(report, candidate),
            "estimated_score": estimates.scores.get(candidate),
            "estimated_deviation": estimates.deviations.get(candidate),
            "measured_mean": measured.mean if measured else math.nan,
            "measured_examples": measured.examples if measured else 0,
            "dataset_score": dataset_scores[candidate].mean if candidate in dataset_scores else math.nan,
            "calls": len(outcomes),
            "training_calls": len(state.training_history.evaluations.get(candidate, ())),
            "failures": sum(outcome.failure is not None for outcome in outcomes),
            token_column: estimates.tokens.means.get(candidate) if report.has_token_counts else math.nan,
            **{column: get_text(axis, candidate[axis.axis_index]) for axis, column in text_columns.items()},
        }

    columns = ["prompt", "role", "estimated_score", "estimated_deviation", "measured_mean", "measured_examples"]
    if dataset_scores:
        columns.append("dataset_score")
    columns += ["calls", "training_calls", "failures", token_column, *text_columns.values()]
    winner = report.winner
    ranked_candidates = sorted(
        report.evaluated_candidates, key=lambda item: (item != winner, -estimates.scores.get(item, -math.inf))
    )
    return pd.DataFrame(list(map(build_row, ranked_candidates)), columns=columns)


def _build_lineage(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    """The winner and its ancestors, then the others by generation."""
    state = report.state
    lineage = Lineage(state)
    evaluated_candidates = report.evaluated_candidates
    ancestors = lineage.list_ancestors(report.winner) if evaluated_candidates else []
    origin_columns = {axis: f"{column}_origin" for axis, column in _get_axis_columns(report, sanitize).items()}

    def build_row(candidate: Candidate) -> list[Any]:
        derivation = lineage.get_derivation(candidate)
        measured = measure_candidate(state, candidate)
        parent_measured = measure_candidate(state, derivation.parents[0]) if derivation.parents else None
        return [
            format_candidate_label(candidate),
            _format_role(report, candidate) or ("ancestor" if candidate in ancestors else ""),
            derivation.operator,
            ", ".join(map(format_candidate_label, derivation.parents)),
            derivation.generation,
            len(derivation.training_indices),
            measured.examples if measured else 0,
            measured.mean if measured else math.nan,
            measured.mean - parent_measured.mean if measured and parent_measured else math.nan,
            *(state.space.get_origin(axis, candidate[axis.axis_index]).operator.value for axis in origin_columns),
        ]

    columns = ["prompt", "role", "operator", "parent", "generation", "failures_shown"]
    columns += ["calls", "measured_mean", "measured_change", *origin_columns.values()]
    by_generation = sorted(evaluated_candidates, key=lambda item: lineage.get_derivation(item).generation)
    return pd.DataFrame(map(build_row, dict.fromkeys([*ancestors, *by_generation])), columns=columns)


def _build_effects(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    space = report.state.space
    rows = [
        (
            sanitize(space.predictors[effect.axis.predictor_index].name),
            effect.axis.kind.value,
            format_choice_label(effect.axis, effect.choice_index),
            effect.mean,
            effect.low,
            effect.high,
            sanitize(format_choice_text(space, effect.axis, effect.choice_index)),
        )
        for effect in report.estimates.effects
    ]
    columns = ["predictor", "kind", "part", "estimated_effect", "estimated_low", "estimated_high", "text"]
    return pd.DataFrame(rows, columns=columns)


def _build_demo_effects(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    """Only the demos of evaluated sets, because the data say nothing about the others."""
    predictors = report.state.space.predictors
    evaluated_sets = {
        (predictor_index, indices.demo_set_index)
        for candidate in report.evaluated_candidates
        for predictor_index, indices in enumerate(candidate.prompt_indices)
    }
    set_counts = Counter(
        (predictor_index, demo.text)
        for predictor_index, demo_set_index in evaluated_sets
        for demo in predictors[predictor_index].demo_sets[demo_set_index]
        if UNKNOWN_DEMOS_FIELD not in demo.fields
    )
    winner_demos = {
        (predictor_index, demo.text)
        for predictor_index, indices in enumerate(report.winner.prompt_indices)
        for demo in predictors[predictor_index].demo_sets[indices.demo_set_index]
    }
    rows = [
        (
            sanitize(predictors[effect.predictor_index].name),
            effect.mean,
            effect.mean - Z_SCORE_95 * effect.deviation,
            effect.mean + Z_SCORE_95 * effect.deviation,
            set_counts[demo_key],
            demo_key in winner_demos,
            sanitize(effect.demo_text),
        )
        for effect in report.estimates.demo_effects
        if (demo_key := (effect.predictor_index, effect.demo_text)) in set_counts
    ]
    columns = ["predictor", "estimated_effect", "estimated_low", "estimated_high", "demo_sets", "in_winner", "text"]
    return pd.DataFrame(rows, columns=columns)


def _build_fidelity_levels(report: RunReport) -> pd.DataFrame:
    """From the highest level down, so that the finalists come first."""
    rows = [
        (level, format_candidate_label(step.candidate), step.mean, is_promoted, step.metric_calls)
        for level, entries in reversed(group_steps_by_level(report.state.steps).items())
        for step, is_promoted in entries
    ]
    return pd.DataFrame(rows, columns=["examples", "prompt", "measured_mean", "promoted", "metric_calls"])


def _build_winner_examples(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    """Worst first, beside the original's outcome on the same example where there is one."""
    evaluations = report.state.history.evaluations
    original = report.state.space.original
    original_outcomes = evaluations.get(original, {}) if original else {}
    rows = []
    for index, outcome in sorted(evaluations.get(report.winner, {}).items()):
        original_outcome = original_outcomes.get(index, Outcome())
        description = sanitize(report.example_descriptions.get(index, f"(validation example {index})"))
        answer = sanitize(format_answer(outcome))
        original_answer = sanitize(format_answer(original_outcome))
        rows.append((description, outcome.score, answer, original_outcome.score, original_answer))
    table = pd.DataFrame(rows, columns=["example", "score", "answer", "original_score", "original_answer"])
    table = table.astype({"score": float, "original_score": float})
    return table.sort_values("score", kind="stable", na_position="first", ignore_index=True)


def _build_test_examples(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    """The broken examples, then the fixed ones, then the rest."""
    rows = [
        (
            sanitize(example.description),
            sanitize(format_fields(example.labels)),
            sanitize(format_prediction(example, example.original)),
            example.original.score,
            sanitize(format_prediction(example, example.winner)),
            example.winner.score,
            classify_change(example).value,
        )
        for example in sorted(report.test_examples, key=classify_change)
    ]
    columns = ["example", "expected", "original_prediction", "original_score", "winner_prediction", "winner_score"]
    return pd.DataFrame(rows, columns=[*columns, "change"]).astype({"original_score": float, "winner_score": float})


def _build_failures(report: RunReport, sanitize: Sanitizer) -> pd.DataFrame:
    rows = [
        (count, failure.kind, sanitize(failure.reason), sanitize(failure.message), sanitize(failure.example))
        for count, failure in report.failures
    ]
    return pd.DataFrame(rows, columns=["count", "kind", "reason", "message", "example"])


def _get_axis_columns(report: RunReport, sanitize: Sanitizer) -> dict[Axis, str]:
    predictors = report.state.space.predictors
    columns = {}
    for axis in report.state.space.axes:
        prefix = f"{sanitize(predictors[axis.predictor_index].name)} " if len(predictors) > 1 else ""
        columns[axis] = prefix + ("instruction" if axis.kind is AxisKind.INSTRUCTION else "demos")
    return columns


def _format_role(report: RunReport, candidate: Candidate) -> str:
    return ", ".join(role for role, holder in report.roles.items() if holder == candidate)
