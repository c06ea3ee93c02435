"""Deciding whether a finalist race follows the method's search, and what it needs."""

from dataclasses import dataclass

from dspy_hbbops.core.budget import get_final_sample_size
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.finalist_race import FinalistRace, SampleScorer, compute_mean_rank, select_finalists

# A dataset metric such as macro-F1 rests on rare classes, so the finalists need many examples.
DATASET_METRIC_FRACTION = 0.4
PREVIOUS_WINNER_FRACTION = 0.25


@dataclass(frozen=True)
class FinalRound:
    """`previous_winner` won under earlier limits. `dataset_scorer` replaces the mean score."""

    previous_winner: Candidate | None
    dataset_scorer: SampleScorer | None

    def get_reserved_calls(self, state: SearchState, max_calls: int, remaining_calls: int) -> int:
        if self.dataset_scorer is not None:
            return int(DATASET_METRIC_FRACTION * remaining_calls)
        if self.previous_winner is None:
            return 0
        evaluated_examples = state.history.evaluations.get(self.previous_winner, ())
        sample = range(get_final_sample_size(state.n_examples, max_calls))
        missing_count = sum(index not in evaluated_examples for index in sample)
        return min(missing_count, int(PREVIOUS_WINNER_FRACTION * remaining_calls))

    def create_race(self, problem: Problem, leader: Candidate) -> FinalistRace | None:
        """Return None if `leader` wins without a race."""
        incumbents = [] if self.previous_winner is None else [self.previous_winner]
        if self.dataset_scorer is not None:
            if problem.space.original is not None:
                incumbents.append(problem.space.original)
            rivals = select_finalists(problem.history, leader, self.dataset_scorer, problem.calls_left())
            return FinalistRace(problem, [leader, *rivals], incumbents, self.dataset_scorer, problem.n_examples)
        if self.previous_winner is None or self.previous_winner == leader:
            return None
        max_examples = max(map(problem.history.get_prefix_length, [leader, self.previous_winner]))
        return FinalistRace(problem, [leader], incumbents, compute_mean_rank, max_examples)
