"""What a search found, what it cost and how far to trust it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Failure, Usage
from dspy_hbbops.core.prompt import Prompt
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.prompt_diff import format_prompt_diff
from dspy_hbbops.reporting.run_report import DEFAULT_MARGIN, RunReport
from dspy_hbbops.reporting.stored.reader import load_report
from dspy_hbbops.reporting.summary import format_summary

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from dspy_hbbops.tracking.model import ModelFiles, ModelOptions

ProgramBuilder = Callable[[Candidate], Any]


@dataclass(frozen=True)
class Cheapest:
    """`estimated_loss` is the model's estimate of how far below the winner this prompt scores."""

    prompt: Prompt
    program: Any
    tokens_per_call: float
    estimated_loss: float


class Result:
    """The outcome of a run. Scores are on the metric's own scale.

    A pickled result keeps everything except the programs, whose LMs can hold credentials.
    """

    def __init__(
        self,
        report: RunReport,
        build_program: ProgramBuilder | None = None,
        build_retrieval_program: Callable[[], Any] | None = None,
        export_model: "Callable[[Any, ModelOptions], ModelFiles] | None" = None,
    ) -> None:
        self.report = report
        self._build_program = build_program
        self._build_retrieval_program = build_retrieval_program
        self._export_model = export_model

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.report,)

    @cached_property
    def program(self) -> Any:
        """The program with the winning prompt. None after `select_prompt` or `load_result`."""
        return self._build_program and self._build_program(self.winner)

    @cached_property
    def retrieval_program(self) -> Any:
        """The program that retrieves its demos for each input, if that measured clearly better. Otherwise None."""
        retrieval = self.report.retrieval
        if retrieval is None or not retrieval.is_better or self._build_retrieval_program is None:
            return None
        return self._build_retrieval_program()

    @property
    def winner(self) -> Candidate:
        return self.report.winner

    @property
    def prompts(self) -> dict[str, Prompt]:
        """The winning prompt of each predictor."""
        return self.report.prompts

    @property
    def best(self) -> Prompt:
        """The winning prompt; with several predictors, the first one's."""
        return next(iter(self.prompts.values()))

    @property
    def measured(self) -> Measurement | None:
        """The winner's mean on a random sample of the validation examples. Selection biases it upward."""
        return self.report.measured

    @property
    def score(self) -> float | None:
        return measured.mean if (measured := self.measured) else None

    @property
    def kept_original(self) -> bool:
        return self.report.kept_original

    @property
    def test(self) -> PairedComparison | None:
        return self.report.test

    @property
    def method(self) -> str:
        return self.report.method

    @property
    def metric_calls(self) -> int:
        return self.report.metric_calls

    @property
    def reflection_calls(self) -> int:
        """The number of requests to rewrite an instruction."""
        return self.report.reflection_calls

    @property
    def test_calls(self) -> int:
        return self.report.test_calls

    @property
    def usage(self) -> Usage:
        return self.report.usage

    @property
    def seconds(self) -> float:
        return self.report.seconds

    @property
    def stop_reason(self) -> str:
        return self.report.stop_reason

    @property
    def failures(self) -> list[tuple[int, Failure]]:
        """The count and one example of each kind of candidate failure."""
        return self.report.failures

    @property
    def notes(self) -> list[str]:
        return list(self.report.notes)

    @property
    def run_dir(self) -> Path | None:
        return self.report.run_dir

    @property
    def mlflow_run_id(self) -> str | None:
        return self.report.mlflow_run_id

    @property
    def mlflow_uri(self) -> str | None:
        return self.report.mlflow_uri

    def cheapest(self, margin: float = DEFAULT_MARGIN) -> Cheapest:
        """Find the prompt with the fewest tokens per call that probably scores within `margin` of the winner.

        Args:
            margin: The acceptable loss, on the metric's scale.

        Returns:
            The prompt, its program, its tokens per call and its estimated loss. It can be the winner.

        Raises:
            InputError: `margin` is negative.
        """
        if not margin >= 0:
            raise InputError(f"margin must be zero or more, got {margin!r}.")
        estimates = self.report.estimates
        candidate, loss = estimates.find_cheapest(margin)
        prompt = next(iter(self.report.state.space.get_prompts(candidate).values()))
        program = self._build_program and self._build_program(candidate)
        return Cheapest(prompt, program, estimates.tokens.means[candidate], loss)

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """Build the tables that docs/reports.md describes.

        Returns:
            `leaderboard`, `lineage`, `effects`, `demo_effects`, `fidelity_levels`, `winner_examples`, `test_examples`
            and `failures`. A table that does not apply has its columns and no rows.
        """
        from dspy_hbbops.reporting.tables import build_tables

        return build_tables(self.report)

    def plots(self) -> dict[str, "Figure"]:
        """Draw the plots that docs/reports.md describes.

        Returns:
            `progress`, `fidelity_levels`, `grid`, `effects` and `cost`, and `lineage` if the pool grew.
        """
        from dspy_hbbops.reporting.plots import build_plots

        return build_plots(self.report)

    def diff(self) -> str:
        """Return the winner's difference from the original as a unified diff."""
        return format_prompt_diff(self.report)

    def register_prompt(self, name: str) -> list[Any]:
        """Add the winning prompt to MLflow's prompt registry.

        Args:
            name: The registered name. With several predictors, each gets `name.PREDICTOR`.

        Returns:
            The new `PromptVersion` of each predictor.

        Raises:
            MlflowException: The registry refused or could not be reached.
        """
        from dspy_hbbops.tracking.registry import register_prompts

        return register_prompts(self.report, name)

    def log_model(
        self,
        name: str = "model",
        *,
        program: Any = None,
        create_student: Callable[[], Any] | None = None,
        create_lm: Callable[[], Any] | None = None,
        code_paths: Sequence[str | Path] = (),
        input_example: Mapping[str, Any] | None = None,
    ) -> str:
        """Log the winner as an MLflow model with a signature and an input example. It makes no LM call.

        Args:
            name: The model's name in MLflow.
            program: Another program of this result to log instead, such as `retrieval_program`.
            create_student: A function that returns the student. Needed if the student is not a `dspy.Predict`, a
                `dspy.ChainOfThought` or a class that can be called without arguments.
            create_lm: A function that returns the LM. By default the LM's settings are stored, without `api_key`.
            code_paths: Files and packages to store whole. Of your other code, only the definitions in use are copied.
            input_example: The inputs of one call. By default those of the first training example.

        Returns:
            The URI for `mlflow.pyfunc.load_model` and `mlflow models serve`.

        Raises:
            InputError: The result has no program, or the program cannot be rebuilt or contains a credential.
            MlflowException: The tracking store refused or could not be reached.
        """
        from dspy_hbbops.tracking.model import ModelOptions, log_model

        if self._export_model is None:
            raise InputError("This result has no program to log. Use the result of compile, which can resume run_dir.")
        options = ModelOptions(create_student, create_lm, code_paths, input_example)
        model_files = self._export_model(self.program if program is None else program, options)
        return log_model(self.report, name, model_files, code_paths)

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as JSON data."""
        return self.report.to_dict()

    def __repr__(self) -> str:
        return format_summary(self.report)

    def _repr_html_(self) -> str:
        from dspy_hbbops.reporting.html_report import render_html_report

        return render_html_report(self.report, self.tables(), self.plots())


def load_result(run_dir: str | Path) -> Result:
    """Reopen a run with no program, data or LM. It changes nothing on disk, so the run may be in progress.

    Args:
        run_dir: The `run_dir` of `compile` or `select_prompt`.

    Returns:
        The result, without programs. For a killed run, it is as of the last checkpoint.

    Raises:
        JournalError: `run_dir` has no journal of such a run, or the journal is damaged or from a later release.
    """
    return Result(load_report(run_dir))
