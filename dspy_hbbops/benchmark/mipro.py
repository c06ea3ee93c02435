"""DSPy's MIPROv2 on a given pool."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dspy

# MIPROv2's default for max_bootstrapped_demos and max_labeled_demos.
MIPRO_DEMO_CAP = 4
# The options under which a compile searches its first pool only.
FIXED_POOL_OPTIONS: dict[str, Any] = {"grow": False, "retrieval": False}


class PoolMIPROv2(dspy.MIPROv2):
    """Runs MIPROv2's search, but not its bootstrapping or its proposer.

    Args:
        instructions: The instructions of each predictor, the student's own first.
        demo_sets: The same for demo sets.
        wrap_evaluate: Takes MIPROv2's `dspy.Evaluate` and returns the function that scores programs.
        **settings: MIPROv2's arguments.
    """

    def __init__(
        self, instructions: Sequence[Any], demo_sets: Any, wrap_evaluate: Callable[[Any], Any], **settings: Any
    ) -> None:
        super().__init__(auto=None, num_candidates=1, **settings)
        self._instructions = instructions
        self._demo_sets = demo_sets
        self._wrap_evaluate = wrap_evaluate

    def _bootstrap_fewshot_examples(self, *_: Any, **__: Any) -> Any:
        return self._demo_sets and dict(enumerate(self._demo_sets))

    def _propose_instructions(self, *_: Any, **__: Any) -> dict[int, Any]:
        return dict(enumerate(self._instructions))

    def _optimize_prompt_parameters(
        self, program: Any, instructions: Any, demos: Any, evaluate: Any, *arguments: Any
    ) -> Any:
        evaluate = self._wrap_evaluate(evaluate)
        return super()._optimize_prompt_parameters(program, instructions, demos, evaluate, *arguments)


@contextlib.contextmanager
def suppress_peer_logs() -> Iterator[None]:
    """MIPROv2 and GEPA log several lines for each trial, and Optuna logs a traceback when a study is aborted."""
    names = (dspy.MIPROv2.__module__, dspy.GEPA.__module__, "optuna.study._optimize", dspy.Evaluate.__module__)
    loggers = [logging.getLogger(name) for name in names]

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    for logger in loggers:
        logger.addFilter(reject_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject_record)
