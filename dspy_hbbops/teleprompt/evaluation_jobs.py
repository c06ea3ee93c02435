"""Creating the evaluators of a compile, and the jobs that score a candidate on an example."""

from typing import Any

import dspy

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidate_programs import CandidatePrograms
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator, get_worker_settings
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.lm_view import PREFIX_WAIT_SETTING
from dspy_hbbops.teleprompt.prefix_warming import get_max_wait
from dspy_hbbops.teleprompt.program_template import Binding, ProgramTemplate


def create_evaluator(inputs: CompileInputs, template: ProgramTemplate, **dspy_settings: Any) -> ProgramEvaluator:
    """Return an evaluator that runs `template` under the caller's DSPy settings, with `dspy_settings` on top."""
    if inputs.settings.max_cost is not None:  # DSPy reports a call's cost only in its history.
        dspy_settings |= {"disable_history": False, "max_history_size": dspy.settings.max_history_size or 100}
    dspy_settings[PREFIX_WAIT_SETTING] = get_max_wait(inputs.settings.get_concurrency().call_timeout)
    # An executor's workers cannot reach the caller's usage tracker.
    tracker = dspy.settings.usage_tracker if inputs.settings.executor is None else None
    worker_settings = get_worker_settings(**dspy_settings)
    return ProgramEvaluator(template, inputs.metric, worker_settings, inputs.models.secrets, tracker)


class EvaluationJobs:
    def __init__(self, inputs: CompileInputs, programs: CandidatePrograms, evaluator: ProgramEvaluator) -> None:
        self._data = inputs.data
        self._programs = programs
        self.get_binding = programs.get_binding
        self._evaluator = evaluator
        peer_options = inputs.settings.peer_options
        self._perfect_score = peer_options.perfect_score
        needs_predictions = inputs.settings.dataset_metric is not None or peer_options.track_best_outputs
        self._evaluate = evaluator.evaluate_with_prediction if needs_predictions else evaluator.evaluate_example

    def create_job(self, key: JobKey, candidate: Candidate, example_index: int) -> Job:
        data = self._data
        if key.kind is JobKind.TRAINING:
            binding = self._programs.get_binding(candidate, excluded_key=data.get_training_key(example_index))
            arguments = (binding, data.get_training_example(example_index), self._perfect_score)
            return Job(key, self._evaluator.evaluate_with_feedback, arguments)
        binding = self._programs.get_binding(candidate, excluded_key=data.get_validation_key(example_index))
        return self.create_validation_job(key, binding, example_index)

    def create_validation_job(self, key: JobKey, binding: Binding, example_index: int) -> Job:
        return Job(key, self._evaluate, (binding, self._data.get_validation_example(example_index)))
