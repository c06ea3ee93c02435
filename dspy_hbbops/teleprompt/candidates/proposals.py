"""Instructions for the first pool, which the prompt model writes with DSPy's proposer before any failure is known."""

import random
from typing import Any, NamedTuple

import dspy
import numpy as np
from dspy.propose.dataset_summary_generator import DatasetDescriptor
from dspy.propose.grounded_proposer import TIPS, generate_instruction_class

from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.prompt import format_demo
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.generation import (
    call_predictor,
    generate_instruction,
    get_reply_config,
    preserve_random_state,
)
from dspy_hbbops.teleprompt.candidates.instruction_filter import InstructionFilter
from dspy_hbbops.teleprompt.candidates.request_text import (
    escape_delimiters,
    format_pipeline,
    format_requirements,
)
from dspy_hbbops.teleprompt.datasets import SplitData
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.field_text import format_fields
from dspy_hbbops.teleprompt.inputs import CompileInputs

EXAMPLES_DESCRIBED = 8
DEMOS_SHOWN = 3
MAX_VALUE_CHARACTERS = 1_000
PROPOSAL_TEMPERATURE = 1.0
# The plainest tips come first, because a small pool gets only those.
TIP_ORDER = ("description", "simple", "persona", "creative", "none", "high_stakes")


class Proposal(NamedTuple):
    """`shown_indices` are the training examples in the request or behind its data description."""

    job: Job
    shown_indices: list[int]


def list_showable_indices(data: SplitData) -> list[int]:
    """Return the training examples that are not also validation examples, as they can be with an explicit valset."""
    validation_keys = set(data.datasets.validation_keys or ())
    return [index for index in range(data.training_count) if data.get_training_key(index) not in validation_keys]


def list_described_indices(inputs: CompileInputs) -> list[int]:
    """A growing search learns about the data from failures, so it does not wait or pay for a description."""
    if not inputs.proposal_predictor_names or inputs.rewrite_predictor_names:
        return []
    return list_showable_indices(inputs.data)[:EXAMPLES_DESCRIBED]


def count_proposal_calls(inputs: CompileInputs) -> int:
    description_count = 1 if list_described_indices(inputs) else 0
    return description_count + len(inputs.proposal_predictor_names) * (inputs.sizes.instructions - 1)


class Proposer:
    """Creates the prompt model's jobs."""

    def __init__(self, inputs: CompileInputs, evaluator: ProgramEvaluator) -> None:
        self._inputs = inputs
        self._evaluator = evaluator
        self._showable_indices = set(list_showable_indices(inputs.data))
        self._described_indices = list_described_indices(inputs)
        self._config = get_reply_config(inputs, inputs.models.prompt_lm)

    def create_description_jobs(self) -> list[Job]:
        """Return one job or none. DSPy's own data summary takes up to eleven calls, one after another."""
        examples = map(self._inputs.data.get_training_example, self._described_indices)
        rows = "\n".join(repr(self._format_fields(example)) for example in examples)
        if not rows:
            return []
        arguments = (describe_data, escape_delimiters(rows), self._config)
        return [Job(JobKey(JobKind.PROPOSAL, "", "data"), self._evaluator.generate_text, arguments)]

    def create_proposals(
        self, name: str, bank: DemoBank, description: str, instruction_filter: InstructionFilter
    ) -> list[Proposal]:
        inputs = self._inputs
        seed = inputs.settings.seed
        predictor_index = inputs.predictor_names.index(name)
        original_instruction, _ = inputs.student.original_prompts[predictor_index]
        context = "\n".join(filter(None, [description, format_pipeline(inputs.student.predictors, name)]))
        requirements = format_requirements(
            original_instruction, instruction_filter.max_tokens, instruction_filter.required_text
        )
        is_constrained = instruction_filter.required_text or inputs.settings.max_prompt_tokens is not None
        rng = np.random.default_rng([seed, 4, predictor_index])
        proposals = []
        for index in range(inputs.sizes.instructions - 1):
            max_traces = DEMOS_SHOWN if index % 2 else 0
            refs = bank.draw_demos(max_traces, DEMOS_SHOWN, rng) or bank.draw_demos(DEMOS_SHOWN, 0, rng)
            refs = [ref for ref in refs if ref.training_index in self._showable_indices]
            demos = "\n\n".join(format_demo(self._format_fields(bank.demos[ref])) for ref in refs)
            tip = TIPS[TIP_ORDER[index % len(TIP_ORDER)]]
            fields = {
                "dataset_description": escape_delimiters(context),
                "task_demos": escape_delimiters(demos) or "No task demos provided.",
                "basic_instruction": original_instruction,
                "tip": f"{tip}\n{requirements}".strip() if is_constrained else tip,
            }
            # The rollout id keeps DSPy's cache from giving every seed the same proposals.
            rollout_id = random.Random(f"{seed}:{name}:{index}").randrange(10**9)
            config = {"temperature": PROPOSAL_TEMPERATURE, "rollout_id": rollout_id, **self._config}
            key = JobKey(JobKind.PROPOSAL, str(predictor_index), str(index))
            job = Job(key, self._evaluator.generate_text, (propose_instruction, fields, config))
            shown_indices = sorted({*self._described_indices, *(ref.training_index for ref in refs)})
            proposals.append(Proposal(job, shown_indices))
        return proposals

    def _format_fields(self, example: dspy.Example) -> dict[str, str]:
        return format_fields(example, self._inputs.models.secrets, MAX_VALUE_CHARACTERS)


def describe_data(rows: str, config: dict[str, Any]) -> str:
    with preserve_random_state():
        predictor = dspy.Predict(DatasetDescriptor)
    return call_predictor(predictor, {"examples": rows}, config).observations


def propose_instruction(fields: dict[str, str], config: dict[str, Any]) -> str:
    """Make one call of GroundedProposer's generator, without the fields that are empty."""
    with preserve_random_state():
        predictor = generate_instruction_class(
            use_dataset_summary=bool(fields["dataset_description"]),
            program_aware=False,
            use_instruct_history=False,
            use_tip=bool(fields["tip"]),
        )
    return generate_instruction(predictor, {name: fields[name] for name in predictor.signature.input_fields}, config)
