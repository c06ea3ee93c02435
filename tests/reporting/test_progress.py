import io

import pytest

from dspy_hbbops.reporting.progress import ProgressDisplay
from tests.support.reports import run_search


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


def test_progress_prints_nothing_without_terminal(capfd):
    run_search(progress=True, method="hyperband")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("method", "score_suffix"), [("pooled", "(est.)"), ("hyperband", " on ")])
def test_progress_shows_calls_rung_and_best_score(monkeypatch, method, score_suffix):
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    run_search(progress=True, method=method)
    for expected_text in ("Searching", "/300 calls", "rung ", "best ", score_suffix, "left"):
        assert expected_text in terminal.getvalue()


def test_progress_error_does_not_end_search(monkeypatch):
    monkeypatch.setattr(ProgressDisplay, "__call__", lambda *_: 1 / 0)
    assert run_search(progress=True).winner == (1, 2)
