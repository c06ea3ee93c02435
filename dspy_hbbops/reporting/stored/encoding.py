"""The journal's `report` row: what a report holds besides the calls, as redacted JSON data."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dspy_hbbops.core.candidate import Axis, Candidate
from dspy_hbbops.core.errors import JournalError
from dspy_hbbops.core.events import RungScored, Step
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Failure, Outcome, Usage
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.search_state import Choice, SearchState, StopReason
from dspy_hbbops.core.secrets import redact_credentials
from dspy_hbbops.core.space import Addition, PredictorChoices, SearchSpace
from dspy_hbbops.core.statistics import Interval, PairedComparison
from dspy_hbbops.core.text import map_strings, replace_media
from dspy_hbbops.reporting.run_report import DatasetScores, HeldOutExample, RetrievalMeasurement, RunReport

# Raise it only for a change that an earlier release would misread. A new key needs none.
REPORT_VERSION = 1
# These fields of `RunReport` are JSON values already.
PLAIN_FIELDS = (
    "method",
    "run_name",
    "metric_calls",
    "reflection_calls",
    "test_calls",
    "seconds",
    "notes",
    "mlflow_run_id",
    "mlflow_uri",
)


def encode_report(report: RunReport) -> dict[str, Any]:
    state = report.state
    secrets = report.get_secrets()
    dataset_scores = report.dataset_scores
    texts = {
        **{name: getattr(report, name) for name in PLAIN_FIELDS},
        "space": _encode_space(state.space),
        "example_descriptions": report.example_descriptions,
        "training_descriptions": report.training_descriptions,
        "test_examples": [
            [example.description, example.labels, _encode_outcome(example.original), _encode_outcome(example.winner)]
            for example in report.test_examples
        ],
        # The journal's keys do not say which candidate these outcomes belong to.
        "retrieval_evaluations": [
            [candidate, index, _encode_outcome(outcome)]
            for candidate, outcomes in state.history.evaluations.items()
            if has_retrieval(state.space, candidate)
            for index, outcome in outcomes.items()
        ],
    }
    return {
        "version": REPORT_VERSION,
        **map_strings(texts, lambda text: redact_credentials(replace_media(text), secrets)),
        "n_examples": state.n_examples,
        "choice": state.choice and _list_values(state.choice),
        "stop_reason": [state.stop_reason.name, state.stop_detail],
        "rungs": list(map(_encode_rung, state.rungs)),
        "usage": report.usage,
        "test": report.test and dataclasses.asdict(report.test),
        "retrieval": report.retrieval and dataclasses.asdict(report.retrieval),
        "dataset_metric": dataset_scores and dataset_scores.name,
        "dataset_scores": [
            [candidate, *_list_values(measurement)]
            for candidate, measurement in (dataset_scores.finalists.items() if dataset_scores else ())
        ],
    }


def decode_report(stored: Mapping[str, Any]) -> RunReport:
    """Return the report without what the journal's calls hold: the histories and the other failures."""
    if stored["version"] != REPORT_VERSION:
        raise JournalError(
            f"The run's report has version {stored['version']}, and this release reads version {REPORT_VERSION}. "
            "Upgrade dspy-hbbops."
        )
    reason_name, stop_detail = stored["stop_reason"]
    rungs = [_decode_rung(*rung) for rung in stored["rungs"]]
    state = SearchState(
        space=_decode_space(stored["space"]),
        n_examples=stored["n_examples"],
        steps=[step for rung in rungs for step in rung.steps],
        rungs=rungs,
        choice=stored["choice"] and Choice(*stored["choice"]),
        stop_reason=StopReason[reason_name],
        stop_detail=stop_detail,
    )
    for candidate, index, outcome in stored["retrieval_evaluations"]:
        state.history.add_outcome(Candidate(candidate), index, _decode_outcome(*outcome))
    finalists = {Candidate(candidate): Measurement(*values) for candidate, *values in stored["dataset_scores"]}
    return RunReport(
        state=state,
        **{name: stored[name] for name in PLAIN_FIELDS},
        usage=Usage(*stored["usage"]),
        example_descriptions=_decode_index_keys(stored["example_descriptions"], str),
        training_descriptions=_decode_index_keys(stored["training_descriptions"], str),
        test=stored["test"] and _decode_comparison(stored["test"]),
        test_examples=[
            HeldOutExample(description, labels, _decode_outcome(*original), _decode_outcome(*winner))
            for description, labels, original, winner in stored["test_examples"]
        ],
        retrieval=stored["retrieval"] and _decode_retrieval(stored["retrieval"]),
        dataset_scores=DatasetScores(stored["dataset_metric"], finalists) if stored["dataset_metric"] else None,
    )


