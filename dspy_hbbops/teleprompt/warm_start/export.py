"""The record of a run's best prompts and scores, in which examples are named by content instead of by index."""

from collections.abc import Mapping
from typing import Any

import pydantic

from dspy_hbbops.core.candidate import Axis, Candidate
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Demo, Operator
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.secrets import redact_text
from dspy_hbbops.core.space import PredictorChoices
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.teleprompt.identity import get_scoring_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs

MAX_EXPORTED_PROMPTS = 4
SHORT_DIGEST_LENGTH = 16


class ExportedDemo(pydantic.BaseModel):
    """`trace` is a bootstrap call's stored demo, or None for a labeled example."""

    key: str
    text_digest: str | None = None
    trace: dict[str, Any] | None = None


class ExportedPredictor(pydantic.BaseModel):
    """None stands for the student's own instruction or demos. `shown_keys` went into writing the instruction."""

    instruction: str | None
    demos: list[ExportedDemo] | None
    shown_keys: list[str] = []


class ExportedPrompt(pydantic.BaseModel):
    """`outcomes` holds a score and a detail by the digest of a validation example."""

    predictors: dict[str, ExportedPredictor]
    outcomes: dict[str, tuple[float, Any]] = {}


class RunExport(pydantic.BaseModel):
    """`prompts` are best first. The scores are valid under `scoring_identity`."""

    scoring_identity: dict[str, Any] | None
    training_keys: list[str]
    validation_keys: list[str]
    prompts: list[ExportedPrompt]


def shorten_digest(digest: str) -> str:
    return digest[-SHORT_DIGEST_LENGTH:]


def compute_short_digest(value: Any) -> str:
    return shorten_digest(compute_digest(value))


class RunExporter:
    """`imported_traces` holds the stored form of the traces that this run took from an earlier one."""

    def __init__(
        self,
        inputs: CompileInputs,
        state: SearchState,
        calls: Mapping[JobKey, Outcome],
        imported_traces: Mapping[Demo, dict[str, Any]],
    ) -> None:
        self._inputs = inputs
        self._state = state
        self._calls = calls
        self._imported_traces = imported_traces

    def export_run(self) -> RunExport:
        state = self._state
        data = self._inputs.data
        evaluations = state.history.evaluations
        ranking = sorted(evaluations, key=lambda item: (item != state.winner, -len(evaluations[item])))
        candidates = dict.fromkeys([*ranking[:MAX_EXPORTED_PROMPTS], *filter(None, [state.space.original])])
        scored_indices = sorted({index for candidate in candidates for index in evaluations.get(candidate, ())})
        digests = {index: compute_short_digest(data.get_validation_example(index)) for index in scored_indices}
        return RunExport(
            scoring_identity=get_scoring_identity(self._inputs),
            training_keys=[shorten_digest(data.get_training_key(index)) for index in range(data.training_count)],
            validation_keys=[shorten_digest(data.get_validation_key(index)) for index in scored_indices],
            prompts=[self._export_prompt(candidate, digests) for candidate in candidates],
        )

    def _export_prompt(self, candidate: Candidate, digests: Mapping[int, str]) -> ExportedPrompt:
        space = self._state.space
        instructions_only = Candidate.from_prompt_indices(
            (item.instruction_index, 0) for item in candidate.prompt_indices
        )
        shown_indices = sorted(space.get_shown_examples(instructions_only))
        predictors = {}
        for choices, (instruction_index, demo_set_index) in zip(
            space.predictors, candidate.prompt_indices, strict=True
        ):
            instruction = redact_text(choices.instructions[instruction_index], self._inputs.models.secrets)
            demos = [self._export_demo(choices, demo) for demo in choices.demo_sets[demo_set_index]]
            predictors[choices.name] = ExportedPredictor(
                instruction=instruction if instruction_index else None,
                demos=demos if demo_set_index else None,
                shown_keys=[shorten_digest(self._inputs.data.get_training_key(index)) for index in shown_indices],
            )
        outcomes = self._state.history.evaluations.get(candidate, {})
        return ExportedPrompt(
            predictors=predictors,
            outcomes={
                digests[index]: (item.score, item.detail) for index, item in outcomes.items() if item.score is not None
            },
        )

    def _export_demo(self, choices: PredictorChoices, demo: Demo) -> ExportedDemo:
        trace = self._imported_traces.get(demo)
        if demo.is_trace and demo.training_index is not None:
            trace = self._calls[JobKey.for_bootstrap(demo.training_index)].detail["demos"][choices.name]
        return ExportedDemo(
            key=shorten_digest(demo.source_key or ""), text_digest=compute_short_digest(demo.text), trace=trace
        )


def infer_export(metadata: RunMetadata, train_keys: list[str]) -> RunExport | None:
    """Return the leader of a run that stored no export, such as a format 1 run, or None if it has none.

    Such a run names examples only by row, so the new trainset is assumed to begin with the old one. If it does not,
    other rows become the demos. No score is reused.
    """
    leader = metadata.leader
    pool = metadata.pool
    split = metadata.split
    if leader is None or pool is None or split is None:
        return None
    training_keys = [shorten_digest(train_keys[row]) if row < len(train_keys) else "" for row in split[0]]
    additions = metadata.get_additions()
    predictors = {}
    for predictor_index, (name, indices) in enumerate(zip(pool, leader.prompt_indices, strict=True)):
        instructions = [None, *pool[name]["instructions"]]
        demo_sets = [None, *pool[name]["demo_sets"]]
        for addition in additions:
            if Axis.from_index(addition.axis_index).predictor_index == predictor_index:
                (instructions if addition.operator == Operator.REWRITTEN else demo_sets).append(addition.content)
        # An index past these lists belongs to a choice that the user provided, which the journal does not hold.
        instruction = instructions[indices.instruction_index] if indices.instruction_index < len(instructions) else None
        references = demo_sets[indices.demo_set_index] if indices.demo_set_index < len(demo_sets) else None
        demos = None if references is None else [ExportedDemo(key=training_keys[index]) for index, _ in references]
        predictors[name] = ExportedPredictor(instruction=instruction, demos=demos)
    prompts = [ExportedPrompt(predictors=predictors)]
    return RunExport(scoring_identity=None, training_keys=training_keys, validation_keys=[], prompts=prompts)
