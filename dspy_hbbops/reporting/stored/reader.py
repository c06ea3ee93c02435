"""Rebuilding a run's report from its journal alone."""

import dataclasses
import functools
from pathlib import Path

from dspy_hbbops.core.candidate import Axis, Candidate
from dspy_hbbops.core.errors import JournalError
from dspy_hbbops.core.history import History
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.core.outcome import NO_USAGE, Usage
from dspy_hbbops.core.search_state import SearchState, StopReason
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.reporting.levels import deduplicate_steps
from dspy_hbbops.reporting.run_report import RunReport, list_other_failures
from dspy_hbbops.reporting.stored.encoding import decode_origin, decode_report, has_retrieval
from dspy_hbbops.reporting.stored.format_1 import create_placeholder_demo, read_format_1_report
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata

SEARCH_ENTRY_POINTS = ("compile", "select_prompt")
NO_WINNER_NOTE = "the run ended before it stored a winner, so the first prompt is shown; resume the run to get one"


def load_report(run_directory: str | Path) -> RunReport:
    journal = Journal(run_directory, read_only=True)
    metadata = RunMetadata(journal)
    entry_point = (metadata.identity or {}).get("entry point")
    if entry_point not in SEARCH_ENTRY_POINTS:
        raise JournalError(
            f"Expected the run_dir of compile or select_prompt, but the journal in {journal.directory} was written by "
            f"{entry_point or 'a run that never started'}."
        )
    stored = metadata.report
    if stored is None:
        report = _add_totals(read_format_1_report(metadata, is_compile=entry_point == "compile"), metadata)
    elif stored["final_call_count"] == len(journal.calls):
        report = decode_report(stored)
    else:
        report = _add_totals(decode_report(stored), metadata)
        _advance_checkpoint(report.state, metadata)
    state = report.state
    _restore_histories(state, journal)
    steps = deduplicate_steps([*(metadata.steps or ()), *state.steps])
    state.steps = [step for step in steps if _is_in_space(state.space, step.candidate)]
    notes = list(report.notes)
    if state.choice is None and not report.is_finished:
        notes.append(NO_WINNER_NOTE)
    other_failures = list_other_failures(journal.calls)
    return dataclasses.replace(report, run_dir=journal.directory, notes=notes, other_failures=other_failures)


def _add_totals(report: RunReport, metadata: RunMetadata) -> RunReport:
    calls = metadata.journal.calls
    usages = [metadata.failed_usage or NO_USAGE, *(outcome.usage for outcome in calls.values())]
    return dataclasses.replace(
        report,
        metric_calls=sum(key.kind.is_budgeted for key in calls),
        reflection_calls=sum(key.kind is JobKind.REWRITE for key in calls),
        usage=Usage(*map(sum, zip(*usages, strict=True))),
        mlflow_run_id=metadata.mlflow_run_id,
    )


def _advance_checkpoint(state: SearchState, metadata: RunMetadata) -> None:
    """Add to the pool what the run added after its last checkpoint."""
    space = state.space
    state.stop_reason = StopReason.INTERRUPTED
    state.stop_detail = ", or still running: this is the last checkpoint"
    # The indices of a retrieval candidate are not journaled, and a later addition may have taken them.
    is_retrieval_winner = has_retrieval(space, state.winner)
    state.history = History()
    known_demos = {
        (predictor_index, demo.training_index, demo.is_trace): demo
        for predictor_index, choices in enumerate(space.predictors)
        for demos in choices.demo_sets
        for demo in demos
    }
    space.remove_additions()
    for addition in metadata.get_additions():
        predictor_index = Axis.from_index(addition.axis_index).predictor_index
        origin = decode_origin(addition.operator, addition.parent, addition.training_indices)
        if isinstance(addition.content, str):
            space.add_instruction(predictor_index, addition.content, origin)
            continue
        demos = [
            known_demos.get((predictor_index, index, bool(trace))) or create_placeholder_demo(index, bool(trace), {})
            for index, trace in addition.content
        ]
        space.add_demo_set(predictor_index, demos, origin)
    if is_retrieval_winner or not _is_in_space(space, state.winner):
        state.choice = None


def _restore_histories(state: SearchState, journal: Journal) -> None:
    histories = {JobKind.EVALUATION: state.history, JobKind.TRAINING: state.training_history}
    is_in_space = functools.cache(functools.partial(_is_in_space, state.space))
    for key, outcome in journal.calls.items():
        if key.kind in histories and is_in_space(candidate := key.candidate):
            histories[key.kind].add_outcome(candidate, key.example_index, outcome)
    example_counts = (1 + max(outcomes) for outcomes in state.history.evaluations.values())
    state.n_examples = max([state.n_examples, *example_counts])


def _is_in_space(space: SearchSpace, candidate: Candidate) -> bool:
    return all(index < size for index, size in zip(candidate, space.shape, strict=True))
