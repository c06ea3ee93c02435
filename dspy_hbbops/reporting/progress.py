"""The progress bar. It shows nothing unless standard error is a terminal or a notebook."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from dspy_hbbops.core.events import Event, PhaseStarted, RungScored, Spent
from dspy_hbbops.reporting.formatting import format_score

PHASE_LABELS = {
    "bootstrap": "Bootstrapping",
    "propose": "Proposing",
    "search": "Searching",
    "retrieval": "Measuring retrieval",
    "test": "Testing",
}


class ProgressDisplay:
    def __init__(self, max_calls: int) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.completed:,}/{task.total:,} calls{task.fields[rung]}{task.fields[best]}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task_id = self._progress.add_task("Starting", total=max_calls, rung="", best="")
        self._progress.start()

    def __call__(self, event: Event) -> None:
        if isinstance(event, PhaseStarted):
            self._progress.update(self._task_id, description=PHASE_LABELS.get(event.name, event.name.capitalize()))
        elif isinstance(event, Spent):
            self._progress.update(self._task_id, completed=event.metric_calls)
        elif isinstance(event, RungScored):
            self._show_rung(event)

    def close(self) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def _show_rung(self, rung: RungScored) -> None:
        if rung.steps:
            self._progress.update(self._task_id, rung=f" | rung {max(step.level for step in rung.steps)}")
        # A method with a model selects its examples, so its leader's random sample can be a single example.
        if rung.estimate is not None:
            self._progress.update(self._task_id, best=f" | best {format_score(rung.estimate)} (est.)")
        elif measured := rung.measured:
            self._progress.update(self._task_id, best=f" | best {format_score(measured.mean)} on {measured.examples}")
