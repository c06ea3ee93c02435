import json
import pickle

import pytest

from dspy_hbbops import Result
from dspy_hbbops.core.history import Measurement
from dspy_hbbops.core.outcome import Usage
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.run_report import DatasetScores, RetrievalMeasurement
from tests.support.reports import build_grown_result, build_result, replace_fields

SPACE = SearchSpace([PredictorChoices.from_values("p", ["Old.", "New."], [[], [{"q": "xxxxx"}]])], original=(0, 0))
BETTER_RETRIEVAL = RetrievalMeasurement(8, PairedComparison.from_scores([1] * 30, [0, 1] * 15), is_better=True)
FORMAT_1_KEYS = {
    *("format_version", "method", "winner", "kept_original", "prompts", "measured", "test", "stop_reason"),
    *("metric_calls", "test_calls", "usage", "seconds", "notes"),
}


def build_improved_result(**fields):
    def score(candidate, index):
        return index % 4 < (3 if candidate == (1, 1) else 1)

    return build_result(SPACE, [(1, 1), (0, 0)], 40, score, **fields)


def build_unchanged_result(**fields):
    return build_result(SPACE, [(0, 0), (1, 0)], 3, lambda *_: 1, **fields)


@pytest.mark.parametrize(
    "expected_text",
    [
        "i1-d1 (2 of 4 prompts tried)",
        '"New." with 1 demo\n',
        "0.750 on 40 examples, biased upward by selection",
        "winner 0.750, original 0.250 on the 40",
        "original 0.500, winner 1.000 on 30 held-out examples",
        "better than the original",
        "original 1, winner 3 input tokens a call, estimated from the prompt's length",
        "80 paid LM calls, 1,200 tokens (600 from the provider's prompt cache), $0.5000",
    ],
)
def test_summary_reports_winner_gain_and_cost(expected_text):
    usage = Usage(lm_calls=80, input_tokens=1_000, output_tokens=200, cost=0.5, cached_tokens=600)
    test = PairedComparison.from_scores([1] * 30, [0, 1] * 15)
    assert expected_text in repr(build_improved_result(test=test, usage=usage))


@pytest.mark.parametrize(
    "expected_text",
    [
        "i2-d2, after 2 rewrites (9 of 16 prompts tried)",
        "2 examples fixed, 1 broken",
        "original 50, winner 250 input tokens a call\n",
        "0.500 with 4 demos retrieved for each input, 1.000 with fixed demos, on 2 validation examples",
        "at 350 input tokens a call: not clearly better",
        "140 metric calls, 3 reflection calls",
    ],
)
def test_summary_reports_growth_and_retrieval(expected_text):
    assert expected_text in repr(build_grown_result())


def test_summary_reports_kept_original():
    assert "the original prompt; the evidence favors no other" in repr(build_unchanged_result())


def test_summary_warns_of_few_examples():
    assert "too few examples" in repr(build_unchanged_result())


def test_summary_reports_unknown_cost():
    assert "price unknown" in repr(build_unchanged_result(usage=Usage(lm_calls=6, unpriced_calls=6)))


def test_summary_names_dataset_metric():
    scores = DatasetScores("macro_f1", {(1, 1): Measurement(0.625, 40)})
    summary = repr(build_improved_result(dataset_scores=scores, test=PairedComparison.from_scores([1, 1], [0, 1])))
    assert "macro_f1 0.625 on 40 examples" in summary
    assert "macro_f1: original 0.500, winner 1.000" in summary


def test_summary_points_to_better_retrieval_program():
    assert "clearly better; result.retrieval_program" in repr(build_improved_result(retrieval=BETTER_RETRIEVAL))


def test_summary_describes_retrieval_winner():
    result = build_grown_result()
    result.report.state.choice = Choice((2, 3))
    assert "with 4 demos retrieved for each input" in repr(result)
    assert "+(4 demos retrieved for each input)" in result.diff()


@pytest.mark.parametrize(
    ("uri", "expected_text"),
    [
        ("sqlite:///my runs.db", "mlflow ui --backend-store-uri 'sqlite:///my runs.db'"),
        ("https://mlflow.example/", "open https://mlflow.example/#/runs/abc"),
    ],
)
def test_summary_links_to_mlflow_run(uri, expected_text):
    assert expected_text in repr(build_unchanged_result(mlflow_run_id="abc", mlflow_uri=uri))


def test_diff_shows_instruction_and_demos():
    assert {"-Old.", "+New.", "+q: xxxxx"} <= set(build_improved_result().diff().splitlines())


def test_diff_reports_kept_original():
    assert build_unchanged_result().diff() == "The winner is the original prompt."


def test_retrieval_program_is_offered_only_if_better():
    better_report = build_improved_result(retrieval=BETTER_RETRIEVAL).report
    assert Result(better_report, build_retrieval_program=lambda: "program").retrieval_program == "program"
    assert Result(build_grown_result().report, build_retrieval_program=lambda: "program").retrieval_program is None


def test_to_dict_adds_keys_to_format_1():
    summary = json.loads(json.dumps(build_grown_result().to_dict()))
    assert summary["format_version"] == 1
    assert summary.keys() >= FORMAT_1_KEYS
    assert summary["reflection_calls"] == 3
    assert summary["input_tokens_per_call"] == {"winner": 250, "original": 50, "is_measured": True}


def test_pickled_result_omits_secrets():
    result = replace_fields(build_improved_result(), secrets=frozenset({"lm-key-12345"}))
    pickled = pickle.dumps(result)
    assert b"lm-key-12345" not in pickled
    assert repr(pickle.loads(pickled)) == repr(result)
