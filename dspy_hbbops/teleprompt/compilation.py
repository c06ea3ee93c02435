"""One compile, phase by phase: the first pool, the search, the test."""

import functools
import time
import uuid
from pathlib import Path

import dspy

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.registry import get_method_name
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.result import Result
from dspy_hbbops.runtime.failures import format_value
from dspy_hbbops.session import Session, SessionOptions, TrackingOptions
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.teleprompt.candidate_programs import CandidatePrograms
from dspy_hbbops.teleprompt.candidates.pool_builder import create_original_space
from dspy_hbbops.teleprompt.candidates.retrieval_phase import RetrievalPhase
from dspy_hbbops.teleprompt.detailed_results import build_detailed_results
from dspy_hbbops.teleprompt.evaluation_jobs import EvaluationJobs, create_evaluator
from dspy_hbbops.teleprompt.held_out_phase import run_test_phase
from dspy_hbbops.teleprompt.identity import get_compile_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.search_phase import SearchPhase
from dspy_hbbops.teleprompt.serving.export import ModelExporter
from dspy_hbbops.teleprompt.split import Split
from dspy_hbbops.teleprompt.warm_start.reuse import create_warm_split, read_warm_start

RUNS_DIRECTORY = "hbbops_runs"
LOGGED_SETTINGS = (
    "auto",
    "max_cost",
    "max_seconds",
    "seed",
    "max_bootstrapped_demos",
    "max_labeled_demos",
    "retrieval",
    "max_prompt_tokens",
)


def generate_run_directory() -> Path:
    return Path(RUNS_DIRECTORY, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")


class Compilation:
    def __init__(self, inputs: CompileInputs) -> None:
        settings = inputs.settings
        self._warm_start = read_warm_start(inputs)
        if self._warm_start is not None:
            inputs = inputs.replace_split(create_warm_split(inputs, self._warm_start))
        self._inputs = inputs
        self._state = SearchState(create_original_space(inputs), inputs.n_examples)
        self._retrieval = RetrievalPhase(settings, self._state)
        self._programs = CandidatePrograms(inputs.student, self._state, self._retrieval)
        self._encoder = Encoder(settings.encoder) if inputs.method.needs_encoder else None
        self._usage_tracker = dspy.settings.usage_tracker
        self._export_model = ModelExporter(inputs)
        self._final_result: Result | None = None
        options = SessionOptions(
            method=inputs.method,
            concurrency=settings.get_concurrency(),
            run_dir=settings.run_dir or generate_run_directory(),
            get_identity=functools.partial(get_compile_identity, inputs),
            describe_example=self._describe_example,
            describe_training_example=self._describe_training_example,
            tracking=self._create_tracking_options() if settings.mlflow else None,
            progress=settings.progress,
            callbacks=settings.callbacks,
        )
        report = RunReport(
            self._state,
            get_method_name(settings.method),
            notes=inputs.notes,
            run_name=f"{type(inputs.student.program).__name__} HbBoPs seed={settings.seed}",
            secrets=inputs.models.secrets,
        )
        self._session = Session(report, Budget(inputs.max_calls, settings.max_cost, settings.max_seconds), options)

    def get_result(self) -> Result:
        """Return the final result, or during the compile a snapshot."""
        return self._final_result or Result(
            self._session.build_report(),
            self._programs.build_program,
            self._programs.build_retrieval_program,
            self._export_model,
        )

    def run(self) -> dspy.Module:
        try:
            self._run_phases()
        finally:
            self._final_result = self.get_result()
            program = self._final_result.program
            program.candidate_programs = self._programs.list_finalists()
        program.detailed_results = build_detailed_results(
            self._state,
            self._inputs,
            self._programs.build_program,
            metric_calls=self._final_result.metric_calls,
            run_directory=self._final_result.run_dir,
        )
        return program

    def _run_phases(self) -> None:
        with self._session.open_dispatcher() as dispatcher:
            previous_usage = dispatcher.budget.usage
            try:
                self._restore_inputs(RunMetadata(dispatcher.journal))
                inputs = self._inputs
                evaluator = create_evaluator(inputs, inputs.student, lm=inputs.models.default_lm)
                SearchPhase(
                    inputs,
                    self._state,
                    EvaluationJobs(inputs, self._programs, evaluator),
                    session=self._session,
                    dispatcher=dispatcher,
                    retrieval=self._retrieval,
                    encoder=self._encoder,
                    warm_start=self._warm_start,
                ).run()
                if inputs.data.datasets.testset:
                    run_test_phase(
                        inputs,
                        self._state,
                        self._programs,
                        session=self._session,
                        dispatcher=dispatcher,
                        evaluator=evaluator,
                    )
            finally:
                self._merge_remote_usage(previous_usage)

    def _restore_inputs(self, metadata: RunMetadata) -> None:
        """Store what a resumed run must keep, or take it from the journal."""
        if self._warm_start is not None and metadata.warm_start_import is None:
            metadata.warm_start_import = self._warm_start.model_dump(mode="json")
        if (stored_split := metadata.split) is None:
            metadata.split = list(self._inputs.data.split)
        else:
            self._inputs = self._inputs.replace_split(Split(*stored_split))
            self._state.n_examples = self._inputs.n_examples

    def _describe_training_example(self, example_index: int) -> str:
        return format_value(self._inputs.data.get_training_example(example_index), self._inputs.models.secrets)

    def _describe_example(self, example_index: int) -> str:
        return format_value(self._inputs.data.get_validation_example(example_index), self._inputs.models.secrets)

    def _merge_remote_usage(self, previous_usage: Usage) -> None:
        """An executor's workers cannot reach the caller's usage tracker, so it gets their total."""
        if self._usage_tracker is None or self._inputs.settings.executor is None:
            return
        usage = self._session.budget.usage
        input_tokens = usage.input_tokens - previous_usage.input_tokens
        output_tokens = usage.output_tokens - previous_usage.output_tokens
        entry = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
        self._usage_tracker.add_usage(self._inputs.models.task_lms[0].model, entry)

    def _create_tracking_options(self) -> TrackingOptions:
        inputs = self._inputs
        settings = inputs.settings
        params = {
            "method": get_method_name(settings.method),
            "max_metric_calls": inputs.max_calls,
            **{name: getattr(settings, name) for name in LOGGED_SETTINGS},
            "program": type(inputs.student.program).__name__,
            "metric": getattr(settings.metric, "__name__", type(settings.metric).__name__),
            "task_model": ", ".join(sorted({lm.model for lm in inputs.models.task_lms})),
            "prompt_model": inputs.models.prompt_lm.model,
            "grow": inputs.is_growing,
            "reflection_model": inputs.models.reflection_lm.model,
            "max_reflection_calls": inputs.max_rewrites,
            "num_threads": settings.get_concurrency().threads,
        }
        datasets = inputs.data.datasets
        rows_by_name = {"train": datasets.trainset, "validation": datasets.valset, "test": datasets.testset}
        provided_rows = {name: rows for name, rows in rows_by_name.items() if rows}
        return TrackingOptions(params, provided_rows, self._programs.get_winner_state, inputs.models.secrets)
