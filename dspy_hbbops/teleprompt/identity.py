"""What a compile is about. A journal resumes only under the same identity."""

from typing import Any

import dspy

from dspy_hbbops.core.secrets import SECRET_NAME
from dspy_hbbops.runtime.run_identity import get_method_identity
from dspy_hbbops.storage.fingerprint import ADDRESS, compute_digest, get_code_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.program_template import ProgramTemplate

# A new key, another endpoint for the same model or a longer timeout is how users recover from an outage.
CONNECTION_SETTINGS = ("api_base", "base_url", "api_version", "timeout", "num_retries")
FIXED_SETTINGS = ("seed", "num_instructions", "num_demo_sets")


def get_scoring_identity(inputs: CompileInputs) -> dict[str, Any]:
    """Return the entries that, with a prompt and an example, determine a score."""
    return {
        **_get_program_identity("program", inputs.student),
        **get_code_identity("metric", inputs.settings.metric, _describe_dspy_object),
        "task model": sorted({lm.model for lm in inputs.models.task_lms}),
        "task model settings": compute_digest(list(map(_describe_lm, inputs.models.task_lms))),
        "adapter": type(dspy.settings.adapter).__name__,
    }


def get_compile_identity(inputs: CompileInputs) -> dict[str, Any]:
    settings = inputs.settings
    datasets = {"trainset": inputs.data.datasets.trainset, "valset": inputs.data.datasets.valset}
    identity = {
        "entry point": "compile",
        **get_scoring_identity(inputs),
        **_get_program_identity("teacher", inputs.teacher),
        **{name: compute_digest(rows and [(row, row._input_keys) for row in rows]) for name, rows in datasets.items()},
        "instructions": compute_digest(inputs.instructions),
        "demo_sets": compute_digest(inputs.demo_sets),
        "teacher model": compute_digest(list(map(_describe_lm, inputs.models.teacher_lms))),
        "prompt model": compute_digest(_describe_lm(inputs.models.prompt_lm)),
        **get_method_identity(inputs.method, settings.encoder),
        "metric_threshold": compute_digest(settings.metric_threshold),
        **{name: getattr(settings, name) for name in FIXED_SETTINGS},
        "max_bootstrapped_demos": None if inputs.is_demo_count_searched else inputs.max_traces,
        "max_labeled_demos": None if inputs.is_demo_count_searched else inputs.max_labeled,
        "grow": inputs.is_growing,
        "required_text": {name: compute_digest(text) for name, text in inputs.required_texts.items()},
        "max_prompt_tokens": settings.max_prompt_tokens,
        "warm_start": settings.warm_start is not None,
        "dataset_metric": None,
    }
    if settings.dataset_metric is not None:
        identity |= get_code_identity("dataset_metric", settings.dataset_metric)
    return identity


def _get_program_identity(name: str, template: ProgramTemplate) -> dict[str, str]:
    parts = template.program.named_sub_modules((dspy.Module, dspy.Tool))
    codes = [get_code_identity(name, part.func if isinstance(part, dspy.Tool) else part) for _, part in parts]
    return {
        **{key: compute_digest([code[key] for code in codes]) for key in codes[0]},
        f"{name} prompts": compute_digest([list(template.predictors), _describe_prompts(template.program)]),
    }


def _describe_prompts(program: dspy.Module) -> list[Any]:
    return [
        [
            path,
            predictor.signature.instructions,
            ADDRESS.sub("", repr(predictor.signature)),
            predictor.demos,
            _get_sampling_settings(predictor.config),
        ]
        for path, predictor in program.named_sub_modules(dspy.Predict)
    ]


def _describe_dspy_object(value: Any) -> Any:
    """A metric's judge is identified by its prompts and its models."""
    if isinstance(value, dspy.Module):
        lms = [predictor.lm and _describe_lm(predictor.lm) for _, predictor in value.named_sub_modules(dspy.Predict)]
        return [_describe_prompts(value), lms]
    return _describe_lm(value) if isinstance(value, dspy.BaseLM) else None


def _describe_lm(lm: dspy.BaseLM) -> list[Any]:
    return [lm.model, _get_sampling_settings(lm.kwargs)]


def _get_sampling_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name not in CONNECTION_SETTINGS and not SECRET_NAME.search(name)
    }
