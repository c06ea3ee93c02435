"""Search a DSPy program's instructions and demos with multi-fidelity racing and a Gaussian process.

Names load on first use, so that importing the package loads neither DSPy, torch nor MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dspy_hbbops.core.errors import (
    BudgetError,
    HbBoPsError,
    InputError,
    JournalError,
    ResumeError,
    ScoringError,
    ServiceError,
)

if TYPE_CHECKING:
    from dspy_hbbops.benchmark.comparison.comparison import compare
    from dspy_hbbops.core.events import PhaseStarted, RungScored, SearchStarted, Spent
    from dspy_hbbops.core.prompt import Prompt
    from dspy_hbbops.local_model.adapter import BriefAdapter
    from dspy_hbbops.local_model.engine import local_lm
    from dspy_hbbops.result import Result, load_result
    from dspy_hbbops.selection import select_prompt
    from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer
    from dspy_hbbops.teleprompt.saving import load_program, save_program

_MODULES = {
    "BriefAdapter": "local_model.adapter",
    "HbBoPsOptimizer": "teleprompt.optimizer",
    "Prompt": "core.prompt",
    **dict.fromkeys(("PhaseStarted", "RungScored", "SearchStarted", "Spent"), "core.events"),
    **dict.fromkeys(("Result", "load_result"), "result"),
    "compare": "benchmark.comparison.comparison",
    **dict.fromkeys(("load_program", "save_program"), "teleprompt.saving"),
    "local_lm": "local_model.engine",
    "select_prompt": "selection",
}

__all__ = [
    "BriefAdapter",
    "BudgetError",
    "HbBoPsError",
    "HbBoPsOptimizer",
    "InputError",
    "JournalError",
    "PhaseStarted",
    "Prompt",
    "Result",
    "ResumeError",
    "RungScored",
    "ScoringError",
    "SearchStarted",
    "ServiceError",
    "Spent",
    "compare",
    "load_program",
    "load_result",
    "local_lm",
    "save_program",
    "select_prompt",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
