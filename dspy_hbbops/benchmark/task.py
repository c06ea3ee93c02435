"""A program with its metric, data and options."""

from dataclasses import dataclass
from typing import Any

import dspy


@dataclass(frozen=True)
class Task:
    """What a command of the command line works on.

    Attributes:
        arguments: The keyword arguments of `compile`.
        options: The keyword arguments of the optimizer.
    """

    name: str
    program: dspy.Module
    metric: Any
    arguments: dict[str, Any]
    options: dict[str, Any]
