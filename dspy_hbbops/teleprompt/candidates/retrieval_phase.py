"""The phase after the search: the winner's instructions with retrieved demos, against the winner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from dspy_hbbops.core.candidate import Candidate, format_candidate_label
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.events import PhaseStarted
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.search_state import Choice, SearchState, StopReason
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.run_report import RetrievalMeasurement
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.retrieval_embedding import BackgroundEmbedding, EmbeddingError
from dspy_hbbops.teleprompt.candidates.retrieval_index import (
    PredictorIndex,
    create_predictor_index,
    has_unscored_examples,
    select_index_examples,
)
from dspy_hbbops.teleprompt.candidates.retrieval_race import RaceSettings, is_retrieval_better, race_demo_counts
from dspy_hbbops.teleprompt.candidates.token_limits import compute_token_limits
from dspy_hbbops.teleprompt.dataset_metric import DatasetMetric
from dspy_hbbops.teleprompt.demo_retriever import DemoRetriever
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.program_template import Binding
from dspy_hbbops.teleprompt.prompt_tokens import MAX_DEMO_TOKENS
from dspy_hbbops.teleprompt.settings import Settings

# By the value of `retrieval`: the percentage of max_metric_calls that is reserved, and an upper bound.
RESERVED_PERCENTAGES = {None: 10, True: 30}
MAX_RESERVED_CALLS = {None: 150, True: 600}
# With retrieval=None, a gain must be significant, which takes this many calls and validation examples.
MIN_DEFAULT_SAMPLE_SIZE = 10
MAX_CALLS_PER_EXAMPLE = 3

# Returns a candidate's binding without the demos that were made from the example with the given input key.
BindingFactory = Callable[[Candidate, str], Binding]
# Creates the job for a key, a binding and a validation example's index.
BindingJobFactory = Callable[[JobKey, Binding, int], Job]


def count_reserved_calls(inputs: CompileInputs) -> int:
    """Return the metric calls that the search leaves for this phase: 0 if retrieval is off or cannot apply."""
    retrieval = inputs.settings.retrieval
    if retrieval is False or not inputs.demo_predictor_names or not has_unscored_examples(inputs):
        return 0
    call_count = min(
        inputs.max_calls * RESERVED_PERCENTAGES[retrieval] // 100,
        MAX_RESERVED_CALLS[retrieval],
        MAX_CALLS_PER_EXAMPLE * inputs.n_examples,
    )
    return call_count if retrieval or min(call_count, inputs.n_examples) >= MIN_DEFAULT_SAMPLE_SIZE else 0


class RetrievalPhase:
    """Call `run` inside `prepare_indexes`. It decides from journaled outcomes only, so a resume makes no new call.

    Attributes:
        candidate: The retrieval candidate, once it has been measured. It is not stored in the journal.
        measurement: How it compares with the best candidate with fixed demos.
        notes: Why retrieval was not measured, for the summary.
    """

    def __init__(self, settings: Settings, state: SearchState) -> None:
        """Raises InputError if retrieval=True and the encoder cannot be loaded."""
        self.candidate: Candidate | None = None
        self.measurement: RetrievalMeasurement | None = None
        self.notes: list[str] = []
        self._state = state
        self._indexes: dict[int, PredictorIndex] = {}
        self._retrievers: dict[int, DemoRetriever] = {}
        self._subject = ""
        if settings.retrieval:
            Encoder(settings.encoder, in_child_process=True)

    @contextmanager
    def prepare_indexes(
        self, inputs: CompileInputs, banks: Mapping[str, DemoBank], dispatcher: JobDispatcher
    ) -> Iterator[None]:
        """Load the encoder and embed the demos in a background thread while the block runs."""
        self._inputs = inputs
        self._dispatcher = dispatcher
        self._n_examples = self._state.n_examples
        if count_reserved_calls(inputs):
            self._indexes = _create_indexes(inputs, banks, self._n_examples)
        indexes = [item.demo_index for item in self._indexes.values()]
        self._embedding = BackgroundEmbedding(inputs, indexes, dispatcher.budget)
        # A run that has measured retrieval before may find every outcome in the journal.
        if self._indexes and not any(key.kind is JobKind.RETRIEVAL for key in dispatcher.journal.calls.copy()):
            self._embedding.start_thread()
        try:
            yield
        finally:
            self._embedding.stop_thread()

    def run(self, dispatcher: JobDispatcher, get_binding: BindingFactory, create_job: BindingJobFactory) -> None:
        """Measure retrieval, and with retrieval=True make it the winner if it is better."""
        self._get_binding = get_binding
        self._create_job = create_job
        if not self._indexes:
            if self._inputs.settings.retrieval:
                self.notes.append("retrieval was not measured: it needs demos that are not also validation examples")
            return
        if self._state.stop_reason is StopReason.CALLBACK:
            return
        settings = self._get_race_settings()
        if settings.max_calls < 1 or settings.max_examples < 1:
            self.notes.append("retrieval was not measured: no metric calls were left for it")
            return
        dispatcher.emit(PhaseStarted("retrieval"))
        try:
            demo_count, comparison = race_demo_counts(self._compare_counts, settings)
        except SearchStopped as stop:
            self.notes.append(f"retrieval was not measured: {stop.reason}")
        except EmbeddingError as error:
            if self._inputs.settings.retrieval:
                raise InputError(f"Cannot use retrieval=True: {error}") from None
            self.notes.append(f"retrieval was not measured: {error}")
        else:
            is_against_original = self._state.winner == self._state.space.original
            is_better = is_retrieval_better(comparison, settings, is_against_original)
            self._add_candidate(demo_count, comparison, is_better)

    def get_retriever(self, candidate: Candidate, predictor_index: int) -> DemoRetriever | None:
        """Return what replaces the predictor's demos in `candidate`, if anything."""
        return self._retrievers.get(predictor_index) if candidate == self.candidate else None

    def format_subject(self, candidate: Candidate) -> str:
        """Return a name for job keys. The retrieval candidate's indices may mean another prompt after a resume."""
        return self._subject if candidate == self.candidate else format_candidate_label(candidate)

    def _get_race_settings(self) -> RaceSettings:
        state = self._state
        budget = self._dispatcher.budget
        subject_prefix = self._format_count_subject("")
        own_calls = sum(
            key.kind is JobKind.RETRIEVAL and key.subject.startswith(subject_prefix)
            for key in self._dispatcher.journal.calls.copy()
        )
        return RaceSettings(
            max_demo_count=max(item.max_demo_count for item in self._indexes.values()),
            max_calls=min(count_reserved_calls(self._inputs), budget.max_calls - budget.calls + own_calls),
            max_examples=min(state.history.get_prefix_length(state.winner), self._n_examples),
            span=state.history.span,
            needs_significance=not self._inputs.settings.retrieval,
        )

    def _format_count_subject(self, demo_count: object) -> str:
        """The digest changes with the index, which a larger budget or another encoder changes."""
        indexes = [(item.unscored_count, item.demo_index.encoder_name) for item in self._indexes.values()]
        return f"{format_candidate_label(self._state.winner)}-{compute_digest(indexes)[-8:]}-k{demo_count}"

    def _create_retrievers(self, demo_count: int, is_scoring: bool) -> dict[int, DemoRetriever]:
        retrievers = {}
        for predictor_index, item in self._indexes.items():
            name = self._inputs.predictor_names[predictor_index]
            retrievers[predictor_index] = DemoRetriever(
                index=item.demo_index,
                signature=self._inputs.student.predictors[name].signature,
                demo_count=min(demo_count, item.max_demo_count),
                max_tokens=int(min(MAX_DEMO_TOKENS, compute_token_limits(self._inputs, name).demos)),
                row_count=item.unscored_count if is_scoring else len(item.demo_index.demos),
            )
        return retrievers

    def _create_jobs(self, demo_count: int, example_count: int) -> list[Job]:
        retrievers = self._create_retrievers(demo_count, is_scoring=True)
        jobs = []
        for index, key in enumerate(self._list_keys(demo_count, example_count)):
            if key not in self._dispatcher.journal.calls:
                fixed_binding = self._get_binding(self._state.winner, self._inputs.data.get_validation_key(index))
                binding = [
                    (instruction, retrievers.get(predictor_index, demos))
                    for predictor_index, (instruction, demos) in enumerate(fixed_binding)
                ]
                jobs.append(self._create_job(key, binding, index))
        return jobs

    def _list_keys(self, demo_count: int, example_count: int) -> list[JobKey]:
        subject = self._format_count_subject(demo_count)
        return [JobKey(JobKind.RETRIEVAL, subject, str(index)) for index in range(example_count)]

    def _compare_counts(self, demo_counts: Sequence[int], example_count: int) -> list[PairedComparison]:
        if jobs := [job for demo_count in demo_counts for job in self._create_jobs(demo_count, example_count)]:
            self._embedding.finish_indexes()
            self._dispatcher.submit(jobs)
        rows = [self._dispatcher.collect(self._list_keys(demo_count, example_count)) for demo_count in demo_counts]
        self._dispatcher.check_last_calls()
        return list(map(self._compare_with_winner, rows))

    def _compare_with_winner(self, outcomes: Sequence[Outcome]) -> PairedComparison:
        history = self._state.history
        indices = range(len(outcomes))
        if self._inputs.settings.dataset_metric is not None:
            examples = [self._inputs.data.get_validation_example(index) for index in indices]
            winner_outcomes = [history.evaluations[self._state.winner][index] for index in indices]
            if comparison := DatasetMetric(self._inputs).compare(examples, outcomes, winner_outcomes):
                return comparison
        floor = min([history.floor, *(outcome.score for outcome in outcomes if outcome.score is not None)])
        scores = [floor if outcome.score is None else outcome.score for outcome in outcomes]
        return PairedComparison.from_scores(scores, history.get_scores(self._state.winner, indices, floor))

    def _add_candidate(self, demo_count: int, comparison: PairedComparison, is_better: bool) -> None:
        state = self._state
        outcomes = self._dispatcher.collect(self._list_keys(demo_count, comparison.examples))
        self._subject = self._format_count_subject(demo_count)
        self._retrievers = self._create_retrievers(demo_count, is_scoring=False)
        origin = Origin(Operator.RETRIEVED, parent=state.winner)
        candidate = state.winner
        for predictor_index, retriever in self._retrievers.items():
            set_index = state.space.add_demo_set(predictor_index, [], origin, retrieval_count=retriever.demo_count)
            candidate = candidate.replace_demo_set(predictor_index, set_index)
        for index, outcome in enumerate(outcomes):
            state.history.add_outcome(candidate, index, outcome)
        token_counts = [outcome.usage.input_tokens for outcome in outcomes if outcome.usage.input_tokens]
        input_tokens = fmean(token_counts) if token_counts else None
        self.candidate = candidate
        self.measurement = RetrievalMeasurement(demo_count, comparison, is_better, input_tokens)
        if is_better and self._inputs.settings.retrieval:
            state.choice = Choice(candidate)


def _create_indexes(inputs: CompileInputs, banks: Mapping[str, DemoBank], n_examples: int) -> dict[int, PredictorIndex]:
    examples = select_index_examples(inputs, n_examples)
    indexes = {}
    for name in inputs.demo_predictor_names:
        bank_demos = banks[name].demos if name in banks else {}
        traces = {inputs.data.split.demos[ref.training_index]: demo for ref, demo in bank_demos.items() if ref.is_trace}
        if (item := create_predictor_index(inputs, name, examples, traces)) is not None:
            indexes[inputs.predictor_names.index(name)] = item
    return indexes
