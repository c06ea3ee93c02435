"""Keeping the journal's `report` row current, so that even a killed run can be reopened."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from dspy_hbbops.core.events import Event, PhaseStarted, RungScored
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.reporting.stored.encoding import encode_report, has_retrieval
from dspy_hbbops.storage.metadata import RunMetadata

logger = logging.getLogger(__name__)

# After a checkpoint, this multiple of its duration passes before the next, so checkpoints take at most 1% of a run.
CHECKPOINT_INTERVAL_FACTOR = 100


class ReportWriter:
    """A callback that stores checkpoints of the report. It raises no error, because a run does not depend on it."""

    def __init__(self, metadata: RunMetadata, build_report: Callable[[], RunReport]) -> None:
        self._metadata = metadata
        self._build_report = build_report
        self._next_checkpoint_time = 0.0
        self._has_warned = False

    def __call__(self, event: Event) -> None:
        is_due = isinstance(event, RungScored) and time.monotonic() >= self._next_checkpoint_time
        if is_due or isinstance(event, PhaseStarted):
            self.store_report(is_final=False)

    def store_report(self, is_final: bool) -> None:
        if self._metadata.journal.directory is None:
            return
        start_time = time.monotonic()
        try:
            self._write_report(self._build_report(), is_final)
        except Exception as error:
            if not self._has_warned:
                logger.warning("Cannot store the report for load_result (%s).", type(error).__name__)
            self._has_warned = True
        end_time = time.monotonic()
        self._next_checkpoint_time = end_time + CHECKPOINT_INTERVAL_FACTOR * (end_time - start_time)

    def _write_report(self, report: RunReport, is_final: bool) -> None:
        metadata = self._metadata
        state = report.state
        evaluation_count = sum(
            len(outcomes)
            for history in (state.history, state.training_history)
            for candidate, outcomes in history.evaluations.items()
            if not has_retrieval(state.space, candidate)
        )
        stored = metadata.report
        if stored is None:
            # A format 1 run has searched, and has no report.
            is_behind = metadata.segment is not None and state.space.size == 1 and not evaluation_count
        elif _is_up_to_date(stored, report, call_count=len(metadata.journal.calls)):
            return
        else:
            is_behind = evaluation_count < stored["evaluation_count"] <= len(metadata.journal.calls)
        # A resumed run knows less than the journal until its replay has caught up.
        if is_behind and not (is_final and report.is_finished):
            return
        metadata.report = {
            **encode_report(report),
            "evaluation_count": evaluation_count,
            "final_call_count": len(metadata.journal.calls) if is_final else None,
            "is_finished": is_final and report.is_finished,
        }


def _is_up_to_date(stored: Mapping[str, Any], report: RunReport, call_count: int) -> bool:
    """Reopening a finished run makes no call, and must not replace the elapsed time of the start that did."""
    has_new_mlflow_run = report.mlflow_run_id not in (None, stored["mlflow_run_id"])
    return stored["is_finished"] and stored["final_call_count"] == call_count and not has_new_mlflow_run
