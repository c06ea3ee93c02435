"""Limiting NumPy's and SciPy's matrix operations to one thread."""

import functools
import importlib
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

from dspy_hbbops.core.shared_setting import share_setting


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    # The controller finds only the libraries that are loaded, and SciPy has a BLAS of its own.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController().select(user_api="blas")


@share_setting
def limit_blas_threads() -> AbstractContextManager[object]:
    """More threads would only spin on matrices this small, and would make rounding depend on the machine."""
    return _get_blas_controller().limit(limits=1)
