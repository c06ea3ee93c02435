"""The phases of a validated comparison: the plan, the optimizers' runs, the test and the report."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dspy_hbbops.benchmark.comparison import optimizer_names as names
from dspy_hbbops.benchmark.comparison.mlflow_logging import log_to_mlflow
from dspy_hbbops.benchmark.comparison.optimizer_runners import HBBOPS_RUN_NAME, OptimizerRunner
from dspy_hbbops.benchmark.comparison.peer_metering import use_isolated_cache
from dspy_hbbops.benchmark.comparison.plan import ComparisonPlan, RunEstimate, create_comparison_plan, estimate_run
from dspy_hbbops.benchmark.comparison.report import Comparison, ScoredRun
from dspy_hbbops.benchmark.comparison.run_store import RunStore, StoredRun, remove_metric_identity
from dspy_hbbops.benchmark.comparison.shared_setup import SharedSetup
from dspy_hbbops.benchmark.output_directory import create_output_directory
from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.errors import InputError, ServiceError
from dspy_hbbops.core.resume_hint import add_resume_hint
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.run_identity import verify_run_identity
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator, get_worker_settings
from dspy_hbbops.teleprompt.held_out import run_test_set
from dspy_hbbops.teleprompt.identity import get_compile_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.program_template import ProgramTemplate


class ComparisonJob:
    """`inputs` hold the test set. `setups` has one entry for each seed."""

    def __init__(self, inputs: CompileInputs, setups: Sequence[SharedSetup], optimizer_names: Sequence[str]) -> None:
        self._inputs = inputs
        self._setups = setups
        self._optimizer_names = list(optimizer_names)
        self._testset = inputs.data.datasets.testset
        self._notes = list(inputs.notes)
        self._mode = {
            "auto": inputs.settings.auto,
            "max_metric_calls": inputs.settings.max_metric_calls,
            "fixed_pool": setups[0].is_fixed_pool,
        }

    def create_plan(self, stored_comparison: RunMetadata | None) -> ComparisonPlan:
        estimates = []
        for setup in self._setups:
            for name in self._optimizer_names:
                is_finished = stored_comparison and stored_comparison.get_optimizer_run(name, setup.seed) is not None
                # The original is the same for every seed.
                is_repeated = name == names.ORIGINAL and setup is not self._setups[0]
                is_free = is_finished or is_repeated
                estimates.append((name, RunEstimate() if is_free else estimate_run(setup, name, len(self._testset))))
        return create_comparison_plan(estimates, len(self._setups))

    def run_comparison(self, output_directory: Path, is_format_1: bool) -> Comparison:
        inputs = self._inputs
        settings = inputs.settings
        create_output_directory(output_directory)
        scored_runs: list[ScoredRun] = []
        with (
            _add_resume_hint_on_error(output_directory),
            closing(Journal(output_directory)) as journal,
            JobDispatcher(Budget(max_calls=1), journal, settings.get_concurrency()) as dispatcher,
        ):
            verify_run_identity(journal, self._get_identity(), inputs.method)
            for setup in self._setups if is_format_1 else ():
                remove_metric_identity(setup.get_run_directory(HBBOPS_RUN_NAME))
            if settings.progress:
                print(self.create_plan(RunMetadata(journal)), end="\n\n", flush=True)
            for setup in self._setups:
                scored_runs += self._run_seed(setup, RunStore(journal, inputs), dispatcher)
        params = {**self._mode, "model": inputs.models.task_lms[0].model}
        comparison = Comparison(scored_runs, params, output_directory, self._notes)
        comparison.save_results()
        if settings.mlflow:
            run_directories = {setup.seed: setup.get_run_directory(HBBOPS_RUN_NAME) for setup in self._setups}
            program_name = type(inputs.student.program).__name__
            log_to_mlflow(comparison, program_name, run_directories, inputs.models.secrets)
        return comparison

    def _get_identity(self) -> dict[str, Any]:
        settings = self._inputs.settings
        return {
            **get_compile_identity(self._inputs),
            **self._mode,
            "entry point": "compare",
            "retrieval": settings.retrieval,
            "max_reflection_calls": settings.max_reflection_calls,
            "reflection model": self._inputs.models.reflection_lm.model,
        }

    def _run_seed(self, setup: SharedSetup, store: RunStore, dispatcher: JobDispatcher) -> list[ScoredRun]:
        runner = OptimizerRunner(setup)
        # HbBoPs, or on a fixed pool the compile that builds it, goes first: it stops early if the metric is broken.
        first_name = names.MIPRO if setup.is_fixed_pool else names.HBBOPS
        scored_runs: dict[str, ScoredRun] = {}
        for name in dict.fromkeys([first_name, *self._optimizer_names]):
            if not store.has_run(name, setup.seed):
                has_equal_budget = setup.is_fixed_pool and name == names.HBBOPS
                max_calls = scored_runs[names.MIPRO].run.metric_calls if has_equal_budget else None
                try:
                    store.add_run(name, setup.seed, runner.run_optimizer(name, max_calls))
                except InputError as error:
                    # Without an encoder or usable demos, the other optimizers can still be compared.
                    if name != names.NEAREST_NEIGHBORS:
                        raise
                    self._notes.append(f"{name} was left out: {error}")
                    self._optimizer_names.remove(name)
                    continue
            scored_runs[name] = self._test_run(name, setup.seed, store.load_run(name, setup.seed), dispatcher)
        return [scored_runs[name] for name in self._optimizer_names]

    def _test_run(self, name: str, seed: int, stored_run: StoredRun, dispatcher: JobDispatcher) -> ScoredRun:
        inputs = self._inputs
        template = ProgramTemplate("program", stored_run.run.program)
        worker_settings = get_worker_settings(lm=inputs.models.default_lm)
        evaluator = ProgramEvaluator(template, inputs.metric, worker_settings, inputs.models.secrets, tracker=None)
        digest = stored_run.program_digest
        with use_isolated_cache():
            held_out = run_test_set(dispatcher, evaluator, {digest: template.original_prompts}, self._testset)
        outcomes = held_out.outcomes[digest]
        # A cache hit reports no tokens.
        input_tokens = [outcome.usage.input_tokens for outcome in outcomes if outcome.usage.lm_calls]
        return ScoredRun(
            optimizer=name,
            seed=seed,
            run=stored_run.run,
            program_path=stored_run.program_path,
            scores=np.array([outcome.score for outcome in outcomes], dtype=float),
            input_tokens_per_call=float(np.mean(input_tokens)) if input_tokens else np.nan,
        )


@contextmanager
def _add_resume_hint_on_error(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except (ServiceError, KeyboardInterrupt) as error:
        add_resume_hint(error, "output", output_directory)
        raise
