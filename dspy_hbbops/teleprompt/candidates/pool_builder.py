"""Building the first pool: the preflight check, then bootstrapping and proposing side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import PhaseStarted
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.teleprompt.candidates.bootstrapping import (
    FIRST_BATCH_SIZE,
    create_bootstrap_jobs,
    get_bootstrap_count,
    select_passing_traces,
)
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank, DemoRef
from dspy_hbbops.teleprompt.candidates.factory import ProgramCandidateFactory
from dspy_hbbops.teleprompt.candidates.instruction_filter import (
    DiscardReason,
    InstructionFilter,
    format_discard_note,
    get_failure_reason,
)
from dspy_hbbops.teleprompt.candidates.preflight import PREFLIGHT_EVALUATIONS, run_preflight_check
from dspy_hbbops.teleprompt.candidates.proposals import Proposal, Proposer
from dspy_hbbops.teleprompt.candidates.rewriter import Rewriter
from dspy_hbbops.teleprompt.candidates.sampling import sample_first_sets
from dspy_hbbops.teleprompt.candidates.token_limits import compute_token_limits
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.stored_run import is_format_1_run


class FirstPool(NamedTuple):
    """`banks` are by predictor name. `candidate_factory` is None unless the pool grows."""

    space: SearchSpace
    notes: list[str]
    banks: dict[str, DemoBank]
    candidate_factory: ProgramCandidateFactory | None


class StoredChoices(NamedTuple):
    """What was generated for one predictor, as the journal stores it. Format 1 has only the first two fields.

    Attributes:
        instructions: The proposals that passed the filter.
        demo_sets: Each set as pairs of a training index and whether the demo is a trace.
        shown: For each instruction, the training examples that its writer was shown.
        discards: The `DiscardReason` of each other proposal.
        traces: The training examples whose traces passed.
    """

    instructions: list[str]
    demo_sets: list[list[DemoRef]]
    shown: list[list[int]] | None = None
    discards: Sequence[str] = ()
    traces: list[int] | None = None


def create_original_space(inputs: CompileInputs) -> SearchSpace:
    """Return a space that holds only the student's own prompt."""
    predictors = [
        PredictorChoices(name, [instruction], _wrap_provided_demos(inputs, [demos]))
        for name, (instruction, demos) in zip(inputs.predictor_names, inputs.student.original_prompts, strict=True)
    ]
    return SearchSpace(predictors, original=Candidate.from_prompt_indices((0, 0) for _ in predictors))


def create_instruction_filter(inputs: CompileInputs, name: str) -> InstructionFilter:
    return InstructionFilter(
        signature=inputs.student.predictors[name].signature,
        examples=list(map(inputs.data.get_training_example, range(inputs.data.training_count))),
        max_tokens=compute_token_limits(inputs, name).instruction,
        required_text=inputs.required_texts.get(name, ""),
    )


def _wrap_provided_demos(inputs: CompileInputs, demo_sets: Sequence[Sequence[Any]]) -> list[Sequence[Demo]]:
    # Sets share their demos, so each key is computed once.
    distinct_fields = {id(fields): fields for demo_set in demo_sets for fields in demo_set}
    demos = {key: Demo(fields, inputs.data.compute_demo_key(fields)) for key, fields in distinct_fields.items()}
    return [[demos[id(fields)] for fields in demo_set] for demo_set in demo_sets]


