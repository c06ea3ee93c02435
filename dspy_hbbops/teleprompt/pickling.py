"""Sending an evaluator's objects to an executor, without the records of earlier LM calls."""

import copy
import io
from typing import Any

import cloudpickle
import dspy


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, because signatures and metrics are often defined in a script or a notebook."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, dspy.BaseLM) and value.history:
            lm = copy.copy(value)
            lm.history = []
            return lm.__reduce_ex__(self.proto)
        return super().reducer_override(value)


def pickle_without_history(value: Any) -> bytes:
    """Pickle `value`. Each LM in it, however deep, loses its history, which holds other prompts and replies."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
