"""The examples and the settings that every optimizer of one seed gets."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy
from dspy.teleprompt.mipro_optimizer_v2 import AUTO_RUN_SETTINGS, MIN_MINIBATCH_SIZE

from dspy_hbbops.benchmark.mipro import MIPRO_DEMO_CAP
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer

# MIPROv2's defaults for minibatch_size and minibatch_full_eval_steps.
MINIBATCH_SIZE = 35
TRIALS_PER_FULL_EVALUATION = 5
LABELED_DEMO_COUNT = 16
NEIGHBOR_COUNT = 4


@dataclass(frozen=True)
class SharedSetup:
    """One seed's split of `inputs`, with a validation set that no optimizer needs to sample."""

    inputs: CompileInputs
    trainset: list[dspy.Example]
    valset: list[dspy.Example]
    is_fixed_pool: bool
    output_directory: Path

    @property
    def seed(self) -> int:
        return self.inputs.settings.seed

    @property
    def student(self) -> dspy.Module:
        return self.inputs.student.program

    @property
    def preset(self) -> str:
        return get_peer_preset(self.inputs)

    @property
    def compile_arguments(self) -> dict[str, Any]:
        teacher = None if self.inputs.teacher is self.inputs.student else self.inputs.teacher.program
        return {"trainset": self.trainset, "valset": self.valset, "teacher": teacher}

    @property
    def mipro_demo_caps(self) -> dict[str, int]:
        if self.inputs.is_demo_count_searched:
            return {"max_bootstrapped_demos": MIPRO_DEMO_CAP, "max_labeled_demos": MIPRO_DEMO_CAP}
        return {"max_bootstrapped_demos": self.inputs.max_traces, "max_labeled_demos": self.inputs.max_labeled}

    @property
    def gepa_budget(self) -> dict[str, Any]:
        max_calls = self.inputs.settings.max_metric_calls
        return {"auto": self.preset} if max_calls is None else {"max_metric_calls": max_calls}

    def get_run_directory(self, name: str) -> Path:
        return self.output_directory / f"{name}-seed-{self.seed}"

    def create_optimizer(self, name: str, **changes: Any) -> HbBoPsOptimizer:
        """Return our optimizer, with its journal in the directory `name` of this seed."""
        settings = self.inputs.settings
        optimizer = HbBoPsOptimizer(settings.metric)
        optimizer.settings = dataclasses.replace(
            settings, mlflow=False, run_dir=self.get_run_directory(name), **changes
        )
        return optimizer


def create_shared_setup(
    inputs: CompileInputs, is_fixed_pool: bool, output_directory: Path, is_format_1: bool
) -> SharedSetup:
    data = inputs.data
    validation_count = inputs.n_examples
    if is_format_1:
        # The journals of its unfinished runs were started with every validation example.
        validation_count = data.validation_count
    elif not is_fixed_pool:
        # MIPROv2 would draw its own sample from a larger set.
        validation_count = min(validation_count, AUTO_RUN_SETTINGS[get_peer_preset(inputs)]["val_size"])
    valset = list(map(data.get_validation_example, range(validation_count)))
    trainset = list(map(data.get_training_example, range(data.training_count)))
    return SharedSetup(inputs, trainset or valset, valset, is_fixed_pool, output_directory)


def get_peer_preset(inputs: CompileInputs) -> str:
    return inputs.settings.auto or "light"


def count_mipro_search_calls(trial_count: int, validation_count: int) -> int:
    """Return the metric calls of MIPROv2's search, repeated evaluations included."""
    if validation_count <= MIN_MINIBATCH_SIZE:
        return validation_count * (1 + trial_count)
    full_evaluation_count = 1 + math.ceil(trial_count / TRIALS_PER_FULL_EVALUATION)
    return MINIBATCH_SIZE * trial_count + validation_count * full_evaluation_count
