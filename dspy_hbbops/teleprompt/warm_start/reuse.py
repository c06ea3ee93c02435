"""Putting an earlier run's prompts and still valid scores into a new run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dspy
import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank, DemoRef
from dspy_hbbops.teleprompt.candidates.token_limits import compute_token_limits
from dspy_hbbops.teleprompt.constraints import add_required_text
from dspy_hbbops.teleprompt.identity import get_scoring_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.prompt_tokens import estimate_prompt_tokens, estimate_text_tokens
from dspy_hbbops.teleprompt.split import Split
from dspy_hbbops.teleprompt.stored_run import read_stored_run
from dspy_hbbops.teleprompt.traces import decode_demo
from dspy_hbbops.teleprompt.warm_start.export import (
    ExportedDemo,
    ExportedPredictor,
    RunExport,
    compute_short_digest,
    infer_export,
    shorten_digest,
)


@dataclass
class ReusedWork:
    """`traces` holds the stored form of each reused trace, for this run's own export."""

    candidates: list[Candidate] = field(default_factory=list)
    evaluations: list[tuple[Candidate, int, Outcome]] = field(default_factory=list)
    traces: dict[Demo, dict[str, Any]] = field(default_factory=dict)


def read_warm_start(inputs: CompileInputs) -> RunExport | None:
    """Return what `warm_start` offers. A resumed run uses its own copy, so the earlier run may be gone by then."""
    settings = inputs.settings
    if settings.warm_start is None:
        return None
    if (
        settings.run_dir
        and Path(settings.warm_start).expanduser().resolve() == Path(settings.run_dir).expanduser().resolve()
    ):
        raise InputError(f"warm_start and run_dir are both {str(settings.run_dir)!r}. Choose a new run_dir.")
    own_run = read_stored_run(settings.run_dir)
    if own_run is not None and own_run.warm_start_import is not None:
        return RunExport.model_validate(own_run.warm_start_import)
    earlier_run = read_stored_run(settings.warm_start)
    if earlier_run is None:
        raise InputError(f"warm_start={str(settings.warm_start)!r} holds no run. Pass an earlier compile's run_dir.")
    stored_export = earlier_run.warm_start_export
    train_keys = inputs.data.datasets.train_keys
    export = infer_export(earlier_run, train_keys) if stored_export is None else RunExport.model_validate(stored_export)
    if export is None:
        raise InputError(f"warm_start={str(settings.warm_start)!r} holds no compile that reached its search.")
    earlier_names = list(export.prompts[0].predictors)
    if earlier_names != inputs.predictor_names:
        raise InputError(
            f"The run in warm_start has the predictors {earlier_names}, and the student has {inputs.predictor_names}."
        )
    return export


def create_warm_split(inputs: CompileInputs, export: RunExport) -> Split:
    """Keep the earlier training examples for training, and the earlier scored examples for validation."""
    data = inputs.data
    train_keys = list(map(shorten_digest, data.datasets.train_keys))
    validation_keys = list(map(shorten_digest, data.datasets.validation_keys or data.datasets.train_keys))
    earlier_training_keys = set(export.training_keys)
    earlier_ranks = {key: rank for rank, key in enumerate(export.validation_keys)}
    training_rows = data.split.demos
    validation_rows = data.split.validation
    if data.datasets.valset is None and training_rows:
        rows = [*training_rows, *validation_rows]
        unscored_rows = {train_keys[row]: row for row in rows if train_keys[row] not in earlier_ranks}
        ordered_rows = sorted(unscored_rows.values(), key=lambda row: train_keys[row] not in earlier_training_keys)
        retained_count = len(earlier_training_keys & unscored_rows.keys())
        training_rows = ordered_rows[: min(max(len(training_rows), retained_count), len(set(train_keys)) - 1)]
        training_keys = {train_keys[row] for row in training_rows}
        validation_rows = [row for row in rows if train_keys[row] not in training_keys]
    # Scored examples keep their order, so that an earlier prefix stays near the front. The others are spread among
    # them in the proportion of the two, up to one in two, so that a prefix also represents the new data.
    scored_rows = [row for row in validation_rows if validation_keys[row] in earlier_ranks]
    scored_rows.sort(key=lambda row: earlier_ranks[validation_keys[row]])
    other_rows = [row for row in validation_rows if validation_keys[row] not in earlier_ranks]
    spacing = max(1.0, len(scored_rows) / max(1, len(other_rows)))
    positions = np.concatenate([np.arange(len(scored_rows)), spacing * (np.arange(len(other_rows)) + 0.5)])
    all_rows = [*scored_rows, *other_rows]
    return Split(training_rows, [all_rows[index] for index in np.argsort(positions, kind="stable")])


