"""The jobs that call an LM. They run in a worker thread or, pickled, in another process."""

import dataclasses
import functools
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dspy

from dspy_hbbops.core.outcome import CREDENTIAL_IN_REPLY, TRUNCATED_REPLY, Failure, Outcome
from dspy_hbbops.core.secrets import contains_secret, get_environment_secrets
from dspy_hbbops.runtime.failures import check_outcome, create_failure, create_service_failure
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind
from dspy_hbbops.teleprompt.copying import Copier
from dspy_hbbops.teleprompt.error_recorder import is_progress_bar_race
from dspy_hbbops.teleprompt.example_run import ExampleRun
from dspy_hbbops.teleprompt.job_context import JobContext
from dspy_hbbops.teleprompt.memoization_check import MemoizationCheck
from dspy_hbbops.teleprompt.metric import Metric
from dspy_hbbops.teleprompt.pickling import pickle_without_history
from dspy_hbbops.teleprompt.program_template import Binding, ProgramTemplate, find_secrets

# These belong to one call or one stream, and each job gets its own.
UNSHARED_SETTINGS = ("trace", "usage_tracker", "caller_modules", "caller_predict", "send_stream", "stream_listeners")
GENERATION_SUBJECT = "an instruction proposal"

# Builds an outcome's detail from a finished run and the known credentials.
DetailFunction = Callable[[ExampleRun, frozenset[str]], Any]


def get_worker_settings(**overrides: Any) -> dict[str, Any]:
    """Return the caller's DSPy settings with `overrides`, for use in a job."""
    all_settings = {**dspy.settings.copy(), **overrides}
    settings = {name: value for name, value in all_settings.items() if name not in UNSHARED_SETTINGS}
    # MLflow's autolog would trace every call, at 24 ms each.
    callbacks = [item for item in settings["callbacks"] or () if not type(item).__module__.startswith("mlflow.")]
    return {**settings, "callbacks": callbacks, "send_stream": None}


