"""Running a method on a score table, through the search loop that `compile` uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.benchmark.replay.score_tables import Table
from dspy_hbbops.core.budget import Budget
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.base import Method, ProblemSize
from dspy_hbbops.methods.baselines.schedulers import FullFidelity, Hyperband
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.search_loop import SearchLoop, SearchOptions
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.surrogates.encoders import Encoder

VALIDATION_SIZE = 250
BUDGETS = (750, 1562, 3125, 6250)


@dataclass(frozen=True)
class Answer:
    """A search's winner, and the number of distinct evaluations that it paid for."""

    candidate: Candidate
    calls: int


@dataclass(frozen=True)
class Replay:
    """One seed's validation set.

    Attributes:
        validation: Columns of `table.scores`, drawn with replacement. Of shape (candidates, examples).
    """

    table: Table
    seed: int
    validation: np.ndarray

    @classmethod
    def draw(cls, table: Table, seed: int, size: int = VALIDATION_SIZE) -> "Replay":
        column_indices = np.random.default_rng(seed).integers(table.scores.shape[1], size=size)
        return cls(table, seed, table.scores[:, column_indices])

    @property
    def example_count(self) -> int:
        return self.validation.shape[1]

    def compute_shortfall(self, candidate: Candidate) -> float:
        """Return the best mean on the whole table minus the candidate's, in points."""
        true_scores = self.table.scores.mean(axis=1)
        return float(100 * (true_scores.max() - true_scores[self.table.rows[candidate]]))

    def compute_normalized_error(self, candidate: Candidate) -> float:
        """Return the paper's measure: validation error, scaled between the pool's best and worst prompt."""
        means = self.validation.mean(axis=1)
        return float((means.max() - means[self.table.rows[candidate]]) / (np.ptp(means) or 1))

    def run_search(self, method: Method, budget: int, encoder: Encoder | None = None) -> SearchState:
        check_table_budget(method, self.table, self.example_count, budget)
        state = SearchState(self.table.space, self.example_count)
        options = SearchOptions(method, self.seed, encoder)
        with JobDispatcher(Budget(budget), Journal(None), Concurrency()) as dispatcher:
            SearchLoop(state, dispatcher, self._create_evaluation_job, options).run()
        return state

    def generate_answers(
        self, method: Method, budgets: Sequence[int], encoder: Encoder | None = None
    ) -> Iterator[Answer]:
        """Yield the method's answer under each budget."""
        if isinstance(method, Hyperband | FullFidelity):
            # These ignore the budget, so a shorter run is a prefix of the longest one.
            state = self.run_search(method, max(budgets), encoder)
            yield from (_get_truncated_answer(state, budget) for budget in budgets)
            return
        for budget in budgets:
            state = self.run_search(method, budget, encoder)
            yield Answer(state.winner, sum(map(len, state.history.evaluations.values())))

    def _create_evaluation_job(self, key: JobKey, candidate: Candidate, example_index: int) -> Job:
        return Job(key, Outcome, (self.validation.item(self.table.rows[candidate], example_index),))


def check_table_budget(method: Method, table: Table, example_count: int, budget: int) -> None:
    """Raises BudgetError if `budget` is too small for `method`."""
    size = ProblemSize(n_examples=example_count, pool_size=table.space.size, overhead_calls=0)
    method.check_budget(lambda max_calls: size, budget)


def _get_truncated_answer(state: SearchState, budget: int) -> Answer:
    """Return the answer after the last step that `budget` pays for."""
    levels: dict[Candidate, int] = {}
    calls = 0
    best_step = state.steps[0]
    for step in state.steps:
        previous_level = levels.get(step.candidate, 0)
        step_calls = max(step.level - previous_level, 0)
        if calls + step_calls > budget:
            break
        calls += step_calls
        levels[step.candidate] = previous_level + step_calls
        best_step = max(best_step, step, key=lambda other: (other.level, other.mean))
    return Answer(best_step.candidate, calls)
