"""Recording a score table: a compile that scores its whole pool on every example."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dspy
from pydantic_core import to_jsonable_python

from dspy_hbbops.benchmark.mipro import FIXED_POOL_OPTIONS, MIPRO_DEMO_CAP
from dspy_hbbops.benchmark.replay.score_tables import write_table
from dspy_hbbops.benchmark.task import Task
from dspy_hbbops.core.budget import MAX_METRIC_CALLS
from dspy_hbbops.core.errors import HbBoPsError, InputError
from dspy_hbbops.core.inputs import read_list, validate_integer
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.baselines.prefix_search import Batches, PrefixSearch
from dspy_hbbops.methods.baselines.proposers import pick_first, propose_and_evaluate
from dspy_hbbops.result import Result
from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer

RUN_DIRECTORY_SUFFIX = ".run"
# The demo count is not searched, so that all prompts of a table cost about the same.
DEFAULT_OPTIONS: dict[str, Any] = {"max_bootstrapped_demos": MIPRO_DEMO_CAP, "max_labeled_demos": MIPRO_DEMO_CAP}


@dataclass(frozen=True)
class Exhaustive(Method):
    """Scores the original and then random prompts, `prompt_count` in all, on every example."""

    # repr=False keeps it out of the run's identity, so that a table can be extended.
    prompt_count: int = field(repr=False)

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return [n_examples]

    def start(self, problem: Problem) -> Search:
        return PrefixSearch(problem, self._generate_batches)

    def _generate_batches(self, search: PrefixSearch) -> Batches:
        yield from propose_and_evaluate(search, pick_first, self.prompt_count, search.problem.n_examples)
        search.stop_reason = StopReason.TABLE_COMPLETE


def record_table(task: Task, path: Path, max_examples: int, max_prompts: int) -> Result:
    """Write a table to `path`, sampling a pool of more than `max_prompts`. The journal beside `path` resumes it."""
    max_examples = validate_integer("examples", max_examples, minimum=1)
    max_prompts = validate_integer("prompts", max_prompts, minimum=2)
    run_directory = path.with_suffix(RUN_DIRECTORY_SUFFIX)
    if path.exists() and not run_directory.exists():
        raise InputError(f"{path} already exists, and has no journal to resume from. Choose another --output.")
    arguments = _select_scored_examples(task.arguments, max_examples)
    # A tenth of the budget may go to bootstrapping.
    max_calls = min(MAX_METRIC_CALLS, max(4, max_prompts) * len(arguments["valset"]) * 10 // 9 + 10)
    required_options: dict[str, Any] = {
        **FIXED_POOL_OPTIONS,
        "max_metric_calls": max_calls,
        "method": Exhaustive(max_prompts),
        "mlflow": False,
        "run_dir": run_directory,
    }
    optimizer = HbBoPsOptimizer(task.metric, **DEFAULT_OPTIONS | task.options | required_options)
    optimizer.compile(task.program, **arguments)
    result = optimizer.result
    assert result is not None
    _write_scores(result, path, task.name, max_prompts)
    return result


def _select_scored_examples(arguments: Mapping[str, Any], max_examples: int) -> dict[str, Any]:
    """Return `compile`'s arguments, with a valset from the task's valset, its testset or its trainset."""
    for name in ("valset", "testset"):
        if arguments.get(name) is not None:
            return {**arguments, "valset": read_list(name, arguments[name])[:max_examples], "testset": None}
    trainset = read_list("trainset", arguments["trainset"])
    step = max(1, len(trainset) // max_examples)
    return {**arguments, "trainset": trainset, "valset": trainset[::-step][:max_examples]}


def _write_scores(result: Result, path: Path, task_name: str, max_prompts: int) -> None:
    state = result.report.state
    history = state.history
    complete_candidates = (
        candidate for candidate in history.evaluations if history.get_prefix_length(candidate) == state.n_examples
    )
    scores = {
        candidate: history.get_scores(candidate, range(state.n_examples), history.floor)
        for candidate in itertools.islice(complete_candidates, max_prompts)
    }
    if len(scores) < min(max_prompts, state.space.size):
        raise HbBoPsError(f"Only {len(scores):,} prompts were scored ({result.stop_reason}), so no table was written.")
    predictors = [
        PredictorChoices.from_values(
            choices.name, choices.instructions, [list(map(_encode_demo, demos)) for demos in choices.demo_values]
        )
        for choices in state.space.predictors
    ]
    description = {"name": path.stem, "task": task_name, "model": dspy.settings.lm.model}
    write_table(path, description, SearchSpace(predictors), scores)


def _encode_demo(demo: Mapping[str, Any]) -> Any:
    return to_jsonable_python({name: value for name, value in demo.items() if name != "augmented"}, fallback=str)
