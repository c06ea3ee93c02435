import json
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import Mock

import pytest

from dspy_hbbops import InputError
from dspy_hbbops.core import child_process
from dspy_hbbops.core.child_process import ChildProcess
from dspy_hbbops.core.space import PredictorChoices

EXIT_TIMEOUT_SECONDS = 60
# It has no main guard. The child reports on the inherited stderr that it is busy.
KILLED_SCRIPT = """
from dspy_hbbops.core.child_process import ChildProcess

ChildProcess().call_function(exec, "import os, time; os.write(2, b'busy'); time.sleep(600)")
"""

shared_child = ChildProcess()


def get_shared_child_id():
    return shared_child.call_function(os.getpid)


def test_calls_run_in_one_other_process():
    assert get_shared_child_id() == get_shared_child_id() != os.getpid()


def test_call_sees_current_directory_and_environment(monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "1")
    assert shared_child.call_function(os.getenv, "SOME_SETTING") == "1"
    monkeypatch.delenv("SOME_SETTING")
    assert shared_child.call_function(os.getenv, "SOME_SETTING") is None
    assert shared_child.call_function(os.getcwd) == str(Path.cwd())


def test_printed_text_does_not_corrupt_large_reply():
    shared_child.call_function(print, "text" * 10_000)
    assert shared_child.call_function(bytes.upper, b"a" * 1_000_000) == b"A" * 1_000_000


def test_own_error_keeps_its_type():
    with pytest.raises(InputError):
        shared_child.call_function(PredictorChoices, "prompt", [], [])


def test_library_error_becomes_runtime_error():
    with pytest.raises(RuntimeError, match="JSONDecodeError: Expecting value"):
        shared_child.call_function(json.loads, "")


def test_call_runs_locally_after_child_is_killed():
    child = ChildProcess()
    os.kill(child.call_function(os.getpid), signal.SIGKILL)
    assert child.call_function(os.getpid) == os.getpid()


@pytest.mark.parametrize("executable", ["missing/python", "application", None])
def test_call_runs_locally_without_interpreter(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert ChildProcess().call_function(os.getpid) == os.getpid()


def test_interrupted_call_leaves_no_stale_reply(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(child_process.pickle, "load", Mock(side_effect=KeyboardInterrupt))
        shared_child.call_function(str, "first")
    assert shared_child.call_function(str, "second") == "second"


def test_fork_starts_its_own_child():
    child_id = get_shared_child_id()
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        assert executor.submit(get_shared_child_id).result() != child_id
    assert get_shared_child_id() == child_id


def test_busy_child_exits_after_parent_is_killed():
    Path("script.py").write_text(KILLED_SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "script.py"], env=environment, stderr=subprocess.PIPE, bufsize=0) as parent:
        assert parent.stderr.read(4) == b"busy"
        parent.kill()
        # The pipe ends only when the child has closed it too.
        assert select.select([parent.stderr], [], [], EXIT_TIMEOUT_SECONDS)[0]
        assert parent.stderr.read() == b""
