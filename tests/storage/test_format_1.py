"""Journals that commit 7af4480 wrote must reopen in every later release."""

import dataclasses
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dspy_hbbops import ResumeError
from dspy_hbbops.methods.config import CONFIG_KEY
from dspy_hbbops.methods.registry import get_named_methods
from dspy_hbbops.parts import Hyperband, Pooled
from dspy_hbbops.runtime.run_identity import matches_format_1_method
from dspy_hbbops.storage.journal import Journal
from tests.storage.format_1.scenarios import SCENARIOS, ParityEngine, TableScore, run_compile, run_selection

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED_WINNERS = json.loads((FIXTURE_DIRECTORY / "winners.json").read_text())
METHOD_DIGESTS = json.loads((FIXTURE_DIRECTORY / "method_digests.json").read_text())
FINISHED = [name for name, (_, _, interrupt_at) in SCENARIOS.items() if interrupt_at is None]
INTERRUPTED = [name for name in SCENARIOS if name not in FINISHED]


def restore_journal(name):
    Path("run").mkdir()
    with closing(sqlite3.connect("run/journal.sqlite")) as database:
        database.executescript((FIXTURE_DIRECTORY / f"{name}.sql").read_text())


def read_calls():
    with closing(sqlite3.connect("run/journal.sqlite")) as database:
        return dict(database.execute("SELECT key, value FROM calls"))


@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_reopens_to_same_winner_without_calls(name):
    request_log_class, run, _ = SCENARIOS[name]
    restore_journal(name)
    request_log = request_log_class()
    result = run(request_log, "run")
    assert request_log.requests == []
    assert {"prompt": result.best.text, "score": result.score} == EXPECTED_WINNERS[name]


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_run_continues_without_repeating_calls(name):
    request_log_class, run, _ = SCENARIOS[name]
    restore_journal(name)
    stored_calls = read_calls()
    request_log = request_log_class()
    result = run(request_log, "run")
    assert result.best.text == EXPECTED_WINNERS[name]["prompt"]
    assert stored_calls.items() <= read_calls().items()
    assert len(request_log.requests) == len(read_calls()) - len(stored_calls)


@pytest.mark.parametrize("name", METHOD_DIGESTS)
def test_method_digest_matches_only_its_method(name):
    methods = get_named_methods()
    assert [other for other in methods if matches_format_1_method(METHOD_DIGESTS[name], methods[other])] == [name]


def test_method_object_reopens_run_of_its_name():
    restore_journal("compile_finished")
    engine = ParityEngine()
    run_compile(engine, "run", method=Pooled())
    assert engine.requests == []


@pytest.mark.parametrize("name", ["compile_finished", "compile_method_object"])
def test_other_method_is_refused(name):
    restore_journal(name)
    with pytest.raises(ResumeError, match="method"):
        run_compile(ParityEngine(), "run", method=Pooled(eta=4))


def test_new_run_names_the_changed_method_setting():
    run_selection(TableScore(), "run", Hyperband(eta=2))
    with pytest.raises(ResumeError, match=r"method\.eta \(was 2, now 3\)"):
        run_selection(TableScore(), "run", Hyperband(eta=3))


def test_config_keeps_stored_name_of_renamed_field():
    @dataclasses.dataclass(frozen=True)
    class Renamed(Hyperband):
        new_name: int = dataclasses.field(default=1, metadata={CONFIG_KEY: "old_name"})

    assert Renamed().get_config()["old_name"] == 1


def test_run_from_checkout_reopens_without_calls():
    restore_journal("compile_finished")
    with closing(Journal("run")) as journal:
        journal.set_metadata("start", {**journal.metadata["start"], "release": "not installed"})
    engine = ParityEngine()
    run_compile(engine, "run")
    assert engine.requests == []
