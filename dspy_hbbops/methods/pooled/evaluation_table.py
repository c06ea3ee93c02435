"""The evaluations that a growing search has requested and received, over both example sets.

A column is an example of either set: the validation examples come first, then the training examples.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dspy_hbbops.core.budget import get_final_sample_size
from dspy_hbbops.core.candidate import AxisKind, Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.pooled.candidate_filter import CandidateFilter, is_context_overflow
from dspy_hbbops.methods.pooled.schedule import get_growth_levels
from dspy_hbbops.surrogates.censored_model import Observations

# This many equal pairs are rarely chance: a real effect changes a third of the scores, or half as many for demos.
MIN_MATCHED_PAIRS = {AxisKind.INSTRUCTION: 8, AxisKind.DEMO_SET: 16}


class EvaluationTable:
    """Starts from the problem's histories.

    Attributes:
        candidate_indices: The row of each candidate that has an outcome.
        requested_candidates: The candidates with a requested evaluation, finished or not.
        requested_count: The number of evaluations that `create_trials` has returned.
        pending_counts: The number of unfinished evaluations in each column.
        min_score: The lowest score so far.
        score_range: The highest score so far, minus `min_score`.
    """

    def __init__(self, problem: Problem, training_count: int) -> None:
        self.validation_count = problem.n_examples
        self.training_count = training_count
        self.column_count = problem.n_examples + training_count
        self.candidate_filter = CandidateFilter(problem.space)
        self.candidate_indices: dict[Candidate, int] = {}
        self.requested_candidates: set[Candidate] = set()
        self.pending_counts = np.zeros(self.column_count, dtype=int)
        self.requested_count = 0
        self.min_score = 0.0
        self.score_range = 0.0
        self._problem = problem
        self._levels = get_growth_levels(get_final_sample_size(problem.n_examples, problem.max_calls))
        self._available_columns: dict[Candidate, np.ndarray] = {}
        self._instruction_counts: Counter[tuple[int, ...]] = Counter()
        self._effective_kinds: set[AxisKind] = set()
        self._rows: list[int] = []
        self._columns: list[int] = []
        self._scores: list[float] = []
        for is_training, history in ((False, problem.history), (True, problem.training_history)):
            for candidate, outcomes in history.evaluations.items():
                if not self.candidate_filter.uses_retrieval(candidate):
                    trial = Trial(candidate, sorted(outcomes), is_training=is_training)
                    self._mark_requested(trial)
                    self.record_outcomes(trial)

    def get_available_columns(self, candidate: Candidate) -> np.ndarray:
        """Return the table's own mask of the columns that `candidate` was neither shown nor requested on."""
        if candidate not in self._available_columns:
            mask = np.ones(self.column_count, dtype=bool)
            mask[self.validation_count :][list(self._problem.space.get_shown_examples(candidate))] = False
            self._available_columns[candidate] = mask
        return self._available_columns[candidate]

    def get_missing_prefix(self, candidate: Candidate, length: int) -> list[int]:
        """Return those of the first `length` validation examples that `candidate` was not requested on."""
        if candidate not in self.requested_candidates:
            return list(range(length))
        return np.flatnonzero(self.get_available_columns(candidate)[:length]).tolist()

    def count_instruction_evaluations(self, candidate: Candidate) -> int:
        """Return the number of requested evaluations of the candidate's instructions, with any demos."""
        return self._instruction_counts[_get_instruction_indices(candidate)]

    def create_trials(self, candidate: Candidate, columns: Sequence[int]) -> list[Trial]:
        """Split `columns` by example set and at each fidelity level that they reach. They count as requested."""
        validation = sorted(column for column in columns if column < self.validation_count)
        training = [column - self.validation_count for column in columns if column >= self.validation_count]
        trials = [Trial(candidate, training, is_training=True)] if training else []
        count = int(np.count_nonzero(~self.get_available_columns(candidate)[: self.validation_count]))
        for level in self._levels:
            if count < level <= count + len(validation):
                trials.append(Trial(candidate, validation[: level - count], level))
                validation = validation[level - count :]
                count = level
        if validation:
            trials.append(Trial(candidate, validation))
        for trial in trials:
            self._mark_requested(trial)
        self.requested_count += len(columns)
        return trials

    def record_outcomes(self, trial: Trial) -> None:
        history = self._problem.training_history if trial.is_training else self._problem.history
        outcomes = history.evaluations[trial.candidate]
        row = self.candidate_indices.setdefault(trial.candidate, len(self.candidate_indices))
        columns = self._get_columns(trial)
        self.pending_counts[columns] -= 1
        for example, column in zip(trial.examples, columns, strict=True):
            outcome = outcomes[example]
            self.candidate_filter.add_outcome(trial.candidate, column, outcome)
            # A prompt that never fits is excluded, and says nothing about the quality of shorter ones.
            if self._scores and is_context_overflow(outcome) and not self.candidate_filter.has_score(trial.candidate):
                continue
            self._rows.append(row)
            self._columns.append(column)
            self._scores.append(np.nan if outcome.score is None else outcome.score)

    def outscores_original(self, candidate: Candidate) -> bool:
        """Return whether `candidate` has the higher total on the examples that it shares with the original, if any.

        This check needs no model, so no prior can replace the original with a prompt that measures no better.
        """
        original = self._problem.space.original
        if original is None or original not in self.candidate_indices or not self.candidate_filter.has_score(original):
            return True
        observations = self._observations
        scores = np.full((2, self.column_count), np.nan)
        for row, compared in zip(scores, (candidate, original), strict=True):
            is_selected = observations.candidate_indices == self.candidate_indices[compared]
            row[observations.example_indices[is_selected]] = observations.scores[is_selected]
        differences = scores[0] - scores[1]
        return bool(np.isnan(differences).all() or np.nansum(differences) > 1e-6)

    def has_effect(self, kind: AxisKind) -> bool:
        """Return False if changing only the axes of one kind has never changed a score, in enough pairs to tell."""
        if kind in self._effective_kinds:
            return True
        observations = self._observations
        other_axes = [axis.axis_index for axis in self._problem.space.axes if axis.kind is not kind]
        other_choices = [tuple(candidate[index] for index in other_axes) for candidate in self.candidate_indices]
        first_scores: dict[tuple[tuple[int, ...], int], float] = {}
        rows = zip(observations.candidate_indices, observations.example_indices, observations.scores, strict=True)
        for candidate_index, example_index, score in rows:
            if first_scores.setdefault((other_choices[candidate_index], example_index), score) != score:
                self._effective_kinds.add(kind)
                return True
        return len(observations.scores) - len(first_scores) < MIN_MATCHED_PAIRS[kind]

    def build_observations(self) -> Observations:
        """Scale the scores to [0, 1] and round them, so that no constant or factor in the metric changes a decision.

        An error counts as the lowest score, or as lower than that while all scores are equal.
        """
        scores = np.array(self._scores)
        is_error = np.isnan(scores)
        if not is_error.all():
            self.min_score = float(np.nanmin(scores))
            self.score_range = float(np.nanmax(scores)) - self.min_score
        scaled = (scores - self.min_score) / self.score_range if self.score_range else np.ones(len(scores))
        scaled = np.where(is_error, 0, scaled).round(9)
        self._observations = Observations(np.array(self._rows), np.array(self._columns), scaled)
        return self._observations

    def _mark_requested(self, trial: Trial) -> None:
        columns = self._get_columns(trial)
        self.get_available_columns(trial.candidate)[columns] = False
        self.pending_counts[columns] += 1
        self.requested_candidates.add(trial.candidate)
        self._instruction_counts[_get_instruction_indices(trial.candidate)] += len(columns)

    def _get_columns(self, trial: Trial) -> list[int]:
        offset = self.validation_count if trial.is_training else 0
        return [offset + example for example in trial.examples]


def _get_instruction_indices(candidate: Candidate) -> tuple[int, ...]:
    return tuple(indices.instruction_index for indices in candidate.prompt_indices)
