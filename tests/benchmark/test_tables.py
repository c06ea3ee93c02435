import json
from pathlib import Path

import pytest

from dspy_hbbops import InputError
from dspy_hbbops.benchmark.replay.score_tables import read_table, read_tables, write_table
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.space import PredictorChoices, SearchSpace


def test_table_round_trips_graded_scores_and_two_predictors(tmp_path):
    space = SearchSpace(
        [
            PredictorChoices.from_values("find", ["a", "é"], [[]]),
            PredictorChoices.from_values("say", ["c"], [[], [{"x": 1}]]),
        ]
    )
    scores = {Candidate((0, 0, 0, 0)): [0.5, -1], Candidate((1, 0, 0, 1)): [1, 0.25]}
    write_table(tmp_path / "t.json", {"name": "t"}, space, scores)
    table = read_table(tmp_path / "t.json")
    assert [choices.instructions for choices in table.predictors] == [["a", "é"], ["c"]]
    assert [choices.demo_values for choices in table.predictors] == [[[]], [[], [{"x": 1}]]]
    assert table.space.allowed == [(0, 0, 0, 0), (1, 0, 0, 1)]
    assert table.scores.tolist() == [[0.5, -1], [1, 0.25]]


def test_table_space_is_product_for_grid_and_list_for_pool(table_directory):
    grid, pool = read_tables(table_directory)
    assert grid.space.allowed is None
    assert grid.space.size == 24
    assert len(pool.space.allowed) == 12
    assert grid.group == "synthetic"


def test_read_tables_opens_recorded_tables():
    tables = read_tables(Path(__file__).parents[2] / "tables")
    assert sorted(len(table.predictors) for table in tables) == [1, 1, 2]
    assert any((table.scores % 1).any() for table in tables)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_table_ignores_encoding(table_directory, encoding):
    path = table_directory / "grid.json"
    original = read_table(path)
    path.write_text(path.read_text(), encoding=encoding)
    assert read_table(path).checksum == original.checksum


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.pop("prompts"), "no 'prompts'"),
        (lambda table: table.update(format_version=2), "format version 2"),
        (lambda table: table["prompts"][1].update(scores="01"), "same number of scores"),
        (lambda table: table["prompts"][1].update(demo_set=0), "listed twice"),
        (lambda table: table["prompts"][1].update(instruction=-1), "does not exist"),
        (lambda table: table["prompts"][1].update(scores=[float("nan")] * 120), "finite"),
        (lambda table: table.update(name="pool"), "More than one table"),
    ],
)
def test_read_tables_names_cause_of_invalid_table(table_directory, corrupt, message):
    table = json.loads((table_directory / "grid.json").read_text())
    corrupt(table)
    (table_directory / "grid.json").write_text(json.dumps(table))
    with pytest.raises(InputError, match=message):
        read_tables(table_directory)
