"""A report as rows of text."""

import shlex
from collections import Counter
from collections.abc import Collection

from dspy_hbbops.core.candidate import format_candidate_label
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.core.secrets import get_environment_secrets
from dspy_hbbops.core.statistics import Interval
from dspy_hbbops.core.text import format_single_line, sanitize_text
from dspy_hbbops.reporting.formatting import format_count, format_demo_count, format_score
from dspy_hbbops.reporting.held_out import Change, classify_change
from dspy_hbbops.reporting.lineage import list_rewrites
from dspy_hbbops.reporting.run_report import RunReport

MIN_RELIABLE_EXAMPLES = 30
MIN_CLEAR_GAIN_PROBABILITY = 0.95
MAX_INSTRUCTION_LENGTH = 140
MAX_MESSAGE_LENGTH = 200
HEADING_WIDTH = 12

# A heading and a text. An empty heading continues the previous row.
Row = tuple[str, str]


def format_usage(usage: Usage) -> str:
    price = "price unknown" if usage.known_cost is None else f"${usage.cost:,.4f}"
    cached = f" ({usage.cached_tokens:,} from the provider's prompt cache)" if usage.cached_tokens else ""
    return f"{usage.lm_calls:,} paid LM calls, {usage.tokens:,} tokens{cached}, {price}"


def format_summary(report: RunReport) -> str:
    return format_rows([*build_summary_rows(report), *_build_location_rows(report)], report.secrets)


def format_rows(rows: list[Row], secrets: Collection[str] = ()) -> str:
    text = "\n".join(f"{heading:<{HEADING_WIDTH}}{content}" for heading, content in rows)
    return sanitize_text(text, get_environment_secrets().union(secrets))


def build_summary_rows(report: RunReport) -> list[Row]:
    """Pass the rows to `format_rows` with `report.secrets`."""
    sections = {
        "Winner": _describe_winner(report),
        "Validation": _describe_validation(report),
        "Test": _describe_test(report),
        "Tokens": _describe_input_tokens(report),
        "Retrieval": _describe_retrieval(report),
        "Spent": _describe_spending(report),
        "Ended": [report.stop_reason],
    }
    rows = [("" if index else heading, line) for heading, lines in sections.items() for index, line in enumerate(lines)]
    secrets = report.get_secrets()
    for count, failure in report.failures:
        rows.append(("Failures", f"{count:,} x {failure.reason} ({failure.kind}), such as on {failure.example}:"))
        rows.append(("", format_single_line(failure.message, secrets, MAX_MESSAGE_LENGTH)))
    return rows + [("Note", note) for note in report.notes]


def _describe_winner(report: RunReport) -> list[str]:
    space = report.state.space
    name = format_candidate_label(report.winner)
    if report.kept_original:
        name = "the original prompt; the evidence favors no other" if report.state.choice else "the original prompt"
    elif rewrites := list_rewrites(space, report.winner):
        name += f", after {format_count(len(rewrites), 'rewrite')}"
    lines = [f"{name} ({len(report.evaluated_candidates):,} of {space.size:,} prompts tried)"]
    secrets = report.get_secrets()
    for choices, indices in zip(space.predictors, report.winner.prompt_indices, strict=True):
        prefix = f"{choices.name}: " if len(space.predictors) > 1 else ""
        instruction = choices.instructions[indices.instruction_index]
        excerpt = format_single_line(instruction, secrets, MAX_INSTRUCTION_LENGTH)
        lines.append(f'{prefix}"{excerpt}" with {format_demo_count(choices, indices.demo_set_index)}')
    return lines


