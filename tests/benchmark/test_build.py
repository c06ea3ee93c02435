import json

import pytest

from benchmarks.build import ALL_TABLE_BUILDERS, REPOSITORY_ROOT, list_documents, replace_tables


def test_replace_tables_writes_means_of_raw_results(tmp_path):
    tokens = {"input_tokens": 2_000, "cached_tokens": 1_000, "input_cost_with_repeats": 1}
    costs = [("HbBoPs", 50), ("HbBoPs", 70), ("MIPROv2", 100)]
    rows = [{"optimizer": name, "input_cost": cost, **tokens} for name, cost in costs]
    write_rows(tmp_path / "benchmarks/timings/input_cost.jsonl", rows)
    document = replace_tables("Before.\n<!-- table input-cost -->\nStale.\n<!-- end -->\nAfter.\n", tmp_path)
    assert "| HbBoPs | 2,000 | 1,000 | 0.60 | 1.00 |" in " ".join(document.split())
    assert "Stale." not in document
    assert document.endswith("<!-- end -->\nAfter.\n")
    assert replace_tables(document, tmp_path) == document


def write_rows(path, rows):
    path.parent.mkdir(parents=True)
    path.write_text("\n".join(map(json.dumps, rows)))


def test_live_table_omits_seed_that_an_optimizer_lacks(tmp_path):
    usage = {"lm_calls": 10, "input_tokens": 90, "output_tokens": 10, "input_tokens_per_call": 9}
    scores = [("a", "x", 0, 0.2), ("b", "x", 0, 0.4), ("a", "y", 0, 0.6), ("b", "y", 0, 0.6), ("a", "x", 1, 1.0)]
    fields = ("optimizer", "task", "seed", "test_score")
    write_rows(tmp_path / "live/results.jsonl", [dict(zip(fields, row, strict=True)) | usage for row in scores])
    assert list(ALL_TABLE_BUILDERS["live"](tmp_path).loc["`a`"]) == ["0.20", "0.60", "0.40", "10", "100", "9"]


def test_shortfall_table_uses_only_latest_release(tmp_path):
    run = {"format_version": 1, "method": "pooled", "examples": 250, "budget": 750}
    results = [("0.1.0", 0, 9), ("0.2.0", 0, 1), ("0.2.0", 1, 3)]
    rows = [{**run, "release": release, "seed": seed, "shortfall": value} for release, seed, value in results]
    write_rows(tmp_path / "tables/grids/results.jsonl", rows)
    assert list(ALL_TABLE_BUILDERS["grids"](tmp_path).loc["`pooled`"]) == ["2.00 ± 1.00", "2", "0.2.0"]


def test_simulator_table_gives_error_over_seeds(tmp_path):
    gains = [("x", 0, -2), ("y", 0, 4), ("x", 1, 2), ("y", 1, 4)]
    rows = [{"optimizer": "a", "world": world, "seed": seed, "gain": gain, "cost": 5} for world, seed, gain in gains]
    write_rows(tmp_path / "simulator/results.jsonl", rows)
    assert list(ALL_TABLE_BUILDERS["simulator"](tmp_path).loc["`a`"]) == ["5", "0.0", "4.0", "2.0 ± 1.0", "25.0%", "2"]


@pytest.mark.parametrize("path", list_documents(REPOSITORY_ROOT), ids=lambda path: path.name)
def test_published_tables_match_raw_results(path):
    """If this fails, run `python -m benchmarks.build`."""
    document = path.read_text(encoding="utf-8")
    assert replace_tables(document, REPOSITORY_ROOT) == document
