import itertools
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from dspy_hbbops import InputError
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import History
from dspy_hbbops.core.inputs import read_list
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Failure, Outcome, UnusableScore, parse_score
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.core.statistics import compute_bootstrap_interval


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.ones(1), Decimal(1), Fraction(1), {"score": np.True_}])
def test_parse_score_accepts_any_number(value):
    assert parse_score(value) == 1.0


@pytest.mark.parametrize("value", [None, math.nan, math.inf, "1", np.array("1"), [1], np.ones(2), {}, 1j, 10**400])
def test_parse_score_refuses_other_values(value):
    with pytest.raises(UnusableScore):
        parse_score(value)


@settings(max_examples=50)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=4))
def test_history_ranks_failure_below_every_score(scores):
    history = History()
    for index, score in enumerate(scores):
        history.add_outcome((index, 0), 0, Outcome(score))
    history.add_outcome((0, 1), 0, Outcome(failure=Failure("answer", "", "", "")))
    assert history.get_rank_value((0, 1), 1) < min(scores)


def test_read_list_refuses_endless_iterable():
    with pytest.raises(InputError, match="more than 1,000,000"):
        read_list("trainset", itertools.repeat(0))


def test_space_samples_huge_product_without_enumeration():
    space = SearchSpace([PredictorChoices.from_values(str(index), ["text"] * 100, [[]] * 100) for index in range(20)])
    assert len(set(space.sample(50, np.random.default_rng(0)))) == 50


@pytest.mark.parametrize("offset", [-1_000, 5])
def test_history_failure_rank_shifts_with_scores(offset):
    histories = [History(), History()]
    for score in (0, 1):
        histories[0].add_outcome((0, 0), score, Outcome(score))
        histories[1].add_outcome((0, 0), score, Outcome(score + offset))
    assert histories[1].failure_rank == pytest.approx(histories[0].failure_rank + offset)


@pytest.mark.parametrize(
    ("text", "kind", "is_budgeted"),
    [
        ("cell:2,5:17", JobKind.EVALUATION, True),
        ("train:2,5,0,1:3", JobKind.TRAINING, True),
        ("bootstrap:3", JobKind.BOOTSTRAP, True),
        ("propose:data", JobKind.PROPOSAL, False),
        ("rewrite:0,0:1-4,7", JobKind.REWRITE, False),
        ("test:sha256:ab:cd-1", JobKind.TEST, False),
    ],
)
def test_job_key_round_trips_stored_spelling(text, kind, is_budgeted):
    key = JobKey.decode(text)
    assert (key.kind, key.kind.is_budgeted, key.encode()) == (kind, is_budgeted, text)


def test_candidate_names_indices_of_each_predictor():
    candidate = Candidate.from_prompt_indices([(1, 2), (3, 4)]).replace_demo_set(1, 9)
    assert [indices._asdict() for indices in candidate.prompt_indices] == [
        {"instruction_index": 1, "demo_set_index": 2},
        {"instruction_index": 3, "demo_set_index": 9},
    ]


def test_space_shown_examples_include_ancestors_and_demos():
    space = SearchSpace([PredictorChoices("p", ["Root."], [[], [Demo({"q": "x"}, training_index=9)]])])
    space.add_instruction(0, "Child.", Origin(Operator.REWRITTEN, Candidate((0, 1)), (1, 2)))
    space.add_instruction(0, "Grandchild.", Origin(Operator.REWRITTEN, Candidate((1, 0)), (3,)))
    assert space.get_shown_examples(Candidate((2, 1))) == {1, 2, 3, 9}
    assert space.get_shown_examples(Candidate((1, 0))) == {1, 2}


def test_bootstrap_interval_matches_scipy():
    values = np.random.default_rng(0).exponential(size=200)
    interval = compute_bootstrap_interval(lambda indices: values[indices].mean(), len(values), seed=0)
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    assert (interval.low, interval.high) == pytest.approx(tuple(expected), abs=0.02)
