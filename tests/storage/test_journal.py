import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dspy_hbbops import JournalError, ResumeError, select_prompt
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Failure, Outcome, Usage
from dspy_hbbops.storage.journal import Journal
from tests.support.compiling import CompileHarness, read_journal_calls

JOURNAL_PATH = Path("run/journal.sqlite")
FORMAT_1_SCRIPT = (Path(__file__).with_name("format_1") / "compile_tested.sql").read_text()
KEY = JobKey.decode("cell:9,9:0")


def run_search(score=lambda prompt, example: prompt.instruction_index + example, max_metric_calls=60):
    return select_prompt(
        list("abc"), [], range(max_metric_calls // 3), score, max_metric_calls, "random", run_dir="run"
    )


def execute_script(script):
    JOURNAL_PATH.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(JOURNAL_PATH)) as database:
        database.executescript(script)


def read_pragma(name):
    with closing(sqlite3.connect(JOURNAL_PATH)) as database:
        return database.execute(f"PRAGMA {name}").fetchone()[0]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_format_1_journal_is_unchanged_by_opening():
    execute_script(FORMAT_1_SCRIPT + "PRAGMA journal_mode = WAL;")
    expected_bytes = JOURNAL_PATH.read_bytes()
    with closing(Journal("run")) as journal:
        assert {key.kind for key in journal.calls} == {"bootstrap", "propose", "cell", "test"}
        journal.set_metadata("leader", tuple(journal.metadata["leader"]))
    assert JOURNAL_PATH.read_bytes() == expected_bytes


def test_journal_can_read_only_metadata():
    run_search()
    journal = Journal("run", read_only=True, reads_calls=False)
    assert journal.metadata == Journal("run", read_only=True).metadata
    assert journal.calls == {}


def test_format_1_journal_is_upgraded_by_writing():
    execute_script(FORMAT_1_SCRIPT + "PRAGMA journal_mode = WAL;")
    stored_calls = read_journal_calls("run")
    with closing(Journal("run")) as journal:
        journal.add_call(KEY, Outcome(1.0))
    assert read_pragma("user_version") == 2
    assert read_pragma("journal_mode") == "delete"
    assert stored_calls.items() < read_journal_calls("run").items()


def test_journal_uses_no_shared_memory_file():
    with closing(Journal("run")) as journal:
        journal.add_call(KEY, Outcome(1.0))
        assert set(read_files("run")) == {"journal.lock", "journal.sqlite", "journal.sqlite-journal"}


def test_journal_is_private_to_its_owner():
    previous_mask = os.umask(0o022)
    try:
        with closing(Journal("run")):
            modes = {path.name: path.stat().st_mode & 0o077 for path in [Path("run"), *Path("run").iterdir()]}
    finally:
        os.umask(previous_mask)
    assert set(modes.values()) == {0}


def test_outcomes_survive_reopening():
    outcomes = {
        KEY: Outcome(-1e-300, None, Usage(1, 2, 3, 0.5, 0), {"text": "奇 \x00 \ud83d", "list": [None]}),
        JobKey.decode("cell:0,0:1"): Outcome(None, Failure("metric", "KeyError", "'gold'", "{}")),
    }
    with closing(Journal("run")) as journal:
        for key, outcome in outcomes.items():
            journal.add_call(key, outcome)
    with closing(Journal("run")) as journal:
        assert journal.calls == outcomes


def test_read_only_journal_reads_run_in_progress():
    with closing(Journal("run")) as journal:
        journal.add_call(KEY, Outcome(1.0))
        assert Journal("run", read_only=True).calls == {KEY: Outcome(1.0)}


def test_read_only_journal_reads_wal_of_killed_format_1_run():
    Path("run").mkdir()
    with closing(sqlite3.connect(JOURNAL_PATH)) as database:
        database.executescript("PRAGMA journal_mode = WAL;" + FORMAT_1_SCRIPT)
        shutil.copytree("run", "killed")
    expected_files = read_files("killed")
    journal = Journal("killed", read_only=True)
    assert [key.encode() for key in journal.calls] == list(read_journal_calls("run"))
    assert journal.format_version == 1
    assert read_files("killed") == expected_files


def test_read_only_journal_ignores_commit_of_killed_run():
    run_search()
    with closing(sqlite3.connect(JOURNAL_PATH)) as database:
        # A small page cache makes SQLite write to the file before the transaction ends.
        database.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE calls SET value = zeroblob(9000);")
        shutil.copytree("run", "killed")
    expected_files = read_files("killed")
    assert Journal("killed", read_only=True).calls == Journal("run", read_only=True).calls
    assert read_files("killed") == expected_files


def test_read_only_journal_reports_missing_journal():
    with pytest.raises(JournalError, match="Found no journal"):
        Journal("run", read_only=True)
    assert not Path("run").exists()


def test_read_only_journal_refuses_writes():
    Journal("run").close()
    with pytest.raises(JournalError, match="read_only=True"):
        Journal("run", read_only=True).set_metadata("leader", [0, 0])


def test_journal_in_use_is_refused_until_closed():
    with closing(Journal("run")), pytest.raises(JournalError, match="Another run is using"):
        run_search()
    assert run_search().best.instruction == "c"


CORRUPTIONS = {
    "not a database": lambda: JOURNAL_PATH.write_bytes(b"something else" * 100),
    "truncated": lambda: JOURNAL_PATH.write_bytes(JOURNAL_PATH.read_bytes()[:-5000]),
    "changed score": lambda: execute_script("UPDATE calls SET value = replace(value, '.0', '.5') WHERE id = 7"),
    "other application": lambda: execute_script("PRAGMA application_id = 7"),
    "missing table": lambda: execute_script("DROP TABLE facts"),
}


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_journal_is_reported_and_unchanged(corruption, read_only):
    execute_script(FORMAT_1_SCRIPT)
    CORRUPTIONS[corruption]()
    expected_bytes = JOURNAL_PATH.read_bytes()
    with pytest.raises(JournalError, match="is damaged"):
        Journal("run", read_only=read_only)
    assert JOURNAL_PATH.read_bytes() == expected_bytes


def test_later_format_is_refused():
    execute_script(FORMAT_1_SCRIPT + "PRAGMA user_version = 3;")
    with pytest.raises(JournalError, match="format version 3"):
        Journal("run")


def test_full_disk_stops_run_and_keeps_stored_calls(monkeypatch):
    connect = sqlite3.connect
    scored_examples = []

    def connect_with_size_limit(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 6")
        return database

    def score(prompt, example):
        scored_examples.append(example)
        return prompt.instruction_index

    with monkeypatch.context() as patch, pytest.raises(JournalError, match=r"(?s)disk is full.*To resume"):
        patch.setattr(sqlite3, "connect", connect_with_size_limit)
        run_search(score, 180)
    stored_count = len(read_journal_calls("run"))
    assert stored_count == len(scored_examples) - 1
    scored_examples.clear()
    assert run_search(score, 180).metric_calls == stored_count + len(scored_examples)


def test_unusable_directory_is_reported():
    Path("run").write_text("a file")
    with pytest.raises(JournalError, match="Cannot write"):
        run_search()


def test_journal_of_other_entry_point_is_refused():
    run_search()
    with pytest.raises(ResumeError, match="entry point"):
        CompileHarness(run_dir="run").run()