class ProgramEvaluator:
    """Runs jobs under fixed DSPy settings. Each job has its own copy of the program and of the example.

    Every job method returns an Outcome, or raises ServiceFailure if a service may be the cause of its result.

    Args:
        template: The program.
        metric: Scores its predictions.
        settings: From `get_worker_settings`.
        secrets: The credentials to keep out of outcomes, besides those that the program and the metric hold.
        tracker: The caller's usage tracker, or None.
    """

    def __init__(
        self,
        template: ProgramTemplate,
        metric: Metric,
        settings: Mapping[str, Any],
        secrets: frozenset[str],
        tracker: Any,
    ) -> None:
        self._template = template
        self._metric = metric
        self._settings = settings
        self._secrets = secrets | template.secrets | find_secrets(metric.function)
        self._tracker = tracker
        self._metric_has_judges = _has_judges(metric.function)
        self._memoization_check = MemoizationCheck()

    def evaluate_example(self, binding: Binding, example: dspy.Example, keep_trace: bool = False) -> Outcome:
        """The detail is the answer. With `keep_trace`, the metric gets the trace and the detail holds demos."""
        get_detail = ExampleRun.get_demo_detail if keep_trace else ExampleRun.get_answer_detail
        return self._evaluate(binding, example, get_detail, keeps_trace=keep_trace, passes_trace=keep_trace)

    def evaluate_with_feedback(
        self, binding: Binding, example: dspy.Example, perfect_score: float | None = None
    ) -> Outcome:
        """The detail is the answer, the metric's feedback and one step of each predictor, also after a failure.

        The metric is called again for each predictor if the score is below `perfect_score`; by default, if the score
        is neither 1 nor 100.
        """
        get_detail = functools.partial(ExampleRun.get_feedback_detail, perfect_score=perfect_score)
        return self._evaluate(binding, example, get_detail, keeps_trace=True)

    def evaluate_with_prediction(self, binding: Binding, example: dspy.Example) -> Outcome:
        """The detail is the answer and the prediction for `decode_prediction`, or None if the program raised."""
        return self._evaluate(binding, example, ExampleRun.get_prediction_detail)

    def generate_text(self, write: Callable[..., Any], *arguments: Any) -> Outcome:
        """The detail is the JSON data that `write` returns. A truncated reply or one with a credential is a failure."""
        # DSPy reports why a call with a text prompt ended only in its history.
        history_size = self._settings.get("max_history_size") or 1
        job = JobContext({**self._settings, "disable_history": False, "max_history_size": history_size})
        detail = error = None
        with self._run_job(job):
            try:
                detail = write(*arguments)
            except Exception as raised:
                error = raised
        secrets = self._secrets | job.meter.secrets
        failure = None
        if job.meter.errors.is_truncated:
            failure = Failure("answer", TRUNCATED_REPLY, "The reply was truncated at max_tokens.", GENERATION_SUBJECT)
        elif error is not None:
            failure = create_failure(error, "program", GENERATION_SUBJECT, secrets)
        elif contains_secret(json.dumps(detail, ensure_ascii=False), secrets):
            failure = Failure("answer", CREDENTIAL_IN_REPLY, "The reply contains a credential.", GENERATION_SUBJECT)
        outcome = Outcome(failure=failure, usage=job.meter.usage, detail=None if failure else detail)
        # `write` may catch a rejected request on purpose, and send another.
        caught_errors = job.meter.errors.get_errors(include_request_errors=error is not None)
        return check_outcome(outcome, _list_errors(error, caught_errors), secrets)

    def _evaluate(
        self,
        binding: Binding,
        example: dspy.Example,
        get_detail: DetailFunction,
        *,
        keeps_trace: bool = False,
        passes_trace: bool = False,
    ) -> Outcome:
        job = JobContext(self._settings, keeps_trace)
        program = job.create_program(self._template, binding)
        metric = self._metric
        if self._metric_has_judges:
            metric = metric.replace_function(job.copy_judges(metric.function))
        run = ExampleRun(metric, example)
        was_predicted = self._memoization_check.was_predicted(example)
        error = None
        with self._run_job(job):
            try:
                with job.enter_program_context(program):
                    run.run_program(program)
                run.run_metric(passes_trace)
            except Exception as raised:
                error = raised
            detail = get_detail(run, self._secrets | job.meter.secrets)
        secrets = self._secrets | job.meter.secrets
        outcome = Outcome(run.score, usage=job.meter.usage, detail=detail)
        if error is None:
            self._memoization_check.record_evaluation(example, was_predicted, job.has_predictor_calls)
        elif is_progress_bar_race(error):
            symptom = Symptom(SymptomKind.TRANSIENT_ERROR, "two dspy.Parallel calls collided in tqdm")
            raise create_service_failure(symptom, type(error).__name__, outcome.usage)
        else:
            outcome = dataclasses.replace(outcome, failure=create_failure(error, run.stage, example, secrets))
        return check_outcome(outcome, _list_errors(error, job.meter.errors.get_errors()), secrets)

    @contextmanager
    def _run_job(self, job: JobContext) -> Iterator[None]:
        """Enter the job's context. Afterward, wait for its last calls and add its usage to the caller's tracker."""
        try:
            with job.open_context():
                yield
            job.meter.close()
        finally:
            if self._tracker is not None:
                for model, entries in list(job.meter.usage_data.items()):
                    # `setdefault` is atomic, and a defaultdict's lookup is not.
                    self._tracker.usage_data.setdefault(model, []).extend(entries)

    @functools.cached_property
    def _pickled(self) -> tuple[bytes, frozenset[str]]:
        payload = pickle_without_history((self._template.program, self._metric, dict(self._settings)))
        # A worker needs to recognize only the credentials that it receives, and those in its own environment.
        return payload, frozenset(secret for secret in self._secrets if secret.encode(errors="replace") in payload)

    def __reduce__(self) -> tuple[Callable[..., "ProgramEvaluator"], tuple[bytes, frozenset[str]]]:
        return _unpickle_evaluator, self._pickled


@functools.lru_cache(maxsize=8)
def _unpickle_evaluator(payload: bytes, secrets: frozenset[str]) -> ProgramEvaluator:
    program, metric, settings = pickle.loads(payload)
    template = ProgramTemplate("program", program, finds_nested_predictors=False)  # The sender has found them.
    evaluator = ProgramEvaluator(template, metric, settings, secrets | get_environment_secrets(), tracker=None)
    vars(evaluator)["_pickled"] = (payload, secrets)
    return evaluator


def _has_judges(metric_function: Any) -> bool:
    """Return whether the metric holds a predictor or an LM in its attributes or its closure."""
    copier = Copier(copies_state=False)
    copier.copy_value(metric_function)
    return any(isinstance(value, dspy.Predict | dspy.BaseLM) for value in copier.visited_values)


def _list_errors(raised_error: Exception | None, caught_errors: list[BaseException]) -> list[BaseException]:
    other_errors = [error for error in caught_errors if error is not raised_error]
    return other_errors if raised_error is None else [raised_error, *other_errors]