class PromptImporter:
    """Extends a first pool. `banks` are by predictor name."""

    def __init__(self, inputs: CompileInputs, space: SearchSpace, banks: Mapping[str, DemoBank]) -> None:
        data = inputs.data
        self._inputs = inputs
        self._space = space
        self._banks = banks
        self._limits = {name: compute_token_limits(inputs, name) for name in inputs.predictor_names}
        self._training_indices = {
            shorten_digest(data.get_training_key(index)): index for index in range(data.training_count)
        }
        self._validation_keys = {
            shorten_digest(data.get_validation_key(index)) for index in range(data.validation_count)
        }
        self._work = ReusedWork()

    def import_prompts(self, export: RunExport) -> ReusedWork:
        inputs = self._inputs
        are_scores_valid = export.scoring_identity == json.loads(json.dumps(get_scoring_identity(inputs)))
        example_indices = range(inputs.n_examples if are_scores_valid else 0)
        digests = [compute_short_digest(inputs.data.get_validation_example(index)) for index in example_indices]
        for prompt in export.prompts:
            pairs = [(choices, prompt.predictors[choices.name]) for choices in self._space.predictors]
            candidate = Candidate.from_prompt_indices(
                (self._import_instruction(*pair), self._import_demo_set(*pair)) for pair in pairs
            )
            if candidate in self._work.candidates:
                continue
            self._work.candidates.append(candidate)
            parts = zip(pairs, candidate.prompt_indices, strict=True)
            if all(_is_unchanged(*pair, *indices) for pair, indices in parts):
                self._import_outcomes(candidate, prompt.outcomes, digests)
        return self._work

    def _import_outcomes(
        self, candidate: Candidate, outcomes: dict[str, tuple[float, Any]], digests: list[str]
    ) -> None:
        needs_prediction = self._inputs.settings.dataset_metric is not None
        for example_index, digest in enumerate(digests):
            if digest in outcomes:
                score, detail = outcomes[digest]
                if isinstance(detail, dict) or not needs_prediction:
                    self._work.evaluations.append((candidate, example_index, Outcome(score, detail=detail)))

    def _import_instruction(self, choices: PredictorChoices, exported: ExportedPredictor) -> int:
        """Return the instruction's index, or the original's if it cannot be used."""
        if exported.instruction is None or self._validation_keys.intersection(exported.shown_keys):
            return 0
        instruction = add_required_text(exported.instruction, self._inputs.required_texts.get(choices.name))
        if instruction not in choices.instructions:
            fits = estimate_text_tokens(instruction) <= self._limits[choices.name].instruction
            if choices.name in self._inputs.instructions or not fits:
                return 0
            shown_indices = tuple(
                self._training_indices[key] for key in exported.shown_keys if key in self._training_indices
            )
            choices.instruction_origins[len(choices.instructions)] = Origin(Operator.WARM_START, None, shown_indices)
            choices.instructions.append(instruction)
        return choices.instructions.index(instruction)

    def _import_demo_set(self, choices: PredictorChoices, exported: ExportedPredictor) -> int:
        """Return the set's index, or the original's if it cannot be used."""
        inputs = self._inputs
        if exported.demos is None:
            return 0
        known_digests = [list(map(compute_short_digest, texts)) for texts in choices.demo_texts]
        if (digests := [demo.text_digest for demo in exported.demos]) in known_digests:
            return known_digests.index(digests)  # type: ignore[arg-type]
        if choices.name not in inputs.demo_predictor_names:
            return 0
        demos = [demo for item in exported.demos if (demo := self._import_demo(choices.name, item))]
        demos = demos[: max(inputs.max_traces, inputs.max_labeled)]
        signature = inputs.student.predictors[choices.name].signature
        while estimate_prompt_tokens(signature, "", [demo.fields for demo in demos]) > self._limits[choices.name].demos:
            demos.pop()
        if (texts := [demo.text for demo in demos]) in choices.demo_texts:
            return choices.demo_texts.index(texts)
        choices.demo_set_origins[len(choices.demo_sets)] = Origin(Operator.WARM_START)
        choices.demo_sets.append(demos)
        return len(choices.demo_sets) - 1

    def _import_demo(self, predictor_name: str, exported: ExportedDemo) -> Demo | None:
        training_index = self._training_indices.get(exported.key)
        if training_index is None:
            return None
        if exported.trace is None or not self._inputs.max_traces:
            bank = self._banks[predictor_name]
            reference = DemoRef(training_index, is_trace=False)
            return bank.get_demo(reference) if reference in bank.demos and self._inputs.max_labeled else None
        data = self._inputs.data
        signature = self._inputs.student.predictors[predictor_name].signature
        fields: dspy.Example = decode_demo(exported.trace, signature, data.get_training_example(training_index))
        # It has no training index because this run's demo bank does not hold it.
        demo = Demo(fields, data.get_training_key(training_index), is_trace=True)
        self._work.traces[demo] = exported.trace
        return demo


def _is_unchanged(
    choices: PredictorChoices, exported: ExportedPredictor, instruction_index: int, demo_set_index: int
) -> bool:
    if exported.instruction is not None and choices.instructions[instruction_index] != exported.instruction:
        return False
    digests = [compute_short_digest(demo.text) for demo in choices.demo_sets[demo_set_index]]
    return exported.demos is None or digests == [demo.text_digest for demo in exported.demos]