def _describe_validation(report: RunReport) -> list[str]:
    measured = report.measured
    if measured is None:
        return ["not measured: the run ended before the winner was scored on validation examples"]
    lines = [f"{format_score(measured.mean)} on {measured.examples:,} examples, biased upward by selection"]
    if (pair := report.against_original) and not report.kept_original:
        winner, original = pair
        scores = f"winner {format_score(winner.mean)}, original {format_score(original.mean)}"
        lines.append(f"{scores} on the {winner.examples:,} that both were scored on")
    if report.dataset_scores and (dataset_score := report.dataset_score):
        name = report.dataset_scores.name
        lines.append(f"{name} {format_score(dataset_score.mean)} on {dataset_score.examples:,} examples")
    probability = report.state.choice and report.state.choice.gain_probability
    if probability and probability < MIN_CLEAR_GAIN_PROBABILITY and report.test is None:
        lines.append(f"no clear gain: the model gives the winner a {probability:.0%} chance of being better")
    if measured.examples < MIN_RELIABLE_EXAMPLES:
        lines.append("too few examples to trust this score: it shows little about new data")
    return lines


def _describe_test(report: RunReport) -> list[str]:
    test = report.test
    if test is None:
        return []
    prefix = f"{report.dataset_scores.name}: " if report.dataset_scores else ""
    sample = f"on {test.examples:,} held-out examples"
    if report.kept_original:
        return [f"{prefix}{format_score(test.winner)} {sample}, before and after"]
    lines = [
        f"{prefix}original {format_score(test.original)}, winner {format_score(test.winner)} {sample}",
        f"{_format_difference(test.difference)}: {test.verdict}",
    ]
    if counts := Counter(map(classify_change, report.test_examples)):
        lines.append(f"{format_count(counts[Change.FIXED], 'example')} fixed, {counts[Change.BROKEN]:,} broken")
    return lines


def _describe_input_tokens(report: RunReport) -> list[str]:
    tokens = report.input_tokens
    if tokens is None:
        return []
    counts = f"{tokens.winner:,.0f}"
    if tokens.original is not None and not report.kept_original:
        counts = f"original {tokens.original:,.0f}, winner {counts}"
    source = "" if tokens.is_measured else ", estimated from the prompt's length"
    return [f"{counts} input tokens a call{source}"]


def _describe_retrieval(report: RunReport) -> list[str]:
    retrieval = report.retrieval
    if retrieval is None:
        return []
    comparison = retrieval.comparison
    demos = f"{format_count(retrieval.demo_count, 'demo')} retrieved for each input"
    fixed_score = f"{format_score(comparison.original)} with fixed demos,"
    tokens = "" if retrieval.input_tokens is None else f", at {retrieval.input_tokens:,.0f} input tokens a call"
    if any(prompt.retrieval_count for prompt in report.prompts.values()):
        verdict = "the winner retrieves its demos"
    elif retrieval.is_better:
        verdict = "clearly better; result.retrieval_program holds it"
    else:
        verdict = "not clearly better"
    return [
        f"{format_score(comparison.winner)} with {demos}, {fixed_score} on {comparison.examples:,} validation examples",
        f"{_format_difference(comparison.difference)}{tokens}: {verdict}",
    ]


def _describe_spending(report: RunReport) -> list[str]:
    calls = f"{report.metric_calls:,} metric calls"
    if report.test_calls:
        calls += f" and {report.test_calls:,} for the test"
    if report.reflection_calls:
        calls += f", {format_count(report.reflection_calls, 'reflection call')}"
    if report.seconds:
        calls += f" in {report.seconds:,.1f} s"
    return [calls, format_usage(report.usage)] if report.usage.lm_calls else [calls]


def _format_difference(difference: Interval) -> str:
    low = format_score(difference.low, signed=True)
    high = format_score(difference.high, signed=True)
    return f"{format_score(difference.mean, signed=True)} (95% interval {low} to {high})"


def _build_location_rows(report: RunReport) -> list[Row]:
    rows = [("Journal", str(report.run_dir))] if report.run_dir else []
    uri = report.mlflow_uri
    if not report.mlflow_run_id or not uri:
        return rows
    if uri.startswith("databricks"):
        return [*rows, ("MLflow", f"run {report.mlflow_run_id}, under Experiments in your Databricks workspace")]
    page = f"/#/runs/{report.mlflow_run_id}"
    if uri.startswith("http"):
        return [*rows, ("MLflow", f"open {uri.rstrip('/')}{page}")]
    command = f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
    return [*rows, ("MLflow", f"run `{command}`"), ("", f"and open http://127.0.0.1:5000{page}")]
