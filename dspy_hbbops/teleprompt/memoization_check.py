"""Detecting a program that reuses one candidate's answers for another, from a cache that no copy can isolate."""

import dspy

from dspy_hbbops.core.errors import InputError

# A program that only sometimes skips its predictors does not skip them this many times in a row.
MAX_CONSECUTIVE_REUSES = 12


class MemoizationCheck:
    """Counts the evaluations that call no predictor, on examples for which an earlier evaluation called one."""

    def __init__(self) -> None:
        # The values keep the examples alive, so that their ids are not reused.
        self._predicted_examples: dict[int, dspy.Example] = {}
        self._reuse_count = 0

    def was_predicted(self, example: dspy.Example) -> bool:
        return id(example) in self._predicted_examples

    def record_evaluation(self, example: dspy.Example, was_predicted: bool, has_predictor_calls: bool) -> None:
        """Raises InputError once the evidence is clear. `was_predicted` is from before the evaluation started."""
        if has_predictor_calls:
            self._predicted_examples[id(example)] = example
        if was_predicted:
            self._reuse_count = 0 if has_predictor_calls else self._reuse_count + 1
        if self._reuse_count >= MAX_CONSECUTIVE_REUSES:
            raise InputError(
                f"The program answered {MAX_CONSECUTIVE_REUSES} repeated examples in a row without calling a "
                "predictor, so every candidate would get the first one's score. Disable its cache while optimizing, "
                "or keep the cache in an attribute of the module, and use a new run_dir."
            )
