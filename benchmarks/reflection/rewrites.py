"""Rewrite each task's original instruction from its failures, with no search, and score every rewrite on test examples.

usage: python -m benchmarks.reflection.rewrites OUTPUT.jsonl
DSPy's cache keeps finished calls, so an interrupted run repeats none.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dspy

from benchmarks.reflection.models import THREAD_COUNT, add_model_arguments, configure_models
from benchmarks.reflection.tasks import TASKS, create_task, score_with_feedback
from dspy_hbbops import HbBoPsOptimizer
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.pool_builder import create_instruction_filter, create_original_space
from dspy_hbbops.teleprompt.candidates.rewriter import Rewriter
from dspy_hbbops.teleprompt.evaluation_jobs import create_evaluator
from dspy_hbbops.teleprompt.inputs import validate_inputs

TRAINING_COUNT = 20
FAILURES_PER_REQUEST = 5


class RewriteExperiment:
    def __init__(self, task_name: str, reflection_lm: dspy.LM) -> None:
        self.task_name = task_name
        self._task = create_task(task_name)
        settings = HbBoPsOptimizer(score_with_feedback, reflection_lm=reflection_lm).settings
        self._inputs = inputs = validate_inputs(
            settings, self._task.program, self._task.trainset, valset=self._task.valset
        )
        self._state = SearchState(create_original_space(inputs), inputs.n_examples)
        self._evaluator = create_evaluator(inputs, inputs.student, lm=inputs.models.default_lm)
        self._examples = list(map(inputs.data.get_training_example, range(inputs.data.training_count)))
        [(name, predictor)] = inputs.student.predictors.items()
        self._rewriter = Rewriter(
            inputs,
            self._state,
            create_evaluator(inputs, inputs.student, lm=reflection_lm),
            banks={name: DemoBank(name, predictor.signature, self._examples, {})},
            filters={name: create_instruction_filter(inputs, name)},
        )

    def create_jobs(self, count: int) -> list[tuple[RewriteRequest, Job]]:
        original = self._state.winner
        outcomes = self._evaluate(self._task.program.signature.instructions, self._examples[:TRAINING_COUNT])
        for index, outcome in enumerate(outcomes):
            self._state.training_history.add_outcome(original, index, outcome)
        failed_indices = [index for index, outcome in enumerate(outcomes) if not outcome.score]
        jobs = []
        for number in range(count):
            start = number * FAILURES_PER_REQUEST % len(failed_indices)
            rotated_indices = failed_indices[start:] + failed_indices[:start]
            request = RewriteRequest(original, tuple(rotated_indices[:FAILURES_PER_REQUEST]))
            key = JobKey.for_candidate(JobKind.REWRITE, original, number)
            jobs.append((request, self._rewriter.create_job(key, request)))
        return jobs

    def create_record(self, request: RewriteRequest, outcome: Outcome, test_count: int) -> dict[str, Any]:
        """A discarded rewrite has no test score."""
        is_kept = self._rewriter.add_rewrite(request, outcome) is not None
        instruction = outcome.detail and outcome.detail["instruction"]
        return {
            "task": self.task_name,
            "test_examples": test_count,
            "original_score": self._score(self._task.program.signature.instructions, test_count),
            "rewrite_score": self._score(instruction, test_count) if is_kept else None,
            "is_kept": is_kept,
            "instruction": instruction,
        }

    def _score(self, instruction: str, test_count: int) -> float | None:
        outcomes = self._evaluate(instruction, self._task.testset[:test_count])
        return statistics.fmean(outcome.score or 0.0 for outcome in outcomes) if outcomes else None

    def _evaluate(self, instruction: str, examples: Sequence[dspy.Example]) -> list[Outcome]:
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            bindings = [[(instruction, [])]] * len(examples)
            return list(executor.map(self._evaluator.evaluate_with_feedback, bindings, examples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rewrites", type=int, default=3, help="for each task")
    parser.add_argument("--test-examples", type=int, default=30)
    add_model_arguments(parser)
    arguments = parser.parse_args()
    reflection_lm = configure_models(arguments)
    experiments = [RewriteExperiment(name, reflection_lm) for name in arguments.tasks]
    requests = [
        (experiment, request, job)
        for experiment in experiments
        for request, job in experiment.create_jobs(arguments.rewrites)
    ]
    # Concurrent requests share each pass over the model's weights.
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        futures = [executor.submit(job.function, *job.arguments) for _, _, job in requests]
    with arguments.output.open("w") as output:
        for (experiment, request, _), future in zip(requests, futures, strict=True):
            record = experiment.create_record(request, future.result(), arguments.test_examples)
            print(json.dumps({"model": arguments.model, "dtype": arguments.dtype, **record}), file=output, flush=True)


if __name__ == "__main__":
    main()
