"""Running each optimizer once, with an empty cache of its own."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import dspy
from dspy.teleprompt.mipro_optimizer_v2 import MIN_MINIBATCH_SIZE

from dspy_hbbops.benchmark.comparison import optimizer_names as names
from dspy_hbbops.benchmark.comparison.peer_metering import CountedMetric, PeerMeter, use_isolated_cache
from dspy_hbbops.benchmark.comparison.run_store import Curve, OptimizerRun
from dspy_hbbops.benchmark.comparison.shared_setup import (
    LABELED_DEMO_COUNT,
    NEIGHBOR_COUNT,
    SharedSetup,
    count_mipro_search_calls,
)
from dspy_hbbops.benchmark.mipro import PoolMIPROv2
from dspy_hbbops.core.errors import ServiceError
from dspy_hbbops.core.events import Event, PhaseStarted
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.result import Result
from dspy_hbbops.runtime.failures import ServiceFailure
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.teleprompt.candidates.retrieval_index import build_nearest_neighbor_program

HBBOPS_RUN_NAME = "hbbops"
POOL_RUN_NAME = "pool"
SETTINGS_SHARED_WITH_MIPRO = ("teacher_settings", "metric_threshold", "num_threads", "seed")
# Parallel GEPA samples this many parents in each step, and makes this many proposals for each.
GEPA_PARENT_COUNT = 2
GEPA_PROPOSAL_COUNT = 2

PeerFunction = Callable[[CountedMetric, PeerMeter], OptimizerRun]


class OptimizerRunner:
    """Runs the optimizers of one seed."""

    def __init__(self, setup: SharedSetup) -> None:
        self._setup = setup
        self._inputs = setup.inputs
        self._settings = setup.inputs.settings

    def run_optimizer(self, name: str, max_calls: int | None = None) -> OptimizerRun:
        """Run the optimizer `name`. `max_calls` replaces the budget of HbBoPs."""
        run_mipro = self._run_mipro
        if self._setup.is_fixed_pool and name in (names.HBBOPS, names.MIPRO):
            # Built before the clock and the meter start, so that neither optimizer is charged for it.
            run_mipro = functools.partial(self._run_mipro_on_pool, pool=self._pool)
        functions: dict[str, Callable[[], OptimizerRun]] = {
            names.ORIGINAL: lambda: OptimizerRun(self._setup.student),
            names.HBBOPS: functools.partial(self._run_hbbops, max_calls),
            names.MIPRO: functools.partial(self._run_peer, name, run_mipro),
            names.GEPA: functools.partial(self._run_peer, name, self._run_gepa),
            names.PARALLEL_GEPA: functools.partial(self._run_peer, name, self._run_parallel_gepa),
            names.LABELED_FEW_SHOT: self._run_labeled_few_shot,
            names.NEAREST_NEIGHBORS: self._run_nearest_neighbors,
        }
        start_time = time.monotonic()
        with use_isolated_cache():
            run = functions[name]()
        return run._replace(seconds=time.monotonic() - start_time)

    @functools.cached_property
    def _pool(self) -> SearchSpace:
        """The first pool of HbBoPs."""

        def is_search_starting(event: Event) -> bool:
            return event == PhaseStarted("search")

        optimizer = self._setup.create_optimizer(POOL_RUN_NAME, callbacks=[is_search_starting])
        choices = {"instructions": self._inputs.instructions, "demo_sets": self._inputs.demo_sets}
        with use_isolated_cache():
            optimizer.compile(self._setup.student, **self._setup.compile_arguments, **choices)
        assert optimizer.result is not None
        return optimizer.result.report.state.space

    def _run_hbbops(self, max_calls: int | None) -> OptimizerRun:
        setup = self._setup
        optimizer = setup.create_optimizer(
            HBBOPS_RUN_NAME, max_metric_calls=max_calls or self._settings.max_metric_calls
        )
        arguments = setup.compile_arguments
        if setup.is_fixed_pool:
            arguments["instructions"] = {choices.name: choices.instructions for choices in self._pool.predictors}
            arguments["demo_sets"] = {choices.name: choices.demo_values for choices in self._pool.predictors}
        program = optimizer.compile(setup.student, **arguments)
        result = optimizer.result
        assert result is not None
        calls = Journal(result.run_dir, read_only=True).calls
        return OptimizerRun(
            program=program,
            curve=_get_hbbops_curve(result, len(setup.valset)),
            metric_calls=result.metric_calls,
            usage=result.usage,
            reflection_calls=sum(outcome.usage.lm_calls for key, outcome in calls.items() if not key.kind.is_scored),
        )

    def _run_labeled_few_shot(self) -> OptimizerRun:
        student = self._inputs.student
        compiled = dspy.LabeledFewShot(LABELED_DEMO_COUNT).compile(student.program, trainset=self._setup.trainset)
        # Only its demos are used, because it clears the predictors' own LMs.
        pairs = zip(student.original_prompts, compiled.predictors(), strict=True)
        return OptimizerRun(student.build_program([(instruction, other.demos) for (instruction, _), other in pairs]))

    def _run_nearest_neighbors(self) -> OptimizerRun:
        program = build_nearest_neighbor_program(
            self._setup.student, self._setup.trainset, NEIGHBOR_COUNT, self._settings.encoder
        )
        return OptimizerRun(program)

    def _run_peer(self, name: str, optimize: PeerFunction) -> OptimizerRun:
        meter = PeerMeter()
        try:
            with meter.measure_calls(self._inputs.models.default_lm, self._inputs.models.secrets):
                run = optimize(CountedMetric(self._inputs.metric), meter)
        except ServiceFailure as failure:
            raise ServiceError(
                f"Discarded the {name} run for seed={self._setup.seed}: an LM request failed, "
                f"and {name} scores such a call as 0. {failure.message}"
            ) from None
        return run._replace(usage=meter.usage, reflection_calls=meter.reflection_calls)

    def _run_mipro(self, metric: CountedMetric, meter: PeerMeter) -> OptimizerRun:
        optimizer = dspy.MIPROv2(metric, auto=self._setup.preset, **self._get_mipro_settings(meter))
        program = optimizer.compile(self._setup.student, **self._setup.compile_arguments)
        search_calls = max(log["total_eval_calls_so_far"] for log in program.trial_logs.values())
        # A reply that cannot be parsed never reaches the metric, but counts.
        metric_calls = max(metric.call_count, search_calls)
        return OptimizerRun(program, _get_mipro_curve(program, metric_calls - search_calls), metric_calls)

    def _run_mipro_on_pool(self, metric: CountedMetric, meter: PeerMeter, pool: SearchSpace) -> OptimizerRun:
        """Run as many trials as the budget allows. Only distinct evaluations are charged."""
        evaluations: set[tuple[str, int]] = set()

        def wrap_evaluate(evaluate: Any) -> Any:
            def count_evaluations(program: dspy.Module, devset: list[Any], **options: Any) -> Any:
                prompts = [(predictor.signature.instructions, predictor.demos) for predictor in program.predictors()]
                digest = compute_digest(prompts)
                evaluations.update((digest, id(example)) for example in devset)
                return evaluate(program, devset=devset, **options)

            return count_evaluations

        student = self._inputs.student
        instructions = [
            [student.get_signature(choices.name, text).instructions for text in choices.instructions]
            for choices in pool.predictors
        ]
        demo_sets = [choices.demo_values for choices in pool.predictors]
        optimizer = PoolMIPROv2(
            instructions, demo_sets, wrap_evaluate, metric=metric, **self._get_mipro_settings(meter)
        )
        valset = self._setup.valset[: self._inputs.n_examples]
        uses_minibatches = len(valset) > MIN_MINIBATCH_SIZE
        # With minibatches, MIPROv2 raises an exception once it has scored every prompt in full.
        max_trials = 2 * pool.size if uses_minibatches else self._inputs.max_calls
        trial_count = 1
        while (
            trial_count < max_trials
            and count_mipro_search_calls(trial_count + 1, len(valset)) <= self._inputs.max_calls
        ):
            trial_count += 1
        arguments = {**self._setup.compile_arguments, "valset": valset}
        program = optimizer.compile(student.program, **arguments, num_trials=trial_count, minibatch=uses_minibatches)
        return OptimizerRun(program, _get_mipro_curve(program, bootstrap_calls=0), len(evaluations))

    def _run_gepa(self, metric: CountedMetric, meter: PeerMeter, **gepa_kwargs: Any) -> OptimizerRun:
        setup = self._setup
        optimizer = dspy.GEPA(
            metric,
            reflection_lm=meter.mark_reflection_lm(self._inputs.models.reflection_lm),
            num_threads=self._settings.num_threads,
            seed=setup.seed,
            track_stats=True,
            gepa_kwargs=gepa_kwargs,
            **setup.gepa_budget,
        )
        program = optimizer.compile(setup.student, trainset=setup.trainset, valset=setup.valset)
        results = program.detailed_results
        # GEPA counts the calls before a candidate's validation.
        validated_calls = [calls + len(setup.valset) for calls in results.discovery_eval_counts]
        curve = _accumulate_best(zip(validated_calls, results.val_aggregate_scores, strict=True))
        return OptimizerRun(program, curve, max(metric.call_count, results.total_metric_calls or 0))

    def _run_parallel_gepa(self, metric: CountedMetric, meter: PeerMeter) -> OptimizerRun:
        return self._run_gepa(metric, meter, sampling_strategy=create_parallel_sampling())

    def _get_mipro_settings(self, meter: PeerMeter) -> dict[str, Any]:
        models = self._inputs.models
        return {
            **{name: getattr(self._settings, name) for name in SETTINGS_SHARED_WITH_MIPRO},
            **self._setup.mipro_demo_caps,
            "prompt_model": meter.mark_reflection_lm(models.prompt_lm),
            "task_model": models.default_lm or models.task_lms[0],
        }


def create_parallel_sampling() -> Any:
    """Return GEPA's `sampling_strategy` for parallel proposals."""
    from gepa.strategies.proposal_sampling import PxNSampling

    return PxNSampling(GEPA_PARENT_COUNT, GEPA_PROPOSAL_COUNT)


def _get_hbbops_curve(result: Result, validation_count: int) -> Curve:
    points = [(rung.metric_calls, rung.measured) for rung in result.report.state.rungs]
    points.append((result.metric_calls, result.measured))
    return _accumulate_best(
        (calls, measured.mean) for calls, measured in points if measured and measured.examples >= validation_count
    )


def _get_mipro_curve(program: Any, bootstrap_calls: int) -> Curve:
    logs = (log for log in program.trial_logs.values() if "full_eval_score" in log)
    return _accumulate_best(
        (bootstrap_calls + log["total_eval_calls_so_far"], log["full_eval_score"] / 100) for log in logs
    )


def _accumulate_best(points: Iterable[tuple[int, float]]) -> Curve:
    return list(itertools.accumulate(sorted(points), lambda best, point: (point[0], max(best[1], point[1]))))
