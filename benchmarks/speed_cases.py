"""The measurements of `benchmarks.speed`. Each function returns one row of raw results.

`overrides` replace arguments of HbBoPsOptimizer, which otherwise runs with its defaults.
"""

import importlib
import resource
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import dspy
import psutil

from benchmarks import scripted
from dspy_hbbops import HbBoPsOptimizer, PhaseStarted
from dspy_hbbops.benchmark.comparison import optimizer_names as names
from dspy_hbbops.benchmark.comparison.optimizer_runners import create_parallel_sampling
from dspy_hbbops.methods.pooled.method import Pooled
from dspy_hbbops.result import load_result

Row = dict[str, Any]

WORLD_NAME = "instruction-led"
TRAINING_COUNT = 150
VALIDATION_COUNT = 300
TASK_MEDIAN_SECONDS = 0.15
TASK_LATENCY_SIGMA = 0.8
REFLECTION_SECONDS = 3.0
# About 300 tokens an example, so that a prompt with four demos is long enough to be cached.
LONG_EXAMPLE_WORD_COUNT = 170
CACHE_THREAD_COUNT = 16
# Long enough that all threads have a request in flight, none of which is cached yet.
CACHE_MEDIAN_SECONDS = 0.04
SHARED_DEMO_CAPS = {"max_bootstrapped_demos": 4, "max_labeled_demos": 4}


def create_optimizer(name: str, metric: Any, prompt_lm: dspy.LM, overrides: Row, **options: Any) -> Any:
    if name == names.HBBOPS:
        return HbBoPsOptimizer(metric, prompt_model=prompt_lm, **options | overrides)
    if name == names.MIPRO:
        return dspy.MIPROv2(metric, prompt_model=prompt_lm, **options)
    gepa_kwargs = {"sampling_strategy": create_parallel_sampling()} if name == names.PARALLEL_GEPA else {}
    return dspy.GEPA(metric, reflection_lm=prompt_lm, gepa_kwargs=gepa_kwargs, **options)


def measure_compile(
    optimizer: str, threads: int, seed: int, preset: str, simulator: str, latency_scale: float, overrides: Row
) -> Row:
    """Time one whole compile of the simulator's task, with the imports and the MLflow store that it needs."""
    sys.path.insert(0, simulator)
    simulation = importlib.import_module("world")
    world = simulation.World(simulation.WORLDS[WORLD_NAME], seed)
    task_engine = scripted.LatencyEngine(
        world.make_lm("task").engine, latency_scale * TASK_MEDIAN_SECONDS, TASK_LATENCY_SIGMA, seed
    )
    reflection_engine = scripted.LatencyEngine(
        world.make_lm("reflection").engine, latency_scale * REFLECTION_SECONDS, sigma=0, seed=seed
    )
    dspy.configure(lm=scripted.create_lm(task_engine, "task"))
    phase_times: dict[str, float] = {}

    def record_phase(event: Any) -> None:
        if isinstance(event, PhaseStarted):
            phase_times.setdefault(event.name, time.monotonic())

    teleprompter = create_optimizer(
        optimizer,
        simulation.score_answer,
        scripted.create_lm(reflection_engine, "reflection"),
        {"callbacks": [record_phase], **overrides},
        auto=preset,
        num_threads=threads,
        seed=seed,
    )
    trainset = simulation.make_examples(0, TRAINING_COUNT)
    valset = simulation.make_examples(TRAINING_COUNT, TRAINING_COUNT + VALIDATION_COUNT)
    start_cpu_time = _get_cpu_time()
    start_own_cpu_time = time.process_time()
    start_time = time.monotonic()
    program = teleprompter.compile(simulation.make_program(), trainset=trainset, valset=valset)
    end_time = time.monotonic()
    intervals = task_engine.intervals + reflection_engine.intervals
    last_call_time = max(interval.end_time for interval in intervals)
    search_busy_fraction = None
    if "search" in phase_times:
        search_busy_fraction = compute_busy_fraction(intervals, threads, phase_times["search"], last_call_time)
    return {
        "seconds": end_time - start_time,
        "cpu_seconds": _get_cpu_time() - start_cpu_time,
        "own_cpu_seconds": time.process_time() - start_own_cpu_time,
        "task_calls": len(task_engine.intervals),
        "reflection_calls": len(reflection_engine.intervals),
        "busy_fraction": compute_busy_fraction(intervals, threads, start_time, end_time),
        "search_busy_fraction": search_busy_fraction,
        "phase_start_seconds": {name: phase_time - start_time for name, phase_time in phase_times.items()},
        "seconds_after_last_call": end_time - last_call_time,
        "gain": world.get_true_score(program) - world.get_true_score(simulation.make_program()),
    }


def compute_busy_fraction(
    intervals: Iterable[scripted.CallInterval], thread_count: int, start_time: float, end_time: float
) -> float:
    """Return the fraction of the threads' time between `start_time` and `end_time` that was spent in LM calls."""
    overlaps = (min(interval.end_time, end_time) - max(interval.start_time, start_time) for interval in intervals)
    return sum(overlap for overlap in overlaps if overlap > 0) / (thread_count * (end_time - start_time))


