"""The main phase of a compile: building the first pool, searching it, and measuring retrieval."""

import functools

import dspy

from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.core.search_state import SearchState, StopReason
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.search_loop import SearchLoop, SearchOptions, create_baseline_trial, list_evaluations
from dspy_hbbops.runtime.stale_scores import StaleScoreCheck, track_fingerprint
from dspy_hbbops.session import Session
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.teleprompt.candidates.pool_builder import FirstPool, PoolBuilder
from dspy_hbbops.teleprompt.candidates.preflight import PREFLIGHT_EVALUATIONS
from dspy_hbbops.teleprompt.candidates.retrieval_phase import RetrievalPhase, count_reserved_calls
from dspy_hbbops.teleprompt.cost_sizing import estimate_mean_call_cost, limit_calls_to_cost
from dspy_hbbops.teleprompt.dataset_metric import DatasetMetric
from dspy_hbbops.teleprompt.evaluation_jobs import EvaluationJobs, create_evaluator
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.stored_run import is_format_1_run
from dspy_hbbops.teleprompt.warm_start.export import RunExport, RunExporter
from dspy_hbbops.teleprompt.warm_start.reuse import PromptImporter, ReusedWork

PRICE_PROBE_CALLS = 4


class SearchPhase:
    """Leaves its findings in `state` and in the session's report."""

    def __init__(
        self,
        inputs: CompileInputs,
        state: SearchState,
        jobs: EvaluationJobs,
        *,
        session: Session,
        dispatcher: JobDispatcher,
        retrieval: RetrievalPhase,
        encoder: Encoder | None,
        warm_start: RunExport | None,
    ) -> None:
        self._inputs = inputs
        self._state = state
        self._jobs = jobs
        self._session = session
        self._dispatcher = dispatcher
        self._metadata = RunMetadata(dispatcher.journal)
        self._retrieval = retrieval
        self._encoder = encoder
        self._warm_start = warm_start
        self._dataset_metric = None if inputs.settings.dataset_metric is None else DatasetMetric(inputs)

    def run(self) -> None:
        inputs = self._inputs
        scoring_objects = [
            inputs.student.program,
            inputs.settings.metric,
            inputs.models.task_lms,
            dspy.settings.adapter,
            dspy.settings.rm,
        ]
        with track_fingerprint(self._dispatcher, scoring_objects) as score_check:
            self._run_steps(score_check)

    def _run_steps(self, score_check: StaleScoreCheck) -> None:
        state = self._state
        requested_calls = self._inputs.max_calls
        self._inputs.method.preload()
        if self._metadata.pool is None:
            score_check.verify_scores(self._jobs.create_job, state.space.shape)
        try:
            self._size_to_cost()
            pool = self._build_pool()
        except SearchStopped as stop:
            state.stop_reason = stop.reason
            state.stop_detail = ", before the search began"
            return
        state.space = pool.space
        score_check.verify_scores(self._jobs.create_job, state.space.shape)
        self._session.add_notes(pool.notes)
        reused_work = self._import_earlier_run(pool)
        with self._retrieval.prepare_indexes(self._inputs, pool.banks, self._dispatcher):
            self._search_pool(pool, reused_work)
            self._retrieval.run(self._dispatcher, self._jobs.get_binding, self._jobs.create_validation_job)
        self._session.add_notes(self._retrieval.notes)
        self._session.update_report(retrieval=self._retrieval.measurement)
        if self._dataset_metric is not None:
            self._report_dataset_scores(self._dataset_metric)
        if state.stop_reason is StopReason.BUDGET_SPENT and self._inputs.max_calls < requested_calls:
            state.stop_reason = StopReason.MAX_COST

    def _create_baseline_jobs(self) -> list[Job]:
        assert self._state.space.original is not None
        trial = create_baseline_trial(self._state.space.original, self._state.n_examples, self._inputs.max_calls)
        return [self._jobs.create_job(*evaluation) for evaluation in list_evaluations(trial)]

    def _size_to_cost(self) -> None:
        """The probes are the original's first evaluations: they cost nothing extra, and a resume finds them."""
        max_cost = self._inputs.settings.max_cost
        if max_cost is None or is_format_1_run(self._metadata):
            return
        probe_jobs = self._create_baseline_jobs()[:PRICE_PROBE_CALLS]
        outcomes = self._dispatcher.run_jobs(probe_jobs)
        # Cache hits cost nothing, and say nothing of the price.
        usages = [outcome.usage for outcome in outcomes if outcome.usage.cost > 0]
        if usages:
            total_usage = functools.reduce(Usage.add, usages)
            self._inputs = limit_calls_to_cost(
                self._inputs, estimate_mean_call_cost(self._inputs, total_usage, len(usages))
            )
            self._dispatcher.budget.max_calls = self._inputs.max_calls
            self._state.n_examples = self._inputs.n_examples

    def _build_pool(self) -> FirstPool:
        inputs = self._inputs
        models = inputs.models
        teacher_settings = {**inputs.settings.teacher_settings, "lm": models.default_teacher_lm}
        builder = PoolBuilder(
            inputs,
            self._dispatcher,
            teacher=create_evaluator(inputs, inputs.teacher, **teacher_settings),
            proposer=create_evaluator(inputs, inputs.student, lm=models.prompt_lm),
            reflector=create_evaluator(inputs, inputs.student, lm=models.reflection_lm),
            state=self._state,
        )
        baseline_jobs = self._create_baseline_jobs()
        preflight_jobs = baseline_jobs[:PREFLIGHT_EVALUATIONS]
        # A warm start may already hold the original's other scores.
        pool = builder.build_pool(baseline_jobs if self._warm_start is None else preflight_jobs)
        if self._dataset_metric is not None:
            # A function that raises is found now rather than after the search.
            self._dataset_metric.score_outcomes(range(len(preflight_jobs)), self._dispatcher.run_jobs(preflight_jobs))
        return pool

    def _import_earlier_run(self, pool: FirstPool) -> ReusedWork:
        if self._warm_start is None:
            return ReusedWork()
        work = PromptImporter(self._inputs, pool.space, pool.banks).import_prompts(self._warm_start)
        # The preflight check has paid for its evaluations again, and the loop must count them.
        work.evaluations = [
            (candidate, index, outcome)
            for candidate, index, outcome in work.evaluations
            if candidate != pool.space.original or index >= PREFLIGHT_EVALUATIONS
        ]
        counts = f"{len(work.candidates):,} prompts and {len(work.evaluations):,} scores"
        self._session.add_notes([f"the run started from {counts} of an earlier run"])
        return work

    def _search_pool(self, pool: FirstPool, reused_work: ReusedWork) -> None:
        inputs = self._inputs
        options = SearchOptions(
            method=inputs.method,
            seed=inputs.settings.seed,
            encoder=self._encoder,
            candidate_factory=pool.candidate_factory,
            reserved_calls=count_reserved_calls(inputs),
            test_calls=inputs.max_test_calls,
            dataset_scorer=None if self._dataset_metric is None else self._dataset_metric.score_sample,
            initial_candidates=reused_work.candidates,
            reused_evaluations=reused_work.evaluations,
        )
        SearchLoop(self._state, self._dispatcher, self._jobs.create_job, options).run()
        exporter = RunExporter(inputs, self._state, self._dispatcher.journal.calls, reused_work.traces)
        self._metadata.warm_start_export = exporter.export_run().model_dump(mode="json")
        if pool.candidate_factory is not None:
            self._session.add_notes(pool.candidate_factory.get_notes())

    def _report_dataset_scores(self, dataset_metric: DatasetMetric) -> None:
        dataset_scores = dataset_metric.score_finalists(self._state)
        self._session.update_report(dataset_scores=dataset_scores)
        if not dataset_scores.finalists:
            self._session.add_notes(
                ["dataset_metric is undefined on the finalists' examples, so metric chose the winner"]
            )
