"""The identity of a paid call, and its encoding in the journal."""

from enum import StrEnum
from typing import NamedTuple, Self

from dspy_hbbops.core.candidate import Candidate


class JobKind(StrEnum):
    """The values are stored in journals."""

    EVALUATION = "cell"  # A candidate on a validation example.
    TRAINING = "train"  # A candidate on a training example, with the details that a rewrite needs.
    RETRIEVAL = "retrieval"  # Retrieved demos on a validation example.
    BOOTSTRAP = "bootstrap"
    PROPOSAL = "propose"
    REWRITE = "rewrite"
    TEST = "test"

    @property
    def is_scored(self) -> bool:
        """Whether the job calls the metric."""
        return self not in (JobKind.PROPOSAL, JobKind.REWRITE)

    @property
    def is_budgeted(self) -> bool:
        """Whether the job counts toward max_metric_calls."""
        return self.is_scored and self is not JobKind.TEST


class JobKey(NamedTuple):
    """`subject` names the prompt, and may be empty. `item` names the example or the request, and has no colon."""

    kind: JobKind
    subject: str
    item: str

    @classmethod
    def for_candidate(cls, kind: JobKind, candidate: Candidate, item: object) -> Self:
        return cls(kind, ",".join(map(str, candidate)), str(item))

    @classmethod
    def for_bootstrap(cls, training_index: int) -> Self:
        return cls(JobKind.BOOTSTRAP, "", str(training_index))

    @classmethod
    def decode(cls, text: str) -> Self:
        """Raises ValueError for an unknown kind."""
        kind, _, remainder = text.partition(":")
        subject, _, item = remainder.rpartition(":")
        return cls(JobKind(kind), subject, item)

    def encode(self) -> str:
        return ":".join(part for part in self if part)

    @property
    def candidate(self) -> Candidate:
        return Candidate(map(int, self.subject.split(",")))

    @property
    def example_index(self) -> int:
        return int(self.item)

    @property
    def prompt_id(self) -> tuple[JobKind, str]:
        """Equal for the jobs that run one prompt."""
        return self.kind, self.subject

    @property
    def example_id(self) -> tuple[JobKind, str]:
        """Equal for the jobs that run on one example."""
        return self.kind, self.item
