"""Waiting for the product's background threads."""

import threading

from dspy_hbbops.core.preload import submit_preload
from dspy_hbbops.runtime.worker_pool import WORKER_THREAD_NAME

# Only a test that fails waits this long.
WAIT_SECONDS = 300


def wait_for_preloads():
    """A background import can change the environment, and a fork during one can deadlock."""
    submit_preload(lambda: None).result(WAIT_SECONDS)


def join_workers():
    for thread in threading.enumerate():
        if thread.name == WORKER_THREAD_NAME:
            thread.join(WAIT_SECONDS)
