"""Reading an MLflow run, and starting MLflow's servers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

SERVER_START_TIMEOUT_SECONDS = 180


def read_series(client, run_id):
    """Return each metric that is logged against metric calls, as pairs of a step and a value."""
    keys = [key for key in client.get_run(run_id).data.metrics if "/" in key and key.endswith("score")]
    return {key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key)) for key in keys}


def read_artifacts(client, run_id):
    directory = Path(client.download_artifacts(run_id, ""))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")}


@contextlib.contextmanager
def start_mlflow_server(arguments, directory):
    """Run `mlflow ARGUMENTS` on a free local port, and yield its URL once it is healthy."""
    # Bound but not listening, so that no other test gets the port while the server starts.
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    environment = {
        **os.environ,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "mlflow", *arguments, "--port", str(port), "--workers", "1"]
    process = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True)
    url = f"http://127.0.0.1:{port}"
    try:
        _wait_until_healthy(url, process)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reservation.close()


def _wait_until_healthy(url, process):
    deadline = time.monotonic() + SERVER_START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.2)
    pytest.fail(f"{' '.join(process.args)} did not start")