def to_plain_report(report: RunReport) -> RunReport:
    """Return a copy whose demos hold only texts and numbers, so that unpickling it needs none of the user's classes."""
    space = _decode_space(_encode_space(report.state.space))
    return dataclasses.replace(report, state=dataclasses.replace(report.state, space=space))


def has_retrieval(space: SearchSpace, candidate: Candidate) -> bool:
    pairs = zip(space.predictors, candidate.prompt_indices, strict=True)
    return any(indices.demo_set_index in choices.retrieval_counts for choices, indices in pairs)


def _encode_space(space: SearchSpace) -> dict[str, Any]:
    return {
        "predictors": list(map(_encode_choices, space.predictors)),
        "allowed": space.allowed,
        "original": space.original,
        "additions": [[axis.axis_index, choice_index] for axis, choice_index in space.additions],
    }


def _decode_space(stored: Mapping[str, Any]) -> SearchSpace:
    return SearchSpace(
        predictors=list(map(_decode_choices, stored["predictors"])),
        allowed=stored["allowed"],
        original=stored["original"],
        additions=[Addition(Axis.from_index(axis_index), index) for axis_index, index in stored["additions"]],
    )


def _encode_choices(choices: PredictorChoices) -> dict[str, Any]:
    """Sets share their demos, so each demo is stored once."""
    demo_indices: dict[Demo, int] = {}
    demo_sets = [[demo_indices.setdefault(demo, len(demo_indices)) for demo in demos] for demos in choices.demo_sets]
    return {
        "name": choices.name,
        "instructions": choices.instructions,
        "demos": [[_encode_fields(demo.fields), demo.training_index, demo.is_trace] for demo in demo_indices],
        "demo_sets": demo_sets,
        "instruction_origins": {index: _list_values(origin) for index, origin in choices.instruction_origins.items()},
        "demo_set_origins": {index: _list_values(origin) for index, origin in choices.demo_set_origins.items()},
        "retrieval_counts": choices.retrieval_counts,
    }


def _decode_choices(stored: Mapping[str, Any]) -> PredictorChoices:
    demos = [Demo(fields, training_index=index, is_trace=is_trace) for fields, index, is_trace in stored["demos"]]
    return PredictorChoices(
        name=stored["name"],
        instructions=stored["instructions"],
        demo_sets=[[demos[index] for index in indices] for indices in stored["demo_sets"]],
        instruction_origins=_decode_index_keys(stored["instruction_origins"], lambda item: decode_origin(*item)),
        demo_set_origins=_decode_index_keys(stored["demo_set_origins"], lambda item: decode_origin(*item)),
        retrieval_counts=_decode_index_keys(stored["retrieval_counts"], int),
    )


def _encode_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Store any other value as the text that `Demo.text` shows for it."""
    return {name: value if type(value) in (bool, int, float) else f"{value}" for name, value in fields.items()}


def decode_origin(operator: str, parent: list[int] | None, training_indices: list[int]) -> Origin:
    return Origin(Operator(operator), None if parent is None else Candidate(parent), tuple(training_indices))


def _encode_outcome(outcome: Outcome) -> list[Any]:
    return [outcome.score, outcome.failure, outcome.usage, outcome.detail]


def _decode_outcome(score: float | None, failure: list[Any] | None, usage: list[Any], detail: Any) -> Outcome:
    return Outcome(score, Failure(*failure) if failure else None, Usage(*usage), detail)


def _encode_rung(rung: RungScored) -> list[Any]:
    measured = rung.measured and _list_values(rung.measured)
    return [list(map(_list_values, rung.steps)), rung.metric_calls, rung.leader, measured, rung.estimate]


def _decode_rung(
    steps: list[Any], metric_calls: int, leader: list[int], measured: list[Any] | None, estimate: float | None
) -> RungScored:
    return RungScored(
        steps=tuple(Step(Candidate(candidate), *values) for candidate, *values in steps),
        metric_calls=metric_calls,
        leader=Candidate(leader),
        measured=Measurement(*measured) if measured else None,
        estimate=estimate,
    )


def _decode_comparison(stored: Mapping[str, Any]) -> PairedComparison:
    return PairedComparison(**{**stored, "difference": Interval(**stored["difference"])})


def _decode_retrieval(stored: Mapping[str, Any]) -> RetrievalMeasurement:
    return RetrievalMeasurement(**{**stored, "comparison": _decode_comparison(stored["comparison"])})


def _decode_index_keys(stored: Mapping[str, Any], decode_value: Callable[[Any], Any]) -> dict[int, Any]:
    return {int(index): decode_value(value) for index, value in stored.items()}


def _list_values(instance: Any) -> list[Any]:
    """`dataclasses.astuple` would make a deep copy, which is slow."""
    return list(vars(instance).values())
