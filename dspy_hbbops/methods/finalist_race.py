"""Successive halving among a few finalists, on growing prefixes of the validation examples.

It follows a method's search when the winner must beat an earlier one, or is chosen by a dataset metric.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import History, Trial
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.methods.base import Problem, Search

# Returns a candidate's value on examples that it has been evaluated on, or -inf if it is undefined there.
SampleScorer = Callable[[History, Candidate, Sequence[int]], float]

MAX_FINALISTS = 8
# The budget must give each finalist about this many examples in the first round.
MIN_ROUND_EXAMPLES = 12


def compute_mean_rank(history: History, candidate: Candidate, examples: Sequence[int]) -> float:
    return math.fsum(history.get_scores(candidate, examples, history.failure_rank)) / len(examples)


def select_finalists(history: History, leader: Candidate, score_sample: SampleScorer, calls: int) -> list[Candidate]:
    """Return the leader's rivals: in turn the most evaluated, and those that `score_sample` puts furthest ahead."""
    rivals = [candidate for candidate in history.evaluations if candidate != leader]
    rivals.sort(key=lambda candidate: -len(history.evaluations[candidate]))
    advantages = {}
    for rival in rivals[: 4 * MAX_FINALISTS]:
        shared_examples = sorted(history.evaluations[rival].keys() & history.evaluations.get(leader, {}).keys())
        if shared_examples:
            advantage = score_sample(history, rival, shared_examples) - score_sample(history, leader, shared_examples)
            if math.isfinite(advantage):
                # A few examples can show a large advantage by chance.
                advantages[rival] = advantage * len(shared_examples) / (len(shared_examples) + MIN_ROUND_EXAMPLES)
    promising_rivals = sorted(advantages, key=advantages.__getitem__, reverse=True)
    alternating = [rival for pair in zip(promising_rivals, rivals, strict=False) for rival in pair]
    finalist_count = min(MAX_FINALISTS, max(2, calls // (2 * MIN_ROUND_EXAMPLES)))
    return list(dict.fromkeys([*alternating, *rivals]))[: finalist_count - 1]


class FinalistRace(Search):
    """Ties go to the earlier finalist. `protected` finalists stay until the last round."""

    def __init__(
        self,
        problem: Problem,
        finalists: Sequence[Candidate],
        protected: Sequence[Candidate],
        score_sample: SampleScorer,
        max_examples: int,
    ) -> None:
        self._problem = problem
        self._survivors = list(dict.fromkeys([*protected, *finalists]))
        self._protected = protected
        self._score_sample = score_sample
        self._max_examples = max_examples
        self._winner: Candidate | None = None
        self._batches = self._generate_batches()

    def ask(self) -> list[Trial]:
        return next(self._batches, [])

    def tell(self, trials: Sequence[Trial]) -> None:
        pass

    def choice(self) -> Choice | None:
        return None if self._winner is None else Choice(self._winner)

    def _generate_batches(self) -> Iterator[list[Trial]]:
        history = self._problem.history
        for remaining_rounds in range(max(1, math.ceil(math.log2(len(self._survivors)))), 0, -1):
            length = self._get_affordable_length(self._problem.calls_left() // remaining_rounds)
            if trials := [trial for trial in self._create_trials(length) if trial.examples]:
                yield trials
                yield []
            # Examples outside the prefix count too if every survivor has them, as after a search with no calls left.
            shared_examples = set.intersection(*(set(history.evaluations.get(item, ())) for item in self._survivors))
            examples = range(length) if 2 * length >= len(shared_examples) else sorted(shared_examples)
            if not examples:
                return
            values = {candidate: self._score_sample(history, candidate, examples) for candidate in self._survivors}
            ranking = sorted(self._survivors, key=values.__getitem__, reverse=True)
            if remaining_rounds == 1:
                self._winner = ranking[0] if math.isfinite(values[ranking[0]]) else None
            promoted = {*ranking[: math.ceil(len(ranking) / 2)], *self._protected}
            self._survivors = [candidate for candidate in self._survivors if candidate in promoted]

    def _create_trials(self, length: int) -> list[Trial]:
        evaluations = self._problem.history.evaluations
        return [
            Trial(candidate, [index for index in range(length) if index not in evaluations.get(candidate, ())], length)
            for candidate in self._survivors
        ]

    def _get_affordable_length(self, calls: int) -> int:
        def count_calls(length: int) -> int:
            return sum(len(trial.examples) for trial in self._create_trials(length))

        return bisect.bisect_right(range(self._max_examples + 1), calls, key=count_calls) - 1
