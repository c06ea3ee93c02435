import stat

import numpy as np
import pandas as pd
import pytest

from dspy_hbbops import BudgetError
from dspy_hbbops.benchmark.replay import bench
from dspy_hbbops.benchmark.replay.mipro_replay import generate_mipro_answers, search_table
from dspy_hbbops.benchmark.replay.report import format_calls_to_match, write_report
from dspy_hbbops.benchmark.replay.score_tables import read_tables
from dspy_hbbops.benchmark.replay.table_replay import Answer, Replay
from dspy_hbbops.benchmark.replay.variants import get_variant
from dspy_hbbops.surrogates.encoders import Encoder


@pytest.fixture
def grid(table_directory):
    return read_tables(table_directory)[0]


def create_encoder():
    return Encoder(lambda texts: [np.random.default_rng(list(text.encode())).random(6) for text in texts])


def test_replay_draws_validation_columns_by_seed(grid):
    expected = grid.scores[:, np.random.default_rng(7).integers(120, size=250)]
    assert (Replay.draw(grid, 7).validation == expected).all()


def test_replay_measures_shortfall_on_whole_table(grid):
    true_scores = grid.scores.mean(axis=1)
    expected = 100 * (true_scores.max() - true_scores[3])
    assert Replay.draw(grid, 7).compute_shortfall(grid.candidates[3]) == pytest.approx(expected)


def test_replay_scales_error_between_best_and_worst_prompt(grid):
    replay = Replay.draw(grid, 7)
    means = replay.validation.mean(axis=1)
    assert replay.compute_normalized_error(grid.candidates[means.argmax()]) == 0
    assert replay.compute_normalized_error(grid.candidates[means.argmin()]) == 1


@pytest.mark.parametrize("name", ["random", "hyperband"])
def test_replay_truncates_long_run_to_answers_of_shorter_runs(grid, name):
    replay = Replay.draw(grid, 1)
    budgets = [520, 750]
    method = get_variant(name).method
    for budget, answer in zip(budgets, replay.generate_answers(method, budgets), strict=True):
        state = replay.run_search(method, budget)
        assert answer == Answer(state.winner, sum(map(len, state.history.evaluations.values())))


@pytest.mark.parametrize("table_index", [0, 1], ids=["grid", "pool"])
def test_mipro_replay_predicts_results_of_fewer_trials(table_directory, table_index):
    replay = Replay.draw(read_tables(table_directory)[table_index], 2)
    results = search_table(replay, 14)[0].results_by_trial_count
    for trial_count in (3, 5, 12):
        evaluator, program = search_table(replay, trial_count)
        assert Answer(evaluator.get_candidate(program), evaluator.call_count) == results[trial_count]
    calls_with_repeats = 250 + 35 * 12 + 250 * 3
    assert results[12].calls < calls_with_repeats


def test_mipro_replay_stays_within_each_budget(grid):
    first, second = generate_mipro_answers(Replay.draw(grid, 2), (750, 1562))
    assert first.calls <= 750 < second.calls <= 1562


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pooled-picking", "pooled+embeddings"])
def test_variant_finds_good_prompt(grid, name):
    replay = Replay.draw(grid, 0)
    [answer] = replay.generate_answers(get_variant(name).method, [900], create_encoder())
    assert replay.compute_shortfall(answer.candidate) < 10


def test_plan_runs_refuses_budget_below_two_prompts(grid):
    with pytest.raises(BudgetError, match="at least 500"):
        bench.plan_runs([grid], ["random"], range(1), [300])


def test_benchmark_resumes_after_incomplete_line(table_directory, tmp_path, monkeypatch):
    def run_benchmark(seed_count):
        runs = bench.plan_runs(read_tables(table_directory), ["hyperband", "triple-sh"], range(seed_count), [300, 600])
        return bench.run_benchmark(runs, tmp_path / "results", process_count=1)

    first_rows = run_benchmark(2)
    with (tmp_path / "results/results.jsonl").open("a") as results_file:
        results_file.write('\n{"format_version": 1, "tab')
    executed_seeds = []
    execute_run = bench._execute_run
    monkeypatch.setattr(bench, "_execute_run", lambda run: executed_seeds.append(run.seed) or execute_run(run))
    assert run_benchmark(3)[: len(first_rows)] == first_rows
    assert len(run_benchmark(3)) == 24
    assert executed_seeds == [2] * 4
    assert stat.S_IMODE((tmp_path / "results").stat().st_mode) == 0o700


@pytest.mark.slow
def test_report_gives_mean_and_standard_error_over_seeds(table_directory, tmp_path):
    tables = read_tables(table_directory)
    runs = bench.plan_runs(tables, ["random"], range(3), [500]) + bench.plan_runs(tables, ["miprov2-preset"], [0])[:2]
    rows = bench.run_benchmark(runs, tmp_path, process_count=1)
    seed_means = pd.DataFrame(rows).query("method == 'random'").groupby("seed")["shortfall"].mean()
    report = write_report(rows, tmp_path)
    assert f"{np.mean(seed_means):.2f} ± {np.std(seed_means, ddof=1) / 3**0.5:.2f}" in report
    assert "pooled matches it with" in report
    assert (tmp_path / "curves.png").stat().st_size > 5000


@pytest.mark.parametrize(("shortfall", "expected"), [(5, "100 or fewer"), (3, "200"), (0.5, "over 800")])
def test_calls_to_match_interpolates_in_logarithm(shortfall, expected):
    assert format_calls_to_match(pd.Series([4.0, 2.0, 1.0], [100, 400, 800]), shortfall) == expected
