"""The last phase of a compile: the winner against the original on the test set."""

from collections.abc import Sequence

import dspy

from dspy_hbbops.core.events import PhaseStarted
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.core.text import format_single_line
from dspy_hbbops.reporting.run_report import HeldOutExample
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.failures import format_value
from dspy_hbbops.session import Session
from dspy_hbbops.teleprompt.candidate_programs import CandidatePrograms
from dspy_hbbops.teleprompt.dataset_metric import DatasetMetric
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.held_out import run_test_set
from dspy_hbbops.teleprompt.inputs import CompileInputs

MAX_LABEL_LENGTH = 200


def run_test_phase(
    inputs: CompileInputs,
    state: SearchState,
    programs: CandidatePrograms,
    *,
    session: Session,
    dispatcher: JobDispatcher,
    evaluator: ProgramEvaluator,
) -> None:
    """Score the test set, and put the comparison in the session's report."""
    assert state.space.original is not None
    dispatcher.emit(PhaseStarted("test"))
    testset = inputs.data.datasets.testset
    pair = (state.winner, state.space.original)
    bindings = {programs.format_subject(candidate): programs.get_binding(candidate) for candidate in pair}
    examples, outcomes = run_test_set(dispatcher, evaluator, bindings, testset)
    if len(examples) < len(testset):
        limit = dispatcher.budget.get_exceeded_limit() or "stopped by a limit"
        session.add_notes([f"the test was {limit}, after {len(examples):,} of {len(testset):,} examples"])
    if not examples:
        return
    winner_outcomes, original_outcomes = (outcomes[programs.format_subject(candidate)] for candidate in pair)
    if inputs.settings.dataset_metric is None:
        comparison = _compare_means(winner_outcomes, original_outcomes, state.history.floor)
    elif (comparison := DatasetMetric(inputs).compare(examples, winner_outcomes, original_outcomes)) is None:
        session.add_notes(["dataset_metric is undefined on the test set, so there is no test score"])
    test_examples = [
        _describe_example(example, original_outcome, winner_outcome, inputs.models.secrets)
        for example, original_outcome, winner_outcome in zip(examples, original_outcomes, winner_outcomes, strict=True)
    ]
    session.update_report(test=comparison, test_calls=len(bindings) * len(examples), test_examples=test_examples)


def _compare_means(
    winner_outcomes: Sequence[Outcome], original_outcomes: Sequence[Outcome], search_floor: float
) -> PairedComparison | None:
    scores = [outcome.score for outcome in (*winner_outcomes, *original_outcomes) if outcome.score is not None]
    floor = min([search_floor, *scores])

    def get_scores(outcomes: Sequence[Outcome]) -> list[float]:
        return [floor if outcome.score is None else outcome.score for outcome in outcomes]

    return PairedComparison.from_scores(get_scores(winner_outcomes), get_scores(original_outcomes))


def _describe_example(
    example: dspy.Example, original: Outcome, winner: Outcome, secrets: frozenset[str]
) -> HeldOutExample:
    labels = {
        field: format_single_line(str(value), secrets, MAX_LABEL_LENGTH) for field, value in example.labels().items()
    }
    return HeldOutExample(format_value(example.inputs(), secrets), labels, original, winner)
