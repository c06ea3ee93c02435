"""The report of a format 1 journal, which holds scores, answers and proposed instructions, but no user's text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.search_state import Choice, SearchState, StopReason
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.formatting import UNKNOWN_DEMOS_FIELD
from dspy_hbbops.reporting.run_report import HeldOutExample, RunReport
from dspy_hbbops.storage.format_1 import infer_finished_search
from dspy_hbbops.storage.metadata import RunMetadata

MISSING_DATA_NOTE = (
    "this journal is from release 0.1.0, which stored no examples, no prompts that you provided, no progress curve and "
    "no elapsed time; resume the run once to add its texts"
)


def read_format_1_report(metadata: RunMetadata, is_compile: bool) -> RunReport:
    """Return the report without its histories and totals, with a placeholder for each text that is not stored."""
    calls = metadata.journal.calls
    evaluation_keys = [key for key in calls if key.kind is JobKind.EVALUATION]
    candidates = [key.candidate for key in {key.subject: key for key in evaluation_keys}.values()]
    space = _read_space(metadata, candidates or [Candidate((0, 0))])
    if is_compile:
        space.original = Candidate(0 for _ in space.shape)
    example_count = 1 + max((key.example_index for key in evaluation_keys), default=0)
    leader = metadata.leader
    state = SearchState(space, example_count, choice=Choice(leader) if leader else None)
    state.stop_reason = StopReason.INTERRUPTED
    method = str((metadata.identity or {}).get("method", ""))
    if method.startswith("sha256:"):
        method = "a method object"
    segment = metadata.segment
    if segment and (search := infer_finished_search(metadata, segment.limits, example_count, method == "pooled")):
        state.stop_reason = search.stop_reason
    report = RunReport(state, method, notes=[MISSING_DATA_NOTE], has_prompt_texts=False)
    return _add_test_outcomes(report, calls)


def create_placeholder_demo(training_index: int, is_trace: bool, outputs: Mapping[str, Any]) -> Demo:
    fields = {"source": f"(training example {training_index}, whose text is not stored)", **outputs}
    return Demo(fields, training_index=training_index, is_trace=is_trace)


def _read_space(metadata: RunMetadata, candidates: list[Candidate]) -> SearchSpace:
    predictor_count = len(candidates[0].prompt_indices)
    pool = metadata.pool or {f"predictor {index + 1}": {} for index in range(predictor_count)}
    predictors = []
    for predictor_index, (name, stored) in enumerate(pool.items()):
        instructions = [_format_missing_instruction(0), *stored.get("instructions", [])]
        demo_sets = [_create_missing_demo_set(0), *_read_demo_sets(metadata, name, stored.get("demo_sets", []))]
        choices = PredictorChoices(
            name=name,
            instructions=instructions,
            demo_sets=list(demo_sets),
            instruction_origins=dict.fromkeys(range(1, len(instructions)), Origin(Operator.PROPOSED)),
            demo_set_origins=dict.fromkeys(range(1, len(demo_sets)), Origin(Operator.SAMPLED)),
        )
        for candidate in candidates:
            indices = candidate.prompt_indices[predictor_index]
            instruction_range = range(len(choices.instructions), indices.instruction_index + 1)
            choices.instructions += map(_format_missing_instruction, instruction_range)
            demo_set_range = range(len(choices.demo_sets), indices.demo_set_index + 1)
            choices.demo_sets += map(_create_missing_demo_set, demo_set_range)
        predictors.append(choices)
    return SearchSpace(predictors)


def _read_demo_sets(metadata: RunMetadata, predictor_name: str, stored_sets: list[Any]) -> list[list[Demo]]:
    def read_demo(training_index: int, is_trace: bool) -> Demo:
        bootstrap = metadata.journal.calls.get(JobKey.for_bootstrap(training_index), Outcome())
        trace = bootstrap.detail["demos"].get(predictor_name, {}) if is_trace and bootstrap.detail else {}
        return create_placeholder_demo(training_index, is_trace, trace.get("values", {}))

    return [[read_demo(*reference) for reference in references] for references in stored_sets]


def _format_missing_instruction(index: int) -> str:
    return f"(instruction {index}, whose text is not stored)"


def _create_missing_demo_set(index: int) -> list[Demo]:
    return [Demo({UNKNOWN_DEMOS_FIELD: f"demo set {index}"})]


def _add_test_outcomes(report: RunReport, calls: Mapping[JobKey, Outcome]) -> RunReport:
    original = report.state.space.original
    if original is None:
        return report
    original_label = format_candidate_label(original)
    winner_label = format_candidate_label(report.winner)
    examples = [
        HeldOutExample(f"(test example {key.item}, whose text is not stored)", {}, original_outcome, outcome)
        for key, outcome in calls.items()
        if key.kind is JobKind.TEST and key.subject == winner_label
        if (original_outcome := calls.get(key._replace(subject=original_label)))
    ]
    if not examples:
        return report
    floor = min(0.0, *(outcome.score or 0.0 for outcome in calls.values()))
    test = PairedComparison.from_scores(
        winner=[floor if example.winner.score is None else example.winner.score for example in examples],
        original=[floor if example.original.score is None else example.original.score for example in examples],
    )
    test_calls = len(examples) * len({original_label, winner_label})
    return dataclasses.replace(report, test=test, test_calls=test_calls, test_examples=examples)
