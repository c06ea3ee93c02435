"""The arguments of `dspy.MIPROv2` and `dspy.GEPA` that `HbBoPsOptimizer` does not have under the same name."""

import dataclasses
import difflib
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dspy_hbbops.core.budget import MAX_METRIC_CALLS
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.field_validation import normalize_integer_fields, normalize_real_field
from dspy_hbbops.core.inputs import validate_integer, validate_positive
from dspy_hbbops.core.space import MAX_DEMO_SETS, MAX_INSTRUCTIONS

# MIPROv2's constructor takes these by position, after `metric`. GEPA's takes none.
MIPRO_POSITIONAL_NAMES = (
    *("prompt_model", "task_model", "teacher_settings", "max_bootstrapped_demos", "max_labeled_demos", "auto"),
    *("num_candidates", "num_threads", "max_errors", "seed", "init_temperature", "verbose", "track_stats", "log_dir"),
    "metric_threshold",
)
# Without a valset, MIPROv2 validates on this part of the trainset.
MIPRO_VALIDATION_FRACTION = 0.8
MIPRO_MAX_VALIDATION_EXAMPLES = 1_000
MINIBATCH_NAMES = ("minibatch", "minibatch_size", "minibatch_full_eval_steps")

Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownArgumentError(InputError, TypeError):
    """Also a TypeError, which is what Python raises for a call that does not match a signature."""


@dataclass(frozen=True)
class Mapped:
    """The value goes to these fields of `Settings` or `PeerOptions`. None leaves them unchanged."""

    field_names: tuple[str, ...]


@dataclass(frozen=True)
class Ignored:
    """It only configures the peer's own search or logging, and is named in the notes."""


@dataclass(frozen=True)
class Rejected:
    """Any value but None, False or an empty container is an InputError that ends with `advice`."""

    advice: str


@dataclass(frozen=True)
class Nested:
    """A dict of further arguments."""

    rules: "Mapping[str, Rule]"


Rule = Mapped | Ignored | Rejected | Nested

_USE_MLFLOW = Rejected("Runs are logged to MLflow (mlflow=True). To log elsewhere, pass callbacks=[function].")
_USE_REFLECTION_LM = Rejected(
    "Instructions are rewritten by reflection_lm. To search your own, pass them as compile(..., instructions=[...])."
)

GEPA_KWARGS_RULES: dict[str, Rule] = {
    "stop_callbacks": Rejected("Use max_seconds, max_cost, or callbacks=[function] that returns True to stop."),
    "callbacks": Rejected("Pass callbacks=[function] to the constructor. Each function receives one event."),
    "max_reflection_cost": Rejected("Use max_reflection_calls, or max_cost, which includes reflection."),
    "mlflow_tracking_uri": Rejected("Call mlflow.set_tracking_uri(...) before compile."),
    "mlflow_experiment_name": Rejected("Call mlflow.set_experiment(...) before compile."),
    "reflection_lm_kwargs": Rejected("Pass these settings to the dspy.LM that is given as reflection_lm."),
    "reflection_prompt_template": _USE_REFLECTION_LM,
    "custom_candidate_proposer": _USE_REFLECTION_LM,
    "reflection_strategy": _USE_REFLECTION_LM,
    "acceptance_criterion": Ignored(),
    "batch_sampler": Ignored(),
    "cache_evaluation": Ignored(),
    "frontier_type": Ignored(),
    "merge_val_overlap_floor": Ignored(),
    "mlflow_attach_existing": Ignored(),
    "sampling_strategy": Ignored(),
    "selection_strategy": Ignored(),
    "tracking_key_prefix": Ignored(),
    "use_cloudpickle": Ignored(),
    "val_evaluation_policy": Ignored(),
    "wandb_attach_existing": Ignored(),
}
CONSTRUCTOR_RULES: dict[str, Rule] = {
    # Both peers. `candidate_programs` and `detailed_results` are always set, so `track_stats` has no field.
    "log_dir": Mapped(("run_dir",)),
    "track_stats": Mapped(()),
    # MIPROv2
    "num_candidates": Mapped(("num_instructions", "num_demo_sets")),
    "init_temperature": Mapped(("init_temperature",)),
    "max_errors": Ignored(),
    "verbose": Ignored(),
    # GEPA
    "max_full_evals": Mapped(("max_full_evals",)),
    "perfect_score": Mapped(("perfect_score",)),
    "track_best_outputs": Mapped(("track_best_outputs",)),
    "use_mlflow": Mapped(("mlflow",)),
    "reflection_minibatch_size": Ignored(),
    "candidate_selection_strategy": Ignored(),
    "skip_perfect_score": Ignored(),
    "add_format_failure_as_feedback": Ignored(),
    "component_selector": Ignored(),
    "use_merge": Ignored(),
    "max_merge_invocations": Ignored(),
    "failure_score": Ignored(),
    "warn_on_score_mismatch": Ignored(),
    "wandb_api_key": Ignored(),
    "wandb_init_kwargs": Ignored(),
    "use_wandb": _USE_MLFLOW,
    "instruction_proposer": _USE_REFLECTION_LM,
    "code_proposer": Rejected("Only instructions and demos are searched. Use dspy.GEPA for the code of a dspy.Flex."),
    "gepa_kwargs": Nested(GEPA_KWARGS_RULES),
}
# All are MIPROv2's. GEPA's `compile` has no argument that ours lacks.
COMPILE_RULES: dict[str, Rule] = {
    "num_trials": Mapped(("num_trials",)),
    "seed": Mapped(("seed",)),
    "max_bootstrapped_demos": Mapped(("max_bootstrapped_demos",)),
    "max_labeled_demos": Mapped(("max_labeled_demos",)),
    **{name: Mapped((name,)) for name in MINIBATCH_NAMES},
    "program_aware_proposer": Ignored(),
    "data_aware_proposer": Ignored(),
    "tip_aware_proposer": Ignored(),
    "fewshot_aware_proposer": Ignored(),
    "view_data_batch_size": Ignored(),
    "provide_traceback": Ignored(),
    "requires_permission_to_run": Rejected("Call optimizer.plan(...) to see the calls and the cost before compile."),
}


