import dataclasses
import itertools
import shutil
from pathlib import Path

import pandas as pd
import pytest

from dspy_hbbops import JournalError
from dspy_hbbops.core.events import RungScored
from dspy_hbbops.core.history import History, Measurement
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.search_state import Choice
from dspy_hbbops.reporting.run_report import DatasetScores
from dspy_hbbops.reporting.stored import writer
from dspy_hbbops.result import load_result
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from tests.storage.test_format_1 import EXPECTED_WINNERS, FINISHED, INTERRUPTED, SCENARIOS, restore_journal
from tests.support import scripted
from tests.support.compiling import GROWING, CompileHarness
from tests.support.reports import build_grown_result, replace_fields, run_search


def store_result(result):
    """Write the journal that a run with this result would have."""
    state = result.report.state
    journal = Journal("run")
    for kind, history in ((JobKind.EVALUATION, state.history), (JobKind.TRAINING, state.training_history)):
        for candidate, outcomes in history.evaluations.items():
            is_retrieval = any(prompt.retrieval_count for prompt in state.space.get_prompts(candidate).values())
            for index, outcome in outcomes.items():
                journal.stage_call(
                    JobKey.for_candidate(JobKind.RETRIEVAL if is_retrieval else kind, candidate, index), outcome
                )
    metadata = RunMetadata(journal)
    metadata.identity = {"entry point": "compile"}
    writer.ReportWriter(metadata, lambda: result.report).store_report(is_final=True)
    journal.close()


def assert_same_result(loaded, expected):
    assert repr(loaded) == repr(replace_fields(expected, run_dir=loaded.run_dir))
    assert loaded.to_dict() == expected.to_dict()
    assert loaded.diff() == expected.diff()
    loaded_tables = loaded.tables()
    for name, table in expected.tables().items():
        pd.testing.assert_frame_equal(sort_rows(loaded_tables[name]), sort_rows(table), atol=1e-6, obj=name)


def sort_rows(table):
    """Candidates with equal estimates are in the order of their first outcome, which a journal does not keep."""
    return table.sort_values(list(table.select_dtypes(exclude="number")), ignore_index=True)


def create_copying_callback(rung_number):
    """Copy the journal as `kill -9` would leave it."""
    rung_numbers = itertools.count(1)

    def copy_journal(event):
        if isinstance(event, RungScored) and next(rung_numbers) == rung_number:
            snapshot = Journal("run", read_only=True)
            copy = Journal("killed")
            for key, outcome in snapshot.calls.items():
                copy.stage_call(key, outcome)
            for name, value in snapshot.metadata.items():
                copy.set_metadata(name, value)
            copy.close()

    return copy_journal


def test_load_result_restores_every_field():
    result = build_grown_result()
    result.report.state.choice = Choice((2, 3), estimate=0.8, gain_probability=0.9)
    result = replace_fields(result, dataset_scores=DatasetScores("f1", {(2, 3): Measurement(0.7, 20)}), seconds=12.5)
    store_result(result)
    loaded = load_result("run")
    assert_same_result(loaded, result)
    assert loaded.report.state.rungs == result.report.state.rungs
    assert loaded.report.training_descriptions == result.report.training_descriptions
    assert loaded.program is None


def test_stored_report_holds_no_credential():
    result = build_grown_result("lm-key-12345 redis://me:url-12345@host")
    result.report.state.training_history.evaluations.clear()
    store_result(replace_fields(result, secrets=frozenset({"lm-key-12345"})))
    assert b"-12345" not in Path("run/journal.sqlite").read_bytes()
    assert "[redacted]" in load_result("run").best.instruction


@pytest.mark.slow
def test_load_result_equals_selection_result():
    result = run_search(run_dir="run")
    assert_same_result(load_result("run"), result)


@pytest.mark.slow
def test_load_result_equals_growing_compile_result():
    testset = scripted.create_examples(20, start=500)
    result = CompileHarness(**GROWING, max_metric_calls=240, testset=testset, run_dir="run").run().result
    assert result.reflection_calls > 0
    assert len(result.tables()["test_examples"]) == 20
    assert_same_result(load_result("run"), result)


@pytest.mark.slow
def test_load_result_keeps_totals_after_reopening():
    first_result = run_search(run_dir="run")
    run_search(run_dir="run")
    assert load_result("run").seconds == first_result.seconds


