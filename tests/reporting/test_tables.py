import math

import numpy as np
import pytest

from dspy_hbbops import InputError, Result
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.outcome import Failure, Outcome
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.reporting.lineage import Lineage
from tests.support.reports import build_grown_result, build_result, create_choices, run_search

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def add_noise(get_quality):
    rng = np.random.default_rng(0)
    return lambda candidate, index: get_quality(candidate.prompt_indices[0]) + rng.normal(0, 0.05)


@pytest.fixture(scope="module")
def searched_result():
    def score(prompt, example):
        if example % 20 == 7:
            raise ZeroDivisionError("no score")
        return prompt.instruction_index == 1 and example % 5 > 0

    return run_search(score)


@pytest.fixture(scope="module")
def grown_tables():
    return build_grown_result().tables()


@pytest.fixture(scope="module")
def priced_result():
    qualities = [0.9, 0.87, 0.5]
    token_counts = [900, 300, 100]
    result = build_result(
        SearchSpace([create_choices("p", 3, 1)]),
        [(0, 0), (1, 0), (2, 0)],
        example_count=200,
        score=add_noise(lambda indices: qualities[indices.instruction_index]),
        get_tokens=lambda candidate: token_counts[candidate.prompt_indices[0].instruction_index],
    )
    return Result(result.report, build_program=lambda candidate: f"program {tuple(candidate)}")


def test_leaderboard_starts_with_winner(searched_result):
    first_row = searched_result.tables()["leaderboard"].iloc[0]
    assert first_row.role == "winner"
    assert first_row.instruction == "Answer with care."
    assert first_row.measured_mean == searched_result.score
    assert first_row.measured_examples == searched_result.measured.examples


def test_leaderboard_accounts_for_every_call_and_failure(searched_result):
    tables = searched_result.tables()
    leaderboard = tables["leaderboard"]
    assert leaderboard.calls.sum() == searched_result.metric_calls
    assert leaderboard.failures.sum() == tables["failures"]["count"].sum() > 0


def test_leaderboard_is_sorted_by_estimate(searched_result):
    assert searched_result.tables()["leaderboard"].estimated_score[1:].is_monotonic_decreasing


def test_leaderboard_labels_estimated_tokens(searched_result):
    assert "estimated_tokens_per_call" in searched_result.tables()["leaderboard"]


def test_leaderboard_keeps_measured_tokens_beside_overflowing_prompt():
    result = build_result(SearchSpace([create_choices("p", 2, 1)]), [(0, 0)], 4, lambda *_: 1, lambda _: 70)
    overflow = Outcome(failure=Failure("answer", "ContextWindowExceededError", "too long", "example"))
    result.report.state.history.add_outcome(Candidate((1, 0)), 0, overflow)
    assert result.tables()["leaderboard"].tokens_per_call[0] == 70


def test_leaderboard_includes_candidate_scored_only_on_training_examples(grown_tables):
    row = grown_tables["leaderboard"].set_index("prompt").loc["i3-d1"]
    assert (row.calls, row.training_calls, row.measured_examples) == (1, 1, 0)
    assert math.isnan(row.measured_mean)
    assert math.isfinite(row.estimated_score)


def test_leaderboard_describes_retrieval_candidate(grown_tables):
    assert grown_tables["leaderboard"].set_index("prompt").demos["i2-d3"] == "(4 demos retrieved for each input)"


def test_winner_examples_show_each_outcome(searched_result):
    table = searched_result.tables()["winner_examples"]
    assert len(table) == len(searched_result.report.state.history.evaluations[searched_result.winner])
    for row in table.itertuples():
        if int(row.example) % 20 == 7:
            assert "no score" in row.answer
        else:
            assert row.score == (int(row.example) % 5 > 0)


def test_lineage_names_operator_and_parents(grown_tables):
    rows = {row.prompt: (row.operator, row.parent, row.generation) for row in grown_tables["lineage"].itertuples()}
    assert rows == {
        "i0-d0": ("original", "", 0),
        "i0-d1": ("first pool", "", 0),
        "i1-d1": ("rewritten", "i0-d1", 1),
        "i2-d1": ("rewritten", "i1-d1", 2),
        "i3-d1": ("rewritten", "i0-d1", 1),
        "i0-d2": ("recombined", "i0-d1", 1),
        "i1-d2": ("paired", "i0-d2, i1-d1", 2),
        "i2-d2": ("paired", "i0-d2, i2-d1", 3),
        "i2-d3": ("retrieved", "i2-d2", 4),
    }


def test_lineage_measures_change_from_parent(grown_tables):
    row = grown_tables["lineage"].set_index("prompt").loc["i1-d1"]
    assert (row.calls, row.measured_mean, row.failures_shown) == (20, 13 / 20, 2)
    assert row.measured_change == pytest.approx(13 / 20 - 8 / 22)


