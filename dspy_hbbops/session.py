"""Opening and closing what `compile` and `select_prompt` share: the journal, the dispatcher and the callbacks."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.errors import JournalError
from dspy_hbbops.core.events import Callback, Event
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.core.resume_hint import add_resume_hint
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.methods.base import Method
from dspy_hbbops.reporting.levels import deduplicate_steps
from dspy_hbbops.reporting.run_report import RunReport, list_other_failures
from dspy_hbbops.reporting.stored.writer import ReportWriter
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.run_identity import verify_run_identity
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.tracking.run import MlflowRun

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackingOptions:
    """What the MLflow run records besides the report. `get_program_state` returns the winner as JSON data."""

    params: Mapping[str, Any]
    datasets: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    get_program_state: Callable[[], Any] | None = None
    secrets: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SessionOptions:
    """`get_identity` is called only if there is a `run_dir`. `describe_example` takes a validation example's index."""

    method: Method
    concurrency: Concurrency
    run_dir: str | Path | None
    get_identity: Callable[[], Mapping[str, Any]]
    describe_example: Callable[[int], str]
    tracking: TrackingOptions | None
    progress: bool
    callbacks: Sequence[Callback]
    describe_training_example: Callable[[int], str] = str


class Session:
    """One start of a run. `build_report` works at any time, also after an exception."""

    def __init__(self, initial_report: RunReport, budget: Budget, options: SessionOptions) -> None:
        self.budget = budget
        self._report = initial_report
        self._options = options
        self._journal = Journal(None)
        self._is_closed = False

    def update_report(self, **changes: Any) -> None:
        """Set fields of `RunReport` that a phase has determined."""
        self._report = dataclasses.replace(self._report, **changes)

    def add_notes(self, notes: Sequence[str]) -> None:
        self.update_report(notes=tuple(dict.fromkeys([*self._report.notes, *notes])))

    def build_report(self) -> RunReport:
        if self._is_closed:
            return self._report
        state = self._report.state
        calls = self._journal.calls.copy()
        winner_examples = list(state.history.evaluations.get(state.winner, ()))
        origins = [origin for choices in state.space.predictors for origin in choices.instruction_origins.values()]
        shown_examples = {index for origin in origins for index in origin.training_indices}
        return dataclasses.replace(
            self._report,
            # A copy, so that the winner of a report that is built during the search stays as it is.
            state=dataclasses.replace(state),
            metric_calls=self.budget.calls,
            usage=self.budget.usage,
            seconds=self.budget.seconds,
            run_dir=self._journal.directory,
            reflection_calls=sum(key.kind is JobKind.REWRITE for key in calls),
            other_failures=list_other_failures(calls),
            example_descriptions={index: self._options.describe_example(index) for index in winner_examples},
            training_descriptions={index: self._options.describe_training_example(index) for index in shown_examples},
        )

    @contextmanager
    def open_dispatcher(self) -> Iterator[JobDispatcher]:
        """However the block ends, the report is completed, the MLflow run is ended and the journal is released."""
        options = self._options
        if isinstance(options.concurrency.executor, ProcessPoolExecutor):
            # Its first call forks, and the children would inherit the journal's lock and unfinished imports.
            options.concurrency.executor.submit(int)
        with closing(Journal(options.run_dir)) as journal:
            if options.run_dir is not None:
                verify_run_identity(journal, options.get_identity(), options.method, replace_if_unused=True)
            self._journal = journal
            report_writer = ReportWriter(RunMetadata(journal), self.build_report)
            report_writer.store_report(is_final=False)
            callbacks: list[Callback] = [report_writer, *options.callbacks]
            mlflow_run = None
            if (tracking := options.tracking) is not None:
                mlflow_run = MlflowRun(
                    RunMetadata(journal),
                    tracking.params,
                    tracking.datasets,
                    tracking.secrets,
                    run_name=self._report.run_name,
                )
                callbacks.append(mlflow_run)
            status = "FINISHED"
            try:
                with ExitStack() as stack:
                    if options.progress:
                        from dspy_hbbops.reporting.progress import ProgressDisplay

                        display = stack.enter_context(closing(ProgressDisplay(self.budget.max_calls)))
                        callbacks.append(_suppress_callback_errors(display))
                    yield stack.enter_context(JobDispatcher(self.budget, journal, options.concurrency, callbacks))
            except BaseException as error:
                status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
                self._report.state.stop_reason = StopReason.INTERRUPTED
                self._report.state.stop_detail = f" by {type(error).__name__}"
                if journal.directory is not None:
                    add_resume_hint(error, "run_dir", journal.directory)
                raise
            finally:
                self._close_run(report_writer, mlflow_run, status)

    def _close_run(self, report_writer: ReportWriter, mlflow_run: MlflowRun | None, status: str) -> None:
        if self._journal.directory is not None:
            self._merge_stored_steps()
        self._report = self.build_report()
        self._is_closed = True
        report_writer.store_report(is_final=True)
        if mlflow_run is not None and self._options.tracking is not None:
            try:
                mlflow_run.finish(self._report, status, self._options.tracking.get_program_state)
            finally:
                self.update_report(mlflow_run_id=mlflow_run.run_id, mlflow_uri=mlflow_run.tracking_uri)
                report_writer.store_report(is_final=True)

    def _merge_stored_steps(self) -> None:
        """A new segment replays nothing, so its report would lack the levels that earlier segments reached."""
        state = self._report.state
        metadata = RunMetadata(self._journal)
        if stored_steps := metadata.steps:
            state.steps = deduplicate_steps([*stored_steps, *state.steps])
        with suppress(JournalError):
            metadata.steps = state.steps


def _suppress_callback_errors(callback: Callback) -> Callback:
    def handle_event(event: Event) -> None:
        try:
            callback(event)
        except Exception:
            logger.debug("The progress display failed.", exc_info=True)

    return handle_event
