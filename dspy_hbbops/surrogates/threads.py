"""Limiting small matrix operations to one thread."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import ThreadpoolController


@functools.cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """More threads would only spin on matrices this small, and would make rounding depend on the machine.

    OpenMP's limit belongs to the calling thread, so unlike `torch.set_num_threads` this changes nothing global.
    Gradients are enabled because the caller may have disabled them.
    """
    torch.get_num_threads()  # torch sets a thread's limit on first use, which must not undo ours.
    with _get_openmp_controller().limit(limits=1), torch.inference_mode(False), torch.enable_grad():
        yield
