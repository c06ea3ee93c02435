import pytest

from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.teleprompt.candidates.retrieval_race import (
    RaceSettings,
    is_retrieval_better,
    race_demo_counts,
    select_demo_counts,
)

SETTINGS = RaceSettings(max_demo_count=32, max_calls=90, max_examples=100, span=1.0, needs_significance=True)


def run_race(get_score, settings=SETTINGS):
    """The winner solves every second example. Return the best count, its comparison and the number of calls."""
    calls = set()

    def compare_counts(demo_counts, example_count):
        calls.update((count, index) for count in demo_counts for index in range(example_count))
        winner_scores = [index % 2 for index in range(example_count)]
        rows = [[get_score(count, index) for index in range(example_count)] for count in demo_counts]
        return [PairedComparison.from_scores(row, winner_scores) for row in rows]

    return *race_demo_counts(compare_counts, settings), len(calls)


def test_race_extends_best_count():
    best_count, comparison, call_count = run_race(lambda count, index: 1 if count == 16 else index % 2)
    assert (best_count, comparison.examples, call_count) == (16, 60, 90)


def test_race_prefers_fewer_demos_in_a_tie():
    best_count, _, _ = run_race(lambda count, index: 1)
    assert best_count == 4


def test_race_stops_early_without_gain():
    _, _, call_count = run_race(lambda count, index: index % 2)
    assert call_count == 45


@pytest.mark.parametrize("max_calls", [1, 10, 29, 30, 61, 240, 600])
@pytest.mark.parametrize("max_examples", [1, 20, 500])
def test_race_stays_within_limits(max_calls, max_examples):
    settings = SETTINGS._replace(max_calls=max_calls, max_examples=max_examples)
    _, comparison, call_count = run_race(lambda count, index: 1, settings)
    assert call_count <= max_calls
    assert comparison.examples <= max_examples


def test_demo_counts_respect_cap():
    assert select_demo_counts(max_demo_count=6, max_calls=600) == [6, 4]


@pytest.mark.parametrize(
    ("gains", "losses", "needs_significance", "is_against_original", "expected"),
    [
        (15, 1, True, False, True),
        (6, 2, True, False, False),
        (6, 2, False, True, True),
        (5, 4, False, True, False),
        (5, 4, False, False, True),
        (4, 4, False, False, False),
    ],
)
def test_retrieval_needs_sufficient_gain(gains, losses, needs_significance, is_against_original, expected):
    ties = [0] * (50 - gains - losses)
    comparison = PairedComparison.from_scores([1] * gains + [0] * losses + ties, [0] * gains + [1] * losses + ties)
    settings = SETTINGS._replace(needs_significance=needs_significance)
    assert is_retrieval_better(comparison, settings, is_against_original) == expected
