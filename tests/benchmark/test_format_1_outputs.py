"""The journals of `compare` and `record` that commit 7af4480 wrote must reopen in every later release."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from tests.storage.format_1.scenarios import ParityEngine
from tests.support.command_line import run_command

pytestmark = pytest.mark.slow

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
COMPARE_COMMAND = "compare task.py --fixed-pool --seeds 1 --output comparison"


@pytest.fixture
def requests(monkeypatch):
    shutil.copy(FIXTURE_DIRECTORY / "task.py", "task.py")
    requests = []
    monkeypatch.setattr(ParityEngine, "add_request", lambda engine, request: requests.append(request))
    return requests


def restore_journal(name, directory):
    Path(directory).mkdir()
    with closing(sqlite3.connect(f"{directory}/journal.sqlite")) as database:
        database.executescript((FIXTURE_DIRECTORY / f"{name}.sql").read_text())


def read_comparison():
    table = pd.read_csv("comparison/comparison.csv", index_col="optimizer")
    return table[["test_score", "metric_calls", "lm_calls"]].to_dict("index")


def test_comparison_reopens_to_same_table_without_calls(requests):
    restore_journal("comparison", "comparison")
    run_command(COMPARE_COMMAND)
    assert requests == []
    assert read_comparison() == EXPECTED["comparison"]
    assert "Think about parity." in Path("comparison/programs/MIPROv2-seed-0.json").read_text()


def test_comparison_continues_unfinished_run(requests):
    """Without its row in the comparison's journal, the run of HbBoPs must be reopened from its own journal."""
    restore_journal("comparison", "comparison")
    restore_journal("comparison_pool", "comparison/pool-seed-0")
    restore_journal("comparison_hbbops", "comparison/hbbops-seed-0")
    with closing(sqlite3.connect("comparison/journal.sqlite")) as database, database:
        database.execute("DELETE FROM facts WHERE key = 'HbBoPs:0'")
    run_command(COMPARE_COMMAND)
    assert read_comparison() == EXPECTED["comparison"]
    # Only its test is repeated, because the key of a program has changed since.
    assert len(requests) == 10


def test_show_opens_run_inside_comparison():
    restore_journal("comparison_hbbops", "run")
    assert "62 metric calls" in run_command("show run")
    assert Path("run/report/report.html").is_file()


def test_recording_reopens_to_same_table_without_calls(requests):
    restore_journal("record", "task.run")
    run_command("record task.py --examples 8 --prompts 4 --num-instructions 2 --num-demo-sets 3")
    assert requests == []
    assert json.loads(Path("task.json").read_text()) == EXPECTED["record"]