def test_lineage_credits_rewrite_that_was_scored_only_with_other_demos():
    space = SearchSpace([create_choices("p", 1, 3)], original=(0, 0))
    space.add_instruction(0, "New.", Origin(Operator.REWRITTEN, Candidate((0, 0)), (1,)))
    table = build_result(space, [(1, 2), (0, 0), (1, 1)], 4, lambda *_: 1).tables()["lineage"]
    assert table[["prompt", "operator", "parent"]].to_numpy().tolist() == [
        ["i1-d2", "rewritten", "i0-d0"],
        ["i0-d0", "original", ""],
        ["i1-d1", "paired", "i1-d2"],
    ]


def test_estimates_stay_within_observed_scores():
    space = SearchSpace([create_choices("p", 3, 3)])
    candidates = [(2, 2), (0, 0), (2, 0), (0, 2), (1, 1)]
    result = build_result(space, candidates, 40, lambda candidate, index: index % 4 < 1 + 2 * sum(candidate))
    assert result.tables()["leaderboard"].estimated_score.max() <= 1


def test_lineage_marks_ancestors_of_winner(grown_tables):
    table = grown_tables["lineage"]
    assert set(table.prompt[table.role == "ancestor"]) == {"i0-d1", "i0-d2", "i1-d1", "i2-d1"}


def test_lineage_follows_chain_longer_than_recursion_limit():
    space = SearchSpace([create_choices("p", 1, 1)])
    for index in range(2_000):
        space.add_instruction(0, f"Rewrite {index}.", Origin(Operator.REWRITTEN, Candidate((index, 0))))
    assert Lineage(SearchState(space, 1)).get_derivation(Candidate((2_000, 0))).generation == 2_000


def test_effects_recover_planted_values():
    space = SearchSpace([create_choices("p", 2, 3)])
    score = add_noise(lambda indices: 0.2 * indices.instruction_index + 0.1 * indices.demo_set_index)
    result = build_result(space, space.sample(6, np.random.default_rng(0)), 100, score)
    effects = result.tables()["effects"].set_index("part")
    expected_effects = {"i1": 0.1, "i0": -0.1, "d2": 0.1, "d1": 0.0, "d0": -0.1}
    assert list(effects.index) == list(expected_effects)
    for part, expected_effect in expected_effects.items():
        assert effects.estimated_effect[part] == pytest.approx(expected_effect, abs=0.03)
        assert effects.estimated_low[part] < expected_effect < effects.estimated_high[part]


def test_demo_effects_single_out_planted_demo():
    rng = np.random.default_rng(0)
    index_sets = [rng.choice(10, size=3, replace=False) for _ in range(20)]
    demo_sets = [[{"q": index} for index in indices] for indices in index_sets]
    space = SearchSpace([PredictorChoices.from_values("p", ["Do."], demo_sets)])
    score = add_noise(lambda indices: 0.7 if 4 in index_sets[indices.demo_set_index] else 0.5)
    table = build_result(space, [(0, index) for index in range(20)], 20, score).tables()["demo_effects"]
    best = table.iloc[0]
    assert best.text == "q: 4"
    assert 0 < best.estimated_low < best.estimated_effect < 0.2 < best.estimated_high + 0.03
    assert best.demo_sets == sum(4 in indices for indices in index_sets)
    assert (table.estimated_low[1:] < 0).all()


def test_demo_effects_list_only_real_demos(grown_tables):
    in_winner = grown_tables["demo_effects"].set_index("text").in_winner.to_dict()
    assert in_winner == {"q: demo 0 Be brief.": False, "q: demo 1 Be brief.": True, "q: demo 2 Be brief.": True}


def test_test_examples_list_broken_then_fixed(grown_tables):
    assert grown_tables["test_examples"].to_numpy().tolist()[:4] == [
        ["text 3", "b", "b", 1.0, "c", 0.0, "broken"],
        ["text 1", "a", "b", 0.0, "a", 1.0, "fixed"],
        ["text 2", "b", "a", 0.0, "b", 1.0, "fixed"],
        ["text 0", "a", "a", 1.0, "a", 1.0, "unchanged"],
    ]


@pytest.mark.parametrize(("margin", "expected_tokens"), [(0, 900), (0.01, 900), (0.06, 300), (0.5, 100)])
def test_cheapest_stays_within_margin(priced_result, margin, expected_tokens):
    assert priced_result.cheapest(margin).tokens_per_call == expected_tokens


def test_cheapest_returns_program_and_loss(priced_result):
    cheapest = priced_result.cheapest(0.06)
    assert cheapest.prompt.instruction == "Do 1."
    assert cheapest.program == "program (1, 0)"
    assert cheapest.estimated_loss == pytest.approx(0.03, abs=0.015)


def test_cheapest_rejects_negative_margin(priced_result):
    with pytest.raises(InputError, match="margin"):
        priced_result.cheapest(-1)
