"""The report's rewrites and confusion matrices."""

import html
from collections import Counter
from collections.abc import Collection, Iterable

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.text import format_single_line, sanitize_text
from dspy_hbbops.reporting.formatting import format_answer, format_choice_label, format_count, format_score
from dspy_hbbops.reporting.held_out import count_confusions, find_class_fields
from dspy_hbbops.reporting.html_elements import render_table
from dspy_hbbops.reporting.lineage import Rewrite, find_shown_outcome, list_rewrites, measure_rewrite
from dspy_hbbops.reporting.prompt_diff import compare_sentences
from dspy_hbbops.reporting.run_report import RunReport

MAX_FAILURE_TEXT_LENGTH = 400
MAX_MATRIX_CLASSES = 20
MAX_UNEXPECTED_LABELS = 4
MAX_MATRIX_LABEL_LENGTH = 30
OTHER_LABEL = "(other)"
DIFF_TAGS = {"+": "ins", "-": "del", " ": "span"}

# The count of each pair of an expected and a predicted label.
Confusions = Counter[tuple[str, str]]


def render_rewrites(report: RunReport) -> str:
    """Render each rewrite that led to the winner: its diff, the failures that it was shown and its measured change."""
    rewrites = list_rewrites(report.state.space, report.winner)
    if not rewrites:
        return "<p>No instruction of the winner is a rewrite.</p>"
    secrets = report.get_secrets()
    parts = ["<p>The search selects each prompt's examples, so a measured change is noisy and can be biased.</p>"]
    for number, rewrite in enumerate(rewrites, start=1):
        heading = sanitize_text(f"Rewrite {number}: {_name_rewrite(report, rewrite)}", secrets)
        diff = _render_diff(report, rewrite, secrets)
        failures = _render_shown_failures(report, rewrite, secrets)
        parts.append(f"<h3>{html.escape(heading)}</h3><p>{html.escape(_describe_change(report, rewrite))}</p>")
        parts.append(f'<div class="columns">{diff}<div>{failures}</div></div>')
    return "".join(parts)


def render_confusion_matrices(report: RunReport) -> str:
    examples = report.test_examples
    secrets = report.get_secrets()
    outcomes_by_role = {"Winner": [example.winner for example in examples]}
    if not report.kept_original:
        outcomes_by_role = {"Original": [example.original for example in examples], **outcomes_by_role}
    parts = []
    for field_name in find_class_fields(examples):
        confusions = {role: count_confusions(examples, row, field_name) for role, row in outcomes_by_role.items()}
        row_labels, column_labels = _select_labels(sum(confusions.values(), Confusions()))
        heading = f"Confusion matrix of {sanitize_text(field_name, secrets)}: expected (rows) and predicted (columns)"
        class_count = len({example.labels[field_name] for example in examples})
        if class_count > len(row_labels):
            heading += f", for the {len(row_labels)} of {class_count:,} classes with the most errors"
        matrices = [
            f"<div>{_render_matrix(role, counts, row_labels, column_labels, secrets)}</div>"
            for role, counts in confusions.items()
        ]
        parts.append(f'<h3>{html.escape(heading)}</h3><div class="columns compact">{"".join(matrices)}</div>')
    return "".join(parts)


def _name_rewrite(report: RunReport, rewrite: Rewrite) -> str:
    predictors = report.state.space.predictors
    prefix = f"{predictors[rewrite.axis.predictor_index].name}, " if len(predictors) > 1 else ""
    old_label = format_choice_label(rewrite.axis, rewrite.parent_instruction_index)
    return f"{prefix}{old_label} to {format_choice_label(rewrite.axis, rewrite.instruction_index)}"


