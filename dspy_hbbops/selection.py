"""`select_prompt`: the search without DSPy."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from dspy_hbbops.core.budget import Budget, get_final_sample_size
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.events import Callback, validate_callbacks
from dspy_hbbops.core.inputs import read_list, read_texts, validate_integer
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome, parse_score
from dspy_hbbops.core.prompt import Prompt
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.secrets import get_environment_secrets
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.methods.base import Method, ProblemSize
from dspy_hbbops.methods.registry import DEFAULT_METHOD, get_method_name, resolve_method
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.result import Result
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.failures import check_outcome, create_failure, format_value
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.run_identity import get_method_identity
from dspy_hbbops.runtime.search_loop import SearchLoop, SearchOptions
from dspy_hbbops.runtime.stale_scores import track_fingerprint
from dspy_hbbops.session import Session, SessionOptions, TrackingOptions
from dspy_hbbops.storage.fingerprint import compute_digest, get_code_identity
from dspy_hbbops.surrogates.encoders import DEFAULT_ENCODER, Encoder, EncoderSpec

ScoreFunction = Callable[[Prompt, Any], Any]


def select_prompt(
    instructions: Iterable[str],
    demo_sets: Iterable[Iterable[Mapping[str, Any]]],
    examples: Iterable[Any],
    score: ScoreFunction,
    max_metric_calls: int = 2000,
    method: str | Method = DEFAULT_METHOD,
    seed: int = 0,
    *,
    pairs: Iterable[tuple[int, int]] | None = None,
    original: tuple[int, int] | None = None,
    max_seconds: float | None = None,
    encoder: EncoderSpec = DEFAULT_ENCODER,
    num_threads: int | None = None,
    executor: Executor | None = None,
    call_timeout: float | None = Concurrency.call_timeout,
    outage_seconds: float | None = Concurrency.outage_seconds,
    progress: bool = False,
    mlflow: bool = False,
    run_dir: str | Path | None = None,
    callbacks: Sequence[Callback] | None = None,
) -> Result:
    """Find the instruction and demo set with the highest expected score, in a fixed pool.

    Args:
        instructions: The instructions to choose from.
        demo_sets: The demo sets to choose from, each a list of dicts.
        examples: The validation examples, of any type.
        score: `score(prompt, example)` returns a bool or a number. Higher is better.
        max_metric_calls: A cap on calls of `score`. Only retries in an outage and probes on resuming exceed it.
        method: A method's name, or a method composed from `dspy_hbbops.parts`.
        seed: Seeds the order of the examples and the search.
        pairs: The only pairs of an instruction index and a demo set index in the pool.
        original: A pair that is kept unless the evidence favors another.
        max_seconds: Seconds after which the best prompt so far is returned.
        encoder: For methods that embed prompts: a sentence-transformers name, a directory or a function of texts.
        num_threads: The number of calls in flight. By default calls run in the caller's thread.
        executor: Runs the calls in place of threads.
        call_timeout: Seconds after which a call that hangs is made again. It needs `num_threads` or `executor`.
        outage_seconds: For how long a failing service is retried. None retries without a limit.
        progress: Show a progress bar on a terminal.
        mlflow: Log the run to MLflow.
        run_dir: The journal's directory. An earlier run's directory resumes it. By default nothing is written.
        callbacks: Functions of an event. One that returns True stops the search.

    Returns:
        The result.

    Raises:
        InputError: An argument cannot be used.
        ScoringError: `score` fails on everything.
        ServiceError: A service that `score` calls refused it or stayed down. Like any exception that ends the search,
            it carries the best prompt so far as its `result`.
        JournalError: The journal is in use, damaged, or belongs to another run, or its scores are stale.
    """
    if not callable(score):
        raise InputError(f"score must be a function of a prompt and an example, got {score!r}.")
    callbacks = validate_callbacks(callbacks)
    choices = PredictorChoices.from_values(
        "prompt", read_texts("instructions", instructions), _read_demo_sets(demo_sets)
    )
    space = _create_space(choices, pairs, original)
    rows = read_list("examples", examples)
    seed = validate_integer("seed", seed, minimum=0)
    resolved_method = resolve_method(method)
    budget = Budget(max_metric_calls, max_seconds=max_seconds)
    concurrency = Concurrency.from_arguments(num_threads, executor, call_timeout, outage_seconds)

    def get_problem_size(max_calls: int) -> ProblemSize:
        baseline_calls = 0 if space.original is None else get_final_sample_size(len(rows), max_calls)
        return ProblemSize(len(rows), space.size, baseline_calls)

    resolved_method.check_budget(get_problem_size, budget.max_calls)
    search_options = SearchOptions(resolved_method, seed, Encoder(encoder) if resolved_method.needs_encoder else None)
    shuffled_rows = [rows[index] for index in np.random.default_rng([seed, 0]).permutation(len(rows))]
    secrets = get_environment_secrets()

    def create_evaluation_job(key: JobKey, candidate: Candidate, example_index: int) -> Job:
        worker_secrets = secrets if executor is None else ()
        arguments = (score, choices.get_prompt(*candidate), shuffled_rows[example_index], worker_secrets)
        return Job(key, _evaluate_prompt, arguments)

    def get_identity() -> dict[str, Any]:
        return {
            "entry point": "select_prompt",
            "instructions": compute_digest(choices.instructions),
            "demo_sets": compute_digest(choices.demo_values),
            "pairs": compute_digest([space.allowed, space.original]),
            "examples": compute_digest(rows),
            **get_code_identity("score", score),
            "seed": seed,
            **get_method_identity(resolved_method, encoder),
        }

    method_name = get_method_name(method)
    params = {"method": method_name, "seed": seed, "max_metric_calls": budget.max_calls, "max_seconds": max_seconds}
    session_options = SessionOptions(
        method=resolved_method,
        concurrency=concurrency,
        run_dir=run_dir,
        get_identity=get_identity,
        describe_example=lambda index: format_value(shuffled_rows[index], secrets),
        tracking=TrackingOptions(params, {"validation": rows}) if mlflow else None,
        progress=progress,
        callbacks=callbacks,
    )
    state = SearchState(space, len(rows))
    session = Session(RunReport(state, method_name), budget, session_options)
    try:
        with session.open_dispatcher() as dispatcher, track_fingerprint(dispatcher, [score]) as score_check:
            score_check.verify_scores(create_evaluation_job, space.shape)
            SearchLoop(state, dispatcher, create_evaluation_job, search_options).run()
    except BaseException as error:
        vars(error)["result"] = Result(session.build_report())
        raise
    return Result(session.build_report())


def _evaluate_prompt(score: ScoreFunction, prompt: Prompt, example: Any, secrets: Collection[str]) -> Outcome:
    try:
        return Outcome(parse_score(score(prompt, example)))
    except Exception as error:
        secrets = secrets or get_environment_secrets()  # A remote worker has its own.
        return check_outcome(Outcome(failure=create_failure(error, "metric", example, secrets)), [error], secrets)


def _read_demo_sets(demo_sets: Iterable[Iterable[Mapping[str, Any]]]) -> list[list[Mapping[str, Any]]]:
    listed_sets = read_list("demo_sets", demo_sets, may_be_empty=True)
    demo_lists = [read_list("each demo set", demos, may_be_empty=True) for demos in listed_sets]
    for demo in (demo for demos in demo_lists for demo in demos):
        if not hasattr(demo, "items"):
            raise InputError(f"Demos must be dicts, got {format_value(demo, ())}.")
    return demo_lists or [[]]


def _create_space(
    choices: PredictorChoices, pairs: Iterable[tuple[int, int]] | None, original: tuple[int, int] | None
) -> SearchSpace:
    def validate_pair(pair: Any) -> Candidate:
        if np.shape(pair) != (2,):
            raise InputError(f"Expected a pair of an instruction index and a demo set index, got {pair!r}.")
        instruction_index = validate_integer("an instruction index", pair[0], 0, len(choices.instructions) - 1)
        demo_set_index = validate_integer("a demo set index", pair[1], 0, len(choices.demo_sets) - 1)
        return Candidate((instruction_index, demo_set_index))

    original_candidate = None if original is None else validate_pair(original)
    if pairs is None:
        return SearchSpace([choices], original=original_candidate)
    allowed = list(map(validate_pair, read_list("pairs", pairs)))
    if original_candidate is not None:
        allowed.append(original_candidate)
    return SearchSpace([choices], list(dict.fromkeys(allowed)), original_candidate)
