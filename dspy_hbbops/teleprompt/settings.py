"""The optimizer's validated settings."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from dspy_hbbops.core.budget import MAX_METRIC_CALLS, Budget
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.events import Callback, validate_callbacks
from dspy_hbbops.core.inputs import read_texts, validate_integer
from dspy_hbbops.core.space import MAX_DEMO_SETS, MAX_INSTRUCTIONS
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.registry import resolve_method
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.surrogates.encoders import EncoderSpec
from dspy_hbbops.teleprompt.peer_arguments import PeerOptions

# Metric calls for one predictor and for several: fewer than MIPROv2 at that preset, given a full validation set.
PRESETS = {"light": (400, 800), "medium": (1_500, 2_200), "heavy": (5_000, 6_000)}
MAX_DEMOS = 1_000
# The minimum and maximum of each setting that is an integer or None.
OPTIONAL_INTEGER_RANGES = {
    "max_bootstrapped_demos": (0, MAX_DEMOS),
    "max_labeled_demos": (0, MAX_DEMOS),
    "num_instructions": (1, MAX_INSTRUCTIONS),
    "num_demo_sets": (1, MAX_DEMO_SETS),
    "max_reflection_calls": (0, MAX_METRIC_CALLS),
    "max_prompt_tokens": (1, math.inf),
}


@dataclass(frozen=True)
class Settings:
    """`HbBoPsOptimizer` documents each field."""

    metric: Any
    auto: str | None
    max_metric_calls: int | None
    max_cost: float | None
    max_seconds: float | None
    method: str | Method
    grow: bool
    reflection_lm: dspy.BaseLM | None
    max_reflection_calls: int | None
    retrieval: bool | None
    required_text: str | Mapping[str, str] | None
    max_prompt_tokens: int | None
    frozen_predictors: Sequence[str]
    dataset_metric: Callable[[list[Any], list[Any]], float] | None
    warm_start: str | Path | None
    num_threads: int | None
    executor: Executor | None
    seed: int
    progress: bool
    mlflow: bool
    run_dir: str | Path | None
    encoder: EncoderSpec
    prompt_model: dspy.BaseLM | None
    task_model: dspy.BaseLM | None
    teacher_settings: Mapping[str, Any]
    max_bootstrapped_demos: int | None
    max_labeled_demos: int | None
    metric_threshold: float | None
    num_instructions: int | None
    num_demo_sets: int | None
    call_timeout: float | None
    outage_seconds: float | None
    callbacks: Sequence[Callback]
    peer_options: PeerOptions
    # False for a format 1 run, whose candidates have no axes for the predictors that DSPy does not list.
    finds_nested_predictors: bool = True

    def __post_init__(self) -> None:
        if self.auto not in (*PRESETS, None):
            raise InputError(f"auto must be one of {', '.join(PRESETS)} or None, got {self.auto!r}.")
        self._normalize("seed", validate_integer("seed", self.seed, minimum=0))
        for name, (minimum, maximum) in OPTIONAL_INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                self._normalize(name, validate_integer(name, value, minimum, maximum))
        self._validate_type("metric_threshold", numbers.Real | None, "a number or None")
        self._validate_type("grow", bool, "True or False")
        self._validate_type("retrieval", bool | None, "True, False or None")
        self._validate_type("required_text", str | Mapping | None, "a string, a dict of strings by predictor, or None")
        self._validate_type("teacher_settings", Mapping | None, "a dict of DSPy settings or None")
        self._validate_type("run_dir", str | Path | None, "a path or None")
        self._validate_type("warm_start", str | Path | None, "the run_dir of an earlier run, or None")
        if self.dataset_metric is not None and not callable(self.dataset_metric):
            raise InputError(
                f"dataset_metric must be a function of examples and predictions, got {self.dataset_metric!r}."
            )
        names = [self.frozen_predictors] if isinstance(self.frozen_predictors, str) else self.frozen_predictors or ()
        self._normalize("frozen_predictors", tuple(read_texts("frozen_predictors", names, may_be_empty=True)))
        self._normalize("teacher_settings", self.teacher_settings or {})
        self._normalize("callbacks", validate_callbacks(self.callbacks))
        resolve_method(self.method)
        Budget(1 if self.max_metric_calls is None else self.max_metric_calls, self.max_cost, self.max_seconds)
        self.get_concurrency()

    def get_max_calls(self, predictor_count: int, peer_max_calls: int | None = None) -> int:
        """`peer_max_calls` is the budget that follows from `num_trials` or `max_full_evals`."""
        caps = [cap for cap in (self.max_metric_calls, peer_max_calls) if cap is not None]
        if not caps and (self.auto, self.max_cost, self.max_seconds) == (None, None, None):
            raise InputError(
                "With auto=None, give max_metric_calls, max_cost, max_seconds, max_full_evals or num_trials."
            )
        single_predictor_calls, multi_predictor_calls = PRESETS[self.auto or "heavy"]
        preset_calls = single_predictor_calls if predictor_count == 1 else multi_predictor_calls
        max_calls = min(caps, default=preset_calls)
        return Budget(max_calls, self.max_cost, self.max_seconds).max_calls

    def get_concurrency(self) -> Concurrency:
        threads = dspy.settings.num_threads if self.num_threads is None and self.executor is None else self.num_threads
        return Concurrency.from_arguments(threads, self.executor, self.call_timeout, self.outage_seconds)

    def _normalize(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _validate_type(self, name: str, expected_type: Any, description: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, expected_type):
            raise InputError(f"{name} must be {description}, got {value!r}.")