@pytest.mark.slow
def test_load_result_follows_larger_budget():
    run_search(run_dir="run", max_calls=100)
    result = run_search(run_dir="run", max_calls=300)
    assert_same_result(load_result("run"), result)


@pytest.mark.slow
def test_load_result_shows_leader_of_killed_run(monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_FACTOR", 0)
    result = run_search(run_dir="run", callbacks=[create_copying_callback(rung_number=8)])
    loaded = load_result("killed")
    assert loaded.report.state.rungs == result.report.state.rungs[:8]
    assert loaded.winner == result.report.state.rungs[7].leader
    assert loaded.metric_calls == len(Journal("killed", read_only=True).calls)
    assert loaded.stop_reason.startswith("interrupted")


@pytest.mark.slow
def test_load_result_shows_additions_after_last_checkpoint(monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_FACTOR", 1e9)
    store_report = writer.ReportWriter.store_report
    monkeypatch.setattr(
        writer.ReportWriter, "store_report", lambda self, is_final: is_final or store_report(self, False)
    )
    result = CompileHarness(**GROWING, max_metric_calls=240, run_dir="run").run().result
    loaded = load_result("run")
    expected_space = result.report.state.space
    assert expected_space.additions
    assert loaded.report.state.space.additions == expected_space.additions
    assert loaded.report.state.space.predictors[0].instructions == expected_space.predictors[0].instructions
    assert (loaded.metric_calls, loaded.reflection_calls) == (result.metric_calls, result.reflection_calls)
    assert loaded.usage == result.usage
    assert "before it stored a winner" in loaded._repr_html_()


@pytest.mark.slow
def test_resume_that_fails_early_keeps_stored_report():
    result = run_search(run_dir="run", max_calls=100)
    journal = Journal("run")
    journal.add_call(JobKey(JobKind.PROPOSAL, "", "0"), next(iter(journal.calls.values())))
    state = dataclasses.replace(result.report.state, history=History(), choice=None)
    writer.ReportWriter(RunMetadata(journal), lambda: dataclasses.replace(result.report, state=state)).store_report(
        False
    )
    journal.close()
    assert load_result("run").winner == result.winner != (0, 0)


@pytest.mark.parametrize("name", FINISHED)
def test_load_result_shows_score_of_finished_format_1_run(name):
    restore_journal(name)
    content = Path("run/journal.sqlite").read_bytes()
    loaded = load_result("run")
    assert loaded.score == EXPECTED_WINNERS[name]["score"]
    assert not loaded.stop_reason.startswith("interrupted")
    assert "stored no examples" in repr(loaded)
    assert loaded.tables()["leaderboard"].calls.sum() > 100
    assert Path("run/journal.sqlite").read_bytes() == content


@pytest.mark.parametrize("name", INTERRUPTED)
def test_load_result_marks_interrupted_format_1_run(name):
    restore_journal(name)
    loaded = load_result("run")
    assert loaded.stop_reason == "interrupted"
    assert not loaded.tables()["leaderboard"].empty


@pytest.mark.slow
def test_load_result_marks_missing_texts_of_format_1_run():
    restore_journal("compile_tested")
    loaded = load_result("run")
    shutil.copytree("run", "resumed")
    engine_class, run, _ = SCENARIOS["compile_tested"]
    resumed = run(engine_class(), "resumed")
    assert loaded.best.instruction == resumed.best.instruction == "Think about parity."
    assert loaded.test == resumed.test
    assert loaded.usage == resumed.usage
    assert "(instruction 0, whose text is not stored)" in loaded.diff()
    assert "(training example 8, whose text is not stored)" in loaded._repr_html_()
    assert load_result("resumed").best.text == resumed.best.text


def test_load_result_rejects_directory_without_journal():
    with pytest.raises(JournalError, match="no journal"):
        load_result("missing")
    assert not Path("missing").exists()


def test_load_result_rejects_comparison():
    journal = Journal("run")
    RunMetadata(journal).identity = {"entry point": "compare"}
    journal.close()
    with pytest.raises(JournalError, match="written by compare"):
        load_result("run")


def test_load_result_rejects_later_report_version():
    store_result(build_grown_result())
    metadata = RunMetadata(Journal("run"))
    metadata.report = {**metadata.report, "version": 2}
    metadata.journal.close()
    with pytest.raises(JournalError, match=r"version 2.*Upgrade"):
        load_result("run")
