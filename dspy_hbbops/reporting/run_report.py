"""Everything that is known about a run, as plain data. The renderers take nothing else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import NO_USAGE, Failure, Outcome, Usage
from dspy_hbbops.core.prompt import Prompt
from dspy_hbbops.core.search_state import SearchState, StopReason
from dspy_hbbops.core.secrets import get_environment_secrets
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.token_counts import InputTokens, compare_input_tokens

if TYPE_CHECKING:
    from dspy_hbbops.reporting.estimates import Estimates

SUMMARY_FORMAT_VERSION = 1
DEFAULT_MARGIN = 0.01


@dataclass(frozen=True)
class HeldOutExample:
    """One test example with the outcomes of the original and the winner.

    Attributes:
        description: A short text of the example's inputs.
        labels: The example's expected outputs as short texts, by field name.
    """

    description: str
    labels: Mapping[str, str]
    original: Outcome
    winner: Outcome


@dataclass(frozen=True)
class RetrievalMeasurement:
    """Retrieved demos against the best prompt with fixed demos, on the same validation examples.

    Attributes:
        demo_count: The number of demos that are retrieved for each input.
        comparison: Its `winner` is the mean with retrieval, and its `original` the mean without.
        is_better: Whether retrieval is clearly better, so that `Result.retrieval_program` holds it.
        input_tokens: The mean input tokens per call with retrieval, if the LM reported them.
    """

    demo_count: int
    comparison: PairedComparison
    is_better: bool
    input_tokens: float | None = None


@dataclass(frozen=True)
class DatasetScores:
    """The name of a `dataset_metric`, and its value for each finalist on the validation examples."""

    name: str
    finalists: Mapping[Candidate, Measurement] = field(default_factory=dict)


@dataclass(frozen=True)
class RunReport:
    """Scores are on the metric's own scale.

    Attributes:
        other_failures: Failures outside `state.history`, such as in bootstrapping, rewriting and testing.
        example_descriptions: A short text for each validation example that the winner was scored on, by index.
        training_descriptions: The same for the training examples that were shown to rewrites.
        dataset_scores: If present, `test` holds values of the dataset metric.
        has_prompt_texts: False for a format 1 journal, whose prompts are in part placeholders.
        secrets: Credentials that the renderers redact, besides the environment's. They are never pickled.
    """

    state: SearchState
    method: str
    metric_calls: int = 0
    usage: Usage = NO_USAGE
    seconds: float = 0.0
    test: PairedComparison | None = None
    test_calls: int = 0
    run_dir: Path | None = None
    mlflow_run_id: str | None = None
    mlflow_uri: str | None = None
    notes: Sequence[str] = ()
    other_failures: Sequence[Failure] = ()
    example_descriptions: Mapping[int, str] = field(default_factory=dict)
    training_descriptions: Mapping[int, str] = field(default_factory=dict)
    reflection_calls: int = 0
    test_examples: Sequence[HeldOutExample] = ()
    retrieval: RetrievalMeasurement | None = None
    dataset_scores: DatasetScores | None = None
    run_name: str = "HbBoPs"
    has_prompt_texts: bool = True
    secrets: frozenset[str] = field(default=frozenset(), repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "secrets": frozenset()}

    def get_secrets(self) -> frozenset[str]:
        return self.secrets | get_environment_secrets()

    @property
    def winner(self) -> Candidate:
        return self.state.winner

    @property
    def roles(self) -> dict[str, Candidate]:
        original = self.state.space.original
        return {"winner": self.winner, "original": original} if original else {"winner": self.winner}

    @property
    def prompts(self) -> dict[str, Prompt]:
        return self.state.space.get_prompts(self.winner)

    @property
    def measured(self) -> Measurement | None:
        return self.state.history.get_prefix_mean(self.winner)

    @property
    def dataset_score(self) -> Measurement | None:
        """The winner's value of the dataset metric on the validation examples."""
        return self.dataset_scores.finalists.get(self.winner) if self.dataset_scores else None

    @property
    def evaluated_candidates(self) -> list[Candidate]:
        """The candidates that were scored on validation examples, then those scored only on training examples."""
        return list({**self.state.history.evaluations, **self.state.training_history.evaluations})

    @property
    def max_level(self) -> int:
        return max([self.state.n_examples, *(step.level for step in self.state.steps)])

    @cached_property
    def input_tokens(self) -> InputTokens | None:
        tokens = compare_input_tokens(self.state)
        return tokens if tokens.is_measured or self.has_prompt_texts else None

    @property
    def stop_reason(self) -> str:
        return f"{self.state.stop_reason}{self.state.stop_detail}"

    @property
    def is_finished(self) -> bool:
        return self.state.stop_reason is not StopReason.INTERRUPTED

    @property
    def kept_original(self) -> bool:
        return self.winner == self.state.space.original

    @property
    def against_original(self) -> tuple[Measurement, Measurement] | None:
        """The winner and the original on the random validation examples that both were scored on."""
        history = self.state.history
        original = self.state.space.original
        if original is None:
            return None
        shared_examples = range(min(history.get_prefix_length(self.winner), history.get_prefix_length(original)))
        if not shared_examples:
            return None
        return history.get_mean(self.winner, shared_examples), history.get_mean(original, shared_examples)

    @cached_property
    def failures(self) -> list[tuple[int, Failure]]:
        """The count and one example of each kind of candidate failure."""
        outcomes = (outcome for row in self.state.history.evaluations.values() for outcome in row.values())
        failures = [*(outcome.failure for outcome in outcomes if outcome.failure), *self.other_failures]
        first_failures = {(failure.kind, failure.reason): failure for failure in reversed(failures)}
        counts = Counter((failure.kind, failure.reason) for failure in failures)
        return [(count, first_failures[kind]) for kind, count in counts.most_common()]

    @cached_property
    def estimates(self) -> "Estimates":
        from dspy_hbbops.reporting.estimates import Estimates

        return Estimates(self.state)

    @property
    def has_token_counts(self) -> bool:
        """Whether `estimates.tokens` are measured, or estimated from real texts."""
        return self.has_prompt_texts or self.estimates.tokens.is_measured

    def to_dict(self) -> dict[str, Any]:
        """A later release may add keys without raising `format_version`."""
        return {
            "format_version": SUMMARY_FORMAT_VERSION,
            "method": self.method,
            "winner": format_candidate_label(self.winner),
            "kept_original": self.kept_original,
            "prompts": {name: prompt.text for name, prompt in self.prompts.items()},
            "measured": self.measured and asdict(self.measured),
            "test": self.test and {**asdict(self.test), "verdict": self.test.verdict},
            "stop_reason": self.stop_reason,
            "metric_calls": self.metric_calls,
            "reflection_calls": self.reflection_calls,
            "test_calls": self.test_calls,
            "usage": self.usage._asdict(),
            "seconds": self.seconds,
            "notes": list(self.notes),
            "input_tokens_per_call": self.input_tokens and self.input_tokens._asdict(),
            "retrieval": self.retrieval and asdict(self.retrieval),
            "dataset_metric": self.dataset_scores and self.dataset_scores.name,
            "dataset_score": self.dataset_score and asdict(self.dataset_score),
        }


def list_other_failures(calls: Mapping[JobKey, Outcome]) -> list[Failure]:
    """Return the value of `RunReport.other_failures` for a journal's calls."""
    return [outcome.failure for key, outcome in calls.items() if outcome.failure and key.kind is not JobKind.EVALUATION]