@dataclass(frozen=True)
class PeerOptions:
    """The mapped arguments that have no field in `Settings`, with the peers' defaults.

    Attributes:
        init_temperature: The temperature for writing instructions, or None for the default.
        perfect_score: The metric is asked for feedback on each predictor only below this score. None means 1 or 100.
        track_best_outputs: Whether predictions on validation examples are stored, for `best_outputs_valset`.
        ignored_names: The arguments to name in the notes. Their values, which can be credentials, are not kept.
    """

    num_trials: int | None = None
    minibatch: bool = True
    minibatch_size: int = 35
    minibatch_full_eval_steps: int = 5
    max_full_evals: float | None = None
    init_temperature: float | None = None
    perfect_score: float | None = None
    track_best_outputs: bool = False
    ignored_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.num_trials is not None:
            normalize_integer_fields(self, num_trials=1, minibatch_size=1, minibatch_full_eval_steps=1)
        validate_positive("max_full_evals", self.max_full_evals)
        for name, minimum in (("init_temperature", 0), ("perfect_score", -math.inf)):
            if getattr(self, name) is not None:
                normalize_real_field(self, name, minimum)

    def compute_max_calls(self, train_count: int, valset_count: int | None) -> int | None:
        """Return the metric calls that `num_trials` or `max_full_evals` costs in its own optimizer, or None."""
        budgets = []
        if self.max_full_evals is not None:
            budgets.append(self.max_full_evals * (train_count + (valset_count or 0)))
        if self.num_trials is not None:
            split_count = min(MIPRO_MAX_VALIDATION_EXAMPLES, max(1, int(MIPRO_VALIDATION_FRACTION * train_count)))
            budgets.append(self._count_trial_calls(self.num_trials, valset_count or split_count))
        return math.ceil(min(*budgets, MAX_METRIC_CALLS)) if budgets else None

    def get_notes(self, max_calls: int) -> list[str]:
        """Return remarks for the summary of a run with a budget of `max_calls`."""
        budget_names = [name for name in ("num_trials", "max_full_evals") if getattr(self, name) is not None]
        minibatch_names = [name for name in MINIBATCH_NAMES if name in self.ignored_names]
        ignored_names = list(self.ignored_names)
        if self.num_trials is not None:
            budget_names += minibatch_names
            ignored_names = [name for name in ignored_names if name not in minibatch_names]
        notes = []
        if budget_names:
            arguments = ", ".join(f"{name}={getattr(self, name)}" for name in budget_names)
            notes.append(f"with {arguments}, the budget is {max_calls:,} metric calls")
        if ignored_names:
            notes.append(f"these arguments of MIPROv2 or GEPA have no effect here: {', '.join(ignored_names)}")
        return notes

    def _count_trial_calls(self, trial_count: int, validation_count: int) -> int:
        if not self.minibatch:
            return (1 + trial_count) * validation_count
        full_evaluation_count = 1 + math.ceil(trial_count / self.minibatch_full_eval_steps)
        return trial_count * min(self.minibatch_size, validation_count) + full_evaluation_count * validation_count