class PoolBuilder:
    """The pool is stored as soon as it is complete, so a resumed run keeps it whatever its budget.

    `teacher`, `proposer` and `reflector` run on the teacher's LM, the prompt model and the reflection LM.
    """

    def __init__(
        self,
        inputs: CompileInputs,
        dispatcher: JobDispatcher,
        teacher: ProgramEvaluator,
        proposer: ProgramEvaluator,
        reflector: ProgramEvaluator | None = None,
        state: SearchState | None = None,
    ) -> None:
        self._inputs = inputs
        self._dispatcher = dispatcher
        self._teacher = teacher
        self._proposer = Proposer(inputs, proposer)
        self._reflector = reflector
        self._state = state
        self._metadata = RunMetadata(dispatcher.journal)
        self._examples = list(map(inputs.data.get_training_example, range(inputs.data.training_count)))
        self._limits = {name: compute_token_limits(inputs, name) for name in inputs.predictor_names}
        generating_names = {*inputs.proposal_predictor_names, *inputs.rewrite_predictor_names}
        self._filters = {name: create_instruction_filter(inputs, name) for name in generating_names}

    def build_pool(self, baseline_jobs: Sequence[Job]) -> FirstPool:
        """`baseline_jobs` score the original. They serve as the preflight check, and keep the workers busy."""
        if (stored_pool := self._metadata.pool) is None:
            stored_pool = {name: stored._asdict() for name, stored in self._generate_choices(baseline_jobs).items()}
            self._metadata.pool = stored_pool
        stored_choices = {name: StoredChoices(**stored) for name, stored in stored_pool.items()}
        banks = self._create_banks(self._read_traces(next(iter(stored_choices.values())).traces))
        space = create_original_space(self._inputs)
        for choices in space.predictors:
            self._add_choices(choices, stored_choices[choices.name], banks[choices.name])
        return FirstPool(space, self._get_notes(stored_choices), banks, self._create_factory(banks))

    def _generate_choices(self, baseline_jobs: Sequence[Job]) -> dict[str, StoredChoices]:
        inputs = self._inputs
        dispatcher = self._dispatcher
        threshold = inputs.settings.metric_threshold
        dispatcher.emit(PhaseStarted("bootstrap"))
        bootstrap_jobs, baseline_scores = self._run_first_jobs(baseline_jobs)
        first_outcomes = dispatcher.run_jobs(bootstrap_jobs[:FIRST_BATCH_SIZE])
        first_traces = select_passing_traces(first_outcomes, threshold, baseline_scores)
        bootstrap_jobs = bootstrap_jobs[: get_bootstrap_count(inputs.max_traces, len(first_traces))]
        proposals = self._start_proposals(first_traces, background_jobs=[*bootstrap_jobs, *baseline_jobs])
        traces = select_passing_traces(dispatcher.run_jobs(bootstrap_jobs), threshold, baseline_scores)

        rng = np.random.default_rng([inputs.settings.seed, 2])
        is_format_1 = is_format_1_run(self._metadata)
        choices = {}
        for name, bank in self._create_banks(traces).items():
            demo_sets = sample_first_sets(inputs, name, bank, self._limits[name].demos, is_format_1, rng)
            reviewed = self._review_proposals(name, proposals.get(name, []))
            choices[name] = reviewed._replace(demo_sets=demo_sets, traces=list(traces))
        return choices

    def _run_first_jobs(self, baseline_jobs: Sequence[Job]) -> tuple[list[Job], list[float]]:
        """Run the preflight check, and return the bootstrap jobs and the original's first scores."""
        inputs = self._inputs
        dispatcher = self._dispatcher
        preflight_jobs = baseline_jobs[:PREFLIGHT_EVALUATIONS]
        bootstrap_jobs = self._create_bootstrap_jobs(inputs.max_bootstrap_calls)
        first_batch = bootstrap_jobs[:FIRST_BATCH_SIZE]
        if inputs.settings.max_cost is not None:
            dispatcher.run_jobs(baseline_jobs[:1])  # If its price is unknown, finding that out costs only one call.
        dispatcher.submit([*preflight_jobs, *first_batch])
        has_score = dispatcher.wait_for_any_score(preflight_jobs)
        if has_score and (not first_batch or dispatcher.wait_for_any_score(first_batch)):
            # The check can no longer fail, so later jobs need not wait for it.
            dispatcher.submit([*self._proposer.create_description_jobs(), *baseline_jobs])
        elif not first_batch and inputs.demo_predictor_names and inputs.is_demo_count_searched:
            # Bootstrapping was skipped, but only a run with demos can tell a weak original from a broken program.
            first_batch = self._create_bootstrap_jobs(min(len(preflight_jobs), len(self._examples)))
        has_teacher = inputs.teacher is not inputs.student
        return bootstrap_jobs, run_preflight_check(dispatcher, preflight_jobs, first_batch, has_teacher)

    def _create_bootstrap_jobs(self, job_count: int) -> list[Job]:
        if job_count == 0:
            return []
        return create_bootstrap_jobs(self._inputs, self._teacher, self._create_banks({}), self._limits, job_count)

    def _start_proposals(self, traces: Mapping[int, Any], background_jobs: Sequence[Job]) -> dict[str, list[Proposal]]:
        dispatcher = self._dispatcher
        names = self._inputs.proposal_predictor_names
        if not names:
            dispatcher.submit(background_jobs)
            return {}
        dispatcher.emit(PhaseStarted("propose"))
        description_jobs = self._proposer.create_description_jobs()
        dispatcher.submit([*description_jobs, *background_jobs])
        description = "".join(outcome.detail or "" for outcome in dispatcher.run_jobs(description_jobs))
        banks = self._create_banks(traces)
        proposals = {
            name: self._proposer.create_proposals(name, banks[name], description, self._filters[name]) for name in names
        }
        dispatcher.submit([proposal.job for batch in proposals.values() for proposal in batch], first=True)
        return proposals

    def _review_proposals(self, name: str, proposals: Sequence[Proposal]) -> StoredChoices:
        original_instruction, _ = self._inputs.student.original_prompts[self._inputs.predictor_names.index(name)]
        outcomes = self._dispatcher.run_jobs([proposal.job for proposal in proposals])
        shown_indices: dict[str, list[int]] = {}
        discards = []
        for proposal, outcome in zip(proposals, outcomes, strict=True):
            if outcome.failure is not None:
                discards.append(get_failure_reason(outcome.failure).value)
                continue
            result = self._filters[name].review(
                outcome.detail, proposal.shown_indices, [original_instruction, *shown_indices]
            )
            if isinstance(result, DiscardReason):
                discards.append(result.value)
            else:
                shown_indices[result] = proposal.shown_indices
        return StoredChoices(list(shown_indices), demo_sets=[], shown=list(shown_indices.values()), discards=discards)

    def _read_traces(self, training_indices: Sequence[int] | None) -> dict[int, Any]:
        """Without indices, as in format 1, return every trace: the stored sets refer only to those that passed."""
        calls = self._dispatcher.journal.calls
        indices = range(len(self._examples)) if training_indices is None else training_indices
        outcomes = {index: calls.get(JobKey.for_bootstrap(index)) for index in indices}
        return {index: outcome.detail["demos"] for index, outcome in outcomes.items() if outcome and outcome.detail}

    def _create_banks(self, traces: Mapping[int, Any]) -> dict[str, DemoBank]:
        return {
            name: DemoBank(name, predictor.signature, self._examples, traces, self._inputs.data.get_training_key)
            for name, predictor in self._inputs.student.predictors.items()
        }

    def _add_choices(self, choices: PredictorChoices, stored: StoredChoices, bank: DemoBank) -> None:
        inputs = self._inputs
        if choices.name in inputs.instructions:
            choices.instructions += inputs.instructions[choices.name][1:]
        for index, instruction in enumerate(stored.instructions):
            origin = Origin(Operator.PROPOSED, training_indices=tuple(stored.shown[index]) if stored.shown else ())
            choices.instruction_origins[len(choices.instructions)] = origin
            choices.instructions.append(instruction)
        if choices.name in inputs.demo_sets:
            choices.demo_sets += _wrap_provided_demos(inputs, inputs.demo_sets[choices.name][1:])
        for refs in stored.demo_sets:
            choices.demo_set_origins[len(choices.demo_sets)] = Origin(Operator.SAMPLED)
            choices.demo_sets.append([bank.get_demo(DemoRef(*ref)) for ref in refs])

    def _get_notes(self, stored_choices: Mapping[str, StoredChoices]) -> list[str]:
        inputs = self._inputs
        notes = []
        if inputs.sizes.demo_sets > 1 and not all(
            stored_choices[name].demo_sets for name in inputs.demo_predictor_names
        ):
            notes.append(
                "a predictor got no demos to try: it had no good trace and no labeled example within the token limit"
            )
        fixed_names = set(inputs.proposal_predictor_names) - set(inputs.rewrite_predictor_names)
        if not all(stored_choices[name].instructions for name in fixed_names):
            notes.append("a predictor got no new instruction to try: every proposal was discarded")
        if discard_counts := Counter(reason for stored in stored_choices.values() for reason in stored.discards):
            proposal_count = discard_counts.total() + sum(
                len(stored.instructions) for stored in stored_choices.values()
            )
            notes.append(format_discard_note("proposals", proposal_count, discard_counts))
        return notes

    def _create_factory(self, banks: Mapping[str, DemoBank]) -> ProgramCandidateFactory | None:
        if not self._inputs.is_growing or self._reflector is None or self._state is None:
            return None
        rewriter = Rewriter(self._inputs, self._state, self._reflector, banks, self._filters)
        calls = self._dispatcher.journal.calls
        return ProgramCandidateFactory(self._inputs, self._state, banks, self._limits, rewriter, calls)