def measure_overhead(case: str, optimizer: str, seed: int, preset: str, overrides: Row) -> Row:
    """Time a compile with an instant LM on one thread, in a process that has compiled before. `case` labels the row."""
    _warm_up(optimizer, overrides)
    engine = scripted.LatencyEngine(scripted.ScriptedEngine(seed), median_seconds=0, sigma=0, seed=seed)
    lm = scripted.create_lm(engine)
    dspy.configure(lm=lm)
    teleprompter = create_optimizer(
        optimizer, scripted.match_answer, lm, overrides, auto=preset, num_threads=1, seed=seed
    )
    datasets = _create_datasets()
    program, seconds = _time_call(lambda: teleprompter.compile(scripted.create_program(), **datasets))
    call_count = len(engine.intervals)
    _, program_seconds = _time_call(lambda: [program(**example.inputs()) for example in datasets["valset"]])
    return {
        "lm_calls": call_count,
        "seconds": seconds,
        "milliseconds_per_call": 1000 * seconds / call_count,
        "program_milliseconds_per_call": 1000 * program_seconds / VALIDATION_COUNT,
    }


def measure_reopening(max_calls: int, overrides: Row) -> Row:
    """Measure the CPU time of resuming a finished run and of loading its result, in the process that made the run."""
    _warm_up(names.HBBOPS, overrides)
    options = {"max_metric_calls": max_calls, "method": Pooled(risk=0), "run_dir": "run", **overrides}
    datasets = _create_datasets(training_count=500, validation_count=max_calls // 4)

    def run_compile() -> Any:
        optimizer = HbBoPsOptimizer(scripted.match_answer, **options)
        optimizer.compile(scripted.create_program(), **datasets)
        return optimizer.result

    result, compile_seconds = _time_call(run_compile, _get_cpu_time)
    return {
        "metric_calls": result.metric_calls,
        "compile_cpu_seconds": compile_seconds,
        "resume_cpu_seconds": _time_call(run_compile, _get_cpu_time)[1],
        "load_result_cpu_seconds": _time_call(lambda: str(load_result("run")), _get_cpu_time)[1],
    }


def measure_scaling(case: str, max_calls: int, row_count: int, demo_set_count: int, overrides: Row) -> Row:
    """Measure a compile that grows its pool, may return retrieved demos and never stops early."""
    overrides = {"retrieval": True, **overrides}
    _warm_up(names.HBBOPS, overrides)
    options = {"max_metric_calls": max_calls, "num_demo_sets": demo_set_count, **overrides}
    optimizer = HbBoPsOptimizer(scripted.match_answer, method=Pooled(risk=0), **options)
    trainset = scripted.create_examples(0, row_count)
    _, cpu_seconds = _time_call(lambda: optimizer.compile(scripted.create_program(), trainset), _get_cpu_time)
    child_bytes = sum(child.memory_info().rss for child in psutil.Process().children())
    return {
        "metric_calls": optimizer.result.metric_calls,
        "cpu_seconds": cpu_seconds,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "child_megabytes": child_bytes // 1024**2,
    }


def measure_input_cost(optimizer: str, seed: int, preset: str, latency_scale: float, overrides: Row) -> Row:
    """Bill a compile's input tokens under a prefix cache. Costs are in units of the price of an uncached token."""
    median_seconds = latency_scale * CACHE_MEDIAN_SECONDS
    engine = scripted.PrefixCacheEngine(
        scripted.LatencyEngine(scripted.ScriptedEngine(seed), median_seconds, TASK_LATENCY_SIGMA, seed)
    )
    lm = scripted.create_lm(engine)
    dspy.configure(lm=lm)
    options = {"auto": preset, "num_threads": CACHE_THREAD_COUNT, "seed": seed, **SHARED_DEMO_CAPS}
    teleprompter = create_optimizer(optimizer, scripted.match_answer, lm, {"mlflow": False, **overrides}, **options)
    teleprompter.compile(scripted.create_program(), **_create_datasets(word_count=LONG_EXAMPLE_WORD_COUNT))
    distinct_requests = [request for request in engine.requests if not request.is_repeat]
    return {
        "lm_calls": len(distinct_requests),
        "input_tokens": sum(request.input_tokens for request in distinct_requests),
        "cached_tokens": sum(request.cached_tokens for request in distinct_requests),
        "input_cost": sum(request.input_cost for request in distinct_requests),
        "input_cost_with_repeats": sum(request.input_cost for request in engine.requests),
    }


def _warm_up(optimizer: str, overrides: Row) -> None:
    """Compile once, which loads the imports and the encoder and creates the MLflow store."""
    lm = scripted.create_lm(scripted.ScriptedEngine())
    dspy.configure(lm=lm)
    teleprompter = create_optimizer(optimizer, scripted.match_answer, lm, overrides, auto="light")
    teleprompter.compile(scripted.create_program(), **_create_datasets(training_count=40, validation_count=60))


def _create_datasets(
    training_count: int = TRAINING_COUNT, validation_count: int = VALIDATION_COUNT, word_count: int = 5
) -> Row:
    return {
        "trainset": scripted.create_examples(0, training_count, word_count),
        "valset": scripted.create_examples(training_count, training_count + validation_count, word_count),
    }


def _time_call(function: Callable[[], Any], get_time: Callable[[], float] = time.monotonic) -> tuple[Any, float]:
    start_time = get_time()
    value = function()
    return value, get_time() - start_time


def _get_cpu_time() -> float:
    """Include the child processes of MLflow and the encoder."""
    child_times = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in child_times)
