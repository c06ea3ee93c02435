import pytest

from dspy_hbbops import select_prompt
from dspy_hbbops.parts import Choice, Method, Search, Trial


class FixedWinner(Method):
    """Evaluates one instruction on ten examples and names it the winner: the first, or the second with more calls."""

    def levels(self, n_examples, max_calls, pool_size):
        return [10]

    def start(self, problem):
        return FixedWinnerSearch((0 if problem.max_calls < 50 else 1, 0), 10 if problem.max_calls < 50 else 20)


class FixedWinnerSearch(Search):
    def __init__(self, candidate, level):
        self._candidate = candidate
        self._batches = iter([[Trial(candidate, range(level), level)]])

    def ask(self):
        return next(self._batches, [])

    def tell(self, trials):
        pass

    def choice(self):
        return Choice(self._candidate)


@pytest.mark.parametrize(("scores", "expected_instruction"), [((1, 0), "old"), ((1, 1), "old"), ((0, 1), "new")])
def test_larger_budget_replaces_previous_winner_only_with_better_one(scores, expected_instruction):
    def score(prompt, example):
        return scores[prompt.instruction_index]

    for max_calls in (20, 100):
        result = select_prompt(["old", "new"], [], range(30), score, max_calls, FixedWinner(), run_dir="run")
    assert result.best.instruction == expected_instruction
    assert result.report.state.history.get_prefix_length((0, 0)) == 20