def _describe_change(report: RunReport, rewrite: Rewrite) -> str:
    def describe_mean(candidate: Candidate, measured: Measurement) -> str:
        sample = format_count(measured.examples, "example")
        return f"{format_candidate_label(candidate)} scored {format_score(measured.mean)} on {sample}"

    sentences = ["The two instructions were never scored with the same demos."]
    if change := measure_rewrite(report.state, rewrite):
        difference = format_score(change.after_mean.mean - change.before_mean.mean, signed=True)
        before = describe_mean(change.before, change.before_mean)
        sentences = [f"Measured change {difference}: {before}, and {describe_mean(change.after, change.after_mean)}."]
    effects = {effect.choice_index: effect.mean for effect in report.estimates.effects if effect.axis == rewrite.axis}
    if effects.keys() >= {rewrite.instruction_index, rewrite.parent_instruction_index}:
        estimate = effects[rewrite.instruction_index] - effects[rewrite.parent_instruction_index]
        sentences.append(f"Estimated from all evaluations: {format_score(estimate, signed=True)}.")
    return " ".join(sentences)


def _render_diff(report: RunReport, rewrite: Rewrite, secrets: Collection[str]) -> str:
    instructions = report.state.space.predictors[rewrite.axis.predictor_index].instructions
    old_text = sanitize_text(instructions[rewrite.parent_instruction_index], secrets)
    new_text = sanitize_text(instructions[rewrite.instruction_index], secrets)
    lines = [
        f"<{DIFF_TAGS[sign]}>{sign} {html.escape(sentence)}</{DIFF_TAGS[sign]}>"
        for sign, sentence in compare_sentences(old_text, new_text)
    ]
    return f"<pre>{''.join(lines)}</pre>"


def _render_shown_failures(report: RunReport, rewrite: Rewrite, secrets: Collection[str]) -> str:
    rows = []
    for index in rewrite.training_indices:
        outcome = find_shown_outcome(report.state, rewrite.parent, index) or Outcome()
        feedback = outcome.detail.get("feedback") if isinstance(outcome.detail, dict) else None
        description = report.training_descriptions.get(index, f"(training example {index})")
        texts = (description, format_answer(outcome), feedback or "")
        rows.append([outcome.score, *(sanitize_text(text, secrets, MAX_FAILURE_TEXT_LENGTH) for text in texts)])
    return render_table(["score", "failure that the rewrite was shown", "answer", "feedback"], rows, "wrapped")


def _select_labels(confusions: Confusions) -> tuple[list[str], list[str]]:
    """Return the labels of the rows and of the columns. The columns end with the commonest other predictions."""
    error_counts: Counter[str] = Counter()
    for (expected, predicted), count in confusions.items():
        error_counts[expected] += 0 if expected == predicted else count
    row_labels = sorted(label for label, _ in error_counts.most_common(MAX_MATRIX_CLASSES))
    other_counts: Counter[str] = Counter()
    for (expected, predicted), count in confusions.items():
        if expected in row_labels and predicted not in row_labels:
            other_counts[predicted] += count
    column_labels = row_labels + [label for label, _ in other_counts.most_common(MAX_UNEXPECTED_LABELS)]
    if len(other_counts) > MAX_UNEXPECTED_LABELS:
        column_labels.append(OTHER_LABEL)
    return row_labels, column_labels


def _render_matrix(
    title: str, confusions: Confusions, row_labels: list[str], column_labels: list[str], secrets: Collection[str]
) -> str:
    def format_label(label: str) -> str:
        return html.escape(format_single_line(label, secrets, MAX_MATRIX_LABEL_LENGTH))

    counts = Confusions()
    for (expected, predicted), count in confusions.items():
        counts[expected, predicted if predicted in column_labels else OTHER_LABEL] += count
    header = "".join(f'<th><div class="label">{format_label(label)}</div></th>' for label in column_labels)
    rows = [
        f"<tr><th>{format_label(label)}</th>{''.join(_render_counts(counts, label, column_labels))}</tr>"
        for label in row_labels
    ]
    return f'<table class="matrix"><tr><th>{title}</th>{header}</tr>{"".join(rows)}</table>'


def _render_counts(counts: Confusions, expected: str, column_labels: list[str]) -> Iterable[str]:
    """Shade each count by its fraction of the row: green if correct, and orange otherwise."""
    row_total = sum(counts[expected, predicted] for predicted in column_labels)
    for predicted in column_labels:
        count = counts[expected, predicted]
        color = "0 158 115" if predicted == expected else "230 97 0"
        yield f'<td style="background: rgb({color} / {0.6 * count / row_total:.2f})">{count or ""}</td>'