def translate_constructor_arguments(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge a peer's arguments into the constructor's own.

    Args:
        arguments: The values of the constructor's own keyword parameters.
        defaults: Their default values.
        positional: The positional arguments after `metric`.
        keywords: The keyword arguments that are not in `defaults`.

    Returns:
        The fields of `Settings` except `metric`.

    Raises:
        InputError: An argument is unknown, cannot be honored, or contradicts another.
    """
    if len(positional) > len(MIPRO_POSITIONAL_NAMES):
        raise UnknownArgumentError(
            f"HbBoPsOptimizer takes at most {1 + len(MIPRO_POSITIONAL_NAMES)} positional arguments, as MIPROv2 does, "
            f"got {1 + len(positional)}."
        )
    fields = {name: arguments[name] for name in defaults}
    provided_names = {name for name in defaults if fields[name] is not defaults[name]}
    peer_arguments = dict(keywords)
    for name, value in zip(MIPRO_POSITIONAL_NAMES, positional, strict=False):
        if name in provided_names or name in keywords:
            raise UnknownArgumentError(f"HbBoPsOptimizer got {name} both by position and by keyword.")
        target = fields if name in defaults else peer_arguments
        target[name] = value
    if fields["seed"] is None:  # GEPA allows it. A run must have a seed to be resumable.
        fields["seed"] = defaults["seed"]
    if (count := peer_arguments.get("num_candidates")) is not None:
        validate_integer("num_candidates", count, minimum=1, maximum=min(MAX_INSTRUCTIONS, MAX_DEMO_SETS))

    changes = _translate_arguments(PeerOptions(), peer_arguments, CONSTRUCTOR_RULES, own_names=defaults)
    for name, rule in CONSTRUCTOR_RULES.items():
        for field_name in provided_names.intersection(changes, getattr(rule, "field_names", ())):
            if str(changes[field_name]) != str(fields[field_name]):
                raise InputError(
                    f"{name}={changes[field_name]!r} contradicts {field_name}={fields[field_name]!r}. Pass only one."
                )
    return fields | changes


def translate_compile_arguments(
    options: PeerOptions, arguments: Mapping[str, Any], own_names: Collection[str]
) -> dict[str, Any]:
    """Return the fields of `Settings` that the `arguments` outside `own_names` replace for one compile.

    Raises:
        InputError: An argument is unknown or cannot be honored.
    """
    peer_arguments = {name: value for name, value in arguments.items() if name not in own_names}
    return _translate_arguments(options, peer_arguments, COMPILE_RULES, own_names)


def declare_compile_arguments(compile_method: Function) -> Function:
    """Add COMPILE_RULES to a method's signature, because `dspy.BetterTogether` rejects names that are not in it."""
    signature = inspect.signature(compile_method)
    *own_parameters, variadic_parameter = signature.parameters.values()
    peer_parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in COMPILE_RULES]
    parameters = [*own_parameters, *peer_parameters, variadic_parameter]
    vars(compile_method)["__signature__"] = signature.replace(parameters=parameters)
    return compile_method


def _translate_arguments(
    options: PeerOptions, arguments: Mapping[str, Any], rules: Mapping[str, Rule], own_names: Collection[str]
) -> dict[str, Any]:
    changes = {}
    ignored_names = list(options.ignored_names)
    for name, rule, value in _match_rules(arguments, rules, own_names):
        if isinstance(rule, Rejected) and value is not False and value not in (None, [], {}):
            # The value is left out of the message, because its repr can hold a credential.
            raise InputError(f"HbBoPsOptimizer does not support {name}. {rule.advice}")
        if isinstance(rule, Mapped) and value is not None:
            changes.update(dict.fromkeys(rule.field_names, value))
        # The minibatch arguments have an effect only on the cost of num_trials.
        if isinstance(rule, Ignored) or name in MINIBATCH_NAMES:
            ignored_names.append(name)
    option_changes = {
        field.name: changes.pop(field.name) for field in dataclasses.fields(options) if field.name in changes
    }
    return changes | {
        "peer_options": dataclasses.replace(options, **option_changes, ignored_names=tuple(ignored_names))
    }


def _match_rules(
    arguments: Mapping[str, Any], rules: Mapping[str, Rule], own_names: Collection[str], name_format: str = "{}"
) -> list[tuple[str, Rule, Any]]:
    """Return the name, the rule and the value of each argument, with nested ones flattened."""
    matches: list[tuple[str, Rule, Any]] = []
    for key, value in arguments.items():
        name = name_format.format(key)
        rule = rules.get(key)
        if rule is None:
            raise UnknownArgumentError(f"Unknown argument {name}.{_suggest_name(str(key), [*own_names, *rules])}")
        if not isinstance(rule, Nested):
            matches.append((name, rule, value))
        elif isinstance(value, Mapping):
            matches += _match_rules(value, rule.rules, own_names=(), name_format=f"{name}[{{!r}}]")
        elif value is not None:
            raise InputError(f"{name} must be a dict or None, got {type(value).__name__}.")
    return matches


def _suggest_name(name: str, valid_names: Sequence[str]) -> str:
    if name in COMPILE_RULES:
        return " Pass it to compile."
    if name in CONSTRUCTOR_RULES or name in MIPRO_POSITIONAL_NAMES:
        return " Pass it to the constructor."
    close_names = difflib.get_close_matches(name, valid_names, n=1)
    return f" Did you mean {close_names[0]}?" if close_names else ""
