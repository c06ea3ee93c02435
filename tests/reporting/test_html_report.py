import re

import numpy as np
import pytest

from dspy_hbbops import Result
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.reporting.html_report import render_html_report
from dspy_hbbops.reporting.html_sections import render_confusion_matrices, render_rewrites
from dspy_hbbops.reporting.run_report import RunReport
from tests.support.reports import build_grown_result, build_result, create_choices, create_test_examples, replace_fields

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

MARKUP = "$\\broken{$ <script>alert(1)</script> \x1b[2J \ud800"


def render_without_plots(result):
    return render_html_report(result.report, result.tables(), {"lineage": b""})


def read_table_rows(page):
    return [re.findall(r">([^<]*)</(?:td|th|div)>(?<!></th>)", row) for row in re.findall("<tr>(.*?)</tr>", page)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("predictors", "candidate_count"),
    [
        ([create_choices("p", 1, 1)], 1),
        ([create_choices("p", 20, 500)], 300),
        ([create_choices(f"p{index}", 3, 4) for index in range(6)], 30),
    ],
    ids=["one prompt", "20 x 500", "six predictors"],
)
def test_report_renders_pool_of_any_shape(predictors, candidate_count):
    candidates = SearchSpace(predictors).sample(candidate_count, np.random.default_rng(0))
    space = SearchSpace(predictors, original=candidates[-1])
    result = build_result(space, candidates, 4, lambda candidate, index: (sum(candidate) + index) % 3)
    assert len(result.tables()["leaderboard"]) == candidate_count
    assert result._repr_html_().count("<img") == 5


def test_report_renders_run_without_evaluations():
    result = Result(RunReport(SearchState(SearchSpace([create_choices("p", 2, 2)], original=(1, 1)), 10), "pooled"))
    assert all(table.empty for table in result.tables().values())
    assert "not measured" in result._repr_html_()
    assert result.cheapest().prompt == result.best


def test_rewrites_show_diff_failures_and_measured_change():
    first, second = render_rewrites(build_grown_result().report).split("<h3>")[1:]
    assert "Rewrite 1: i0 to i1" in first
    assert "Measured change +0.286: i0-d1 scored 0.364 on 22 examples, and i1-d1 scored 0.650 on 20 examples" in first
    assert "<span>  Classify.</span><del>- Be brief.</del><ins>+ Refunds are billing.</ins>" in first
    assert [row[1] for row in read_table_rows(first)[1:]] == ["ticket 5 Be brief.", "ticket 6 Be brief."]
    # The failure of the second rewrite was scored under its parent's instruction with other demos.
    assert read_table_rows(second)[1:] == [["0.000", "ticket 7 Be brief.", "wrong 7 Be brief.", "feedback 7 Be brief."]]


def test_report_lists_fixed_and_broken_examples():
    page = render_without_plots(build_grown_result())
    sections = dict(re.findall(r"<summary>((?:Fixed|Broken).*?)</summary>(.*?)</details>", page))
    examples = {title: [row[0] for row in read_table_rows(body)[1:]] for title, body in sections.items()}
    assert examples == {
        "Fixed: the winner scores higher on 2 of 5": ["text 1", "text 2"],
        "Broken: the winner scores lower on 1 of 5": ["text 3"],
    }


def test_confusion_matrices_count_labels():
    result = replace_fields(build_grown_result(), test_examples=create_test_examples())
    assert read_table_rows(render_confusion_matrices(result.report)) == [
        ["Original", "a", "b", "c"],
        ["a", "1", "1", ""],
        ["b", "2", "1", ""],
        ["Winner", "a", "b", "c"],
        ["a", "2", "", ""],
        ["b", "1", "1", "1"],
    ]


def test_confusion_matrices_keep_classes_with_most_errors():
    rows = [(f"c{index}", f"c{index}", f"c{index}" if index < 70 else f"x{index}") for index in range(77)]
    page = render_confusion_matrices(
        replace_fields(build_grown_result(), test_examples=create_test_examples(2 * rows)).report
    )
    assert "the 20 of 77 classes with the most errors" in page
    assert read_table_rows(page)[-1][-1] == ""
    assert [row[-1] for row in read_table_rows(page) if row[0] == "c76"] == ["", "2"]


def test_confusion_matrices_skip_free_text():
    examples = create_test_examples([(f"answer {index}", "a", "b") for index in range(10)])
    assert render_confusion_matrices(replace_fields(build_grown_result(), test_examples=examples).report) == ""


def test_report_escapes_markup_in_every_text():
    result = build_grown_result(MARKUP)
    page = render_without_plots(result)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "\x1b" not in page + repr(result) + result.diff()
    assert "\ud800" not in repr(result)


def test_report_redacts_lm_key_in_every_text():
    result = replace_fields(build_grown_result("lm<key>12345"), secrets=frozenset({"lm<key>12345"}))
    table_texts = [table.to_csv() for table in result.tables().values()]
    assert "12345" not in "".join([render_without_plots(result), repr(result), result.diff(), *table_texts])


@pytest.mark.slow
def test_plots_draw_users_text_literally():
    predictors = [PredictorChoices.from_values(name, [MARKUP, "答えて"], [[]]) for name in ("$\\x{$<b>", "予測")]
    space = SearchSpace(predictors, original=(1, 0, 1, 0))
    result = build_result(space, [(0, 0, 0, 0), (1, 0, 1, 0)], 4, lambda candidate, _: sum(candidate))
    plots = result.plots()
    page = render_html_report(result.report, result.tables(), plots)
    assert "&#31572;" in page
    assert "<b>" not in page
    assert any("$\\broken{$" in text.get_text() for text in plots["effects"].axes[0].texts)


def test_lineage_plot_highlights_ancestry_of_winner():
    [axes] = build_grown_result().plots()["lineage"].axes
    _, ancestry = axes.collections
    generations = sorted((parent[0], child[0]) for parent, child in ancestry.get_segments())
    assert generations == [(0, 1), (0, 1), (1, 2), (1, 3), (2, 3)]
