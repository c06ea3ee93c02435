"""Turning a search's rewrite requests into reflection jobs, and their outcomes into instructions."""

import math
from collections import Counter
from collections.abc import Mapping

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidates import reflection
from dspy_hbbops.teleprompt.candidates.blame import FailedExample, find_suspects, select_target
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.generation import get_reply_config
from dspy_hbbops.teleprompt.candidates.instruction_filter import (
    DiscardReason,
    InstructionFilter,
    format_discard_note,
    get_failure_reason,
)
from dspy_hbbops.teleprompt.candidates.request_text import (
    format_pipeline,
    format_requirements,
)
from dspy_hbbops.teleprompt.candidates.token_limits import CONTEXT_FRACTION, RESERVED_TOKENS
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.field_text import format_fields
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.prompt_tokens import get_context_window

MAX_LISTED_LABELS = 100


class Rewriter:
    """Its results depend only on the state and the journal, so a replayed search gets the same ones."""

    def __init__(
        self,
        inputs: CompileInputs,
        state: SearchState,
        evaluator: ProgramEvaluator,
        banks: Mapping[str, DemoBank],
        filters: Mapping[str, InstructionFilter],
    ) -> None:
        self._inputs = inputs
        self._state = state
        self._evaluator = evaluator
        self._banks = banks
        self._filters = filters

    def create_job(self, key: JobKey, request: RewriteRequest) -> Job:
        inputs = self._inputs
        predictors = inputs.student.predictors
        sequence_number = int(key.item.partition("-")[0])
        failures = self._list_failures(request)
        suspects = {failure.training_index: find_suspects(failure, inputs.predictor_names) for failure in failures}
        name = select_target(list(suspects.values()), inputs.rewrite_predictor_names, sequence_number)
        failures = [failure for failure in failures if name in suspects[failure.training_index]] or failures

        instruction = self._state.space.get_prompts(request.parent)[name].instruction
        instruction_filter = self._filters[name]
        requirements = format_requirements(instruction, instruction_filter.max_tokens, instruction_filter.required_text)
        output_names = {field for predictor in predictors.values() for field in predictor.signature.output_fields}
        labels = self._list_labels(name)
        lm = inputs.models.reflection_lm
        max_tokens = reflection.MAX_REQUEST_TOKENS + instruction_filter.max_tokens
        if window := get_context_window(lm):
            reply_tokens = min(instruction_filter.max_tokens, window // 4)
            max_tokens = min(max_tokens, int(CONTEXT_FRACTION * window) - RESERVED_TOKENS - reply_tokens)
        sampling_config = reflection.get_sampling_config(lm, f"{inputs.settings.seed}:{key.encode()}")
        reflection_request = reflection.ReflectionRequest(
            predictor_name=name,
            instruction=instruction,
            task=reflection.describe_task(predictors[name].signature, format_pipeline(predictors, name), labels),
            failures={
                failure.training_index: reflection.describe_failure(failure, name, output_names) for failure in failures
            },
            request=reflection.format_request(sequence_number, bool(labels), requirements),
            max_tokens=max_tokens,
            config=sampling_config | get_reply_config(inputs, lm),
        )
        return Job(key, self._evaluator.generate_text, (reflection.rewrite_instruction, reflection_request))

    def add_rewrite(self, request: RewriteRequest, outcome: Outcome) -> Candidate | None:
        if outcome.failure is not None:
            return None
        space = self._state.space
        name = outcome.detail["predictor"]
        shown_indices = tuple(outcome.detail["shown"])
        predictor_index = self._inputs.predictor_names.index(name)
        instruction = self._filters[name].review(
            outcome.detail["instruction"], shown_indices, space.predictors[predictor_index].instructions
        )
        if isinstance(instruction, DiscardReason):
            return None
        origin = Origin(Operator.REWRITTEN, request.parent, shown_indices)
        instruction_index = space.add_instruction(predictor_index, instruction, origin)
        return request.parent.replace_instruction(predictor_index, instruction_index)

    def get_notes(self, calls: Mapping[JobKey, Outcome]) -> list[str]:
        """Review the journal's rewrites again, so that a reopened run reports the same counts."""
        known_instructions = {
            choices.name: [
                instruction
                for index, instruction in enumerate(choices.instructions)
                if index not in choices.instruction_origins
                or choices.instruction_origins[index].operator is not Operator.REWRITTEN
            ]
            for choices in self._state.space.predictors
        }
        outcomes = [calls[key] for key in sorted(calls) if key.kind is JobKind.REWRITE]
        reason_counts: Counter[DiscardReason] = Counter()
        for outcome in outcomes:
            if outcome.failure is not None:
                reason_counts[get_failure_reason(outcome.failure)] += 1
                continue
            name = outcome.detail["predictor"]
            instruction = self._filters[name].review(
                outcome.detail["instruction"], outcome.detail["shown"], known_instructions[name]
            )
            if isinstance(instruction, DiscardReason):
                reason_counts[instruction] += 1
            else:
                known_instructions[name].append(instruction)
        return [format_discard_note("rewrites", len(outcomes), reason_counts)] if reason_counts else []

    def _list_failures(self, request: RewriteRequest) -> list[FailedExample]:
        evaluations = self._state.training_history.evaluations
        instruction_indices = _get_instruction_indices(request.parent)
        relatives = [
            candidate for candidate in evaluations if _get_instruction_indices(candidate) == instruction_indices
        ]
        # The parent's own outcome comes first, and wins a tie.
        rows = [evaluations[candidate] for candidate in sorted(relatives, key=request.parent.__ne__)]
        secrets = self._inputs.models.secrets
        failures = []
        for index in request.training_indices:
            if outcomes := [row[index] for row in rows if index in row]:
                # The worst outcome, because the example may be a failure only with another candidate's demos.
                outcome = min(outcomes, key=lambda option: -math.inf if option.score is None else option.score)
                example = self._inputs.data.get_training_example(index)
                labels = {name: value for name, value in example.labels().items() if value is not None}
                input_texts = format_fields(example.inputs(), secrets)
                failures.append(FailedExample(index, input_texts, format_fields(labels, secrets), outcome))
        return failures

    def _list_labels(self, name: str) -> dict[str, list[str]]:
        bank = self._banks[name]
        if bank.label_field is None:
            return {}
        demos = (bank.demos[ref] for ref in bank.labeled_refs)
        labels = sorted({str(demo[bank.label_field]) for demo in demos if bank.label_field in demo})
        return {bank.label_field: labels} if 1 < len(labels) <= MAX_LISTED_LABELS else {}


def _get_instruction_indices(candidate: Candidate) -> list[int]:
    return [indices.instruction_index for indices in candidate.prompt_indices]
