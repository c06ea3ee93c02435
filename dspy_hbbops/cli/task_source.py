"""The task of a command, from a Python file or from a signature and a data file, with its models."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from dspy_hbbops.benchmark.task import Task
from dspy_hbbops.cli.options import MetricName
from dspy_hbbops.cli.signature_task import create_signature_task
from dspy_hbbops.cli.task_file import load_task_file
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.local_model.adapter import BriefAdapter
from dspy_hbbops.local_model.engine import LocalEngine, local_lm
from dspy_hbbops.teleprompt.settings import Settings

COMPILE_ARGUMENT_NAMES = ("trainset", "valset", "teacher", "testset", "instructions", "demo_sets")
SIGNATURE_OPTION_NAMES = ("instruction", "metric", "test_size", "encoding")
LOCAL_PREFIX = "local/"
# The local model is fastest when it can batch this many calls.
LOCAL_THREAD_COUNT = 32


@dataclass(frozen=True)
class TaskSource:
    """The values of the command's options of the same names."""

    file: Path | None
    signature: str | None
    data: str | None
    instruction: str | None
    metric: MetricName | None
    test_size: int | None
    encoding: str | None
    assignments: Sequence[str] | None
    model: str | None
    api_base: str | None
    max_tokens: int | None
    reflection_model: str | None


@contextmanager
def open_task(command_arguments: Mapping[str, Any]) -> Iterator[Task]:
    """Yield the task, with its LM and adapter in DSPy's context.

    Args:
        command_arguments: A command's arguments by name. Those named like a field of `TaskSource` define the task.
            Those named like an argument of the optimizer override the options of a task file.
    """
    source = TaskSource(**{field.name: command_arguments.get(field.name) for field in dataclasses.fields(TaskSource)})
    option_names = {field.name for field in dataclasses.fields(Settings)} - {"metric"}
    options = _drop_unset(**{name: command_arguments.get(name) for name in option_names})
    with _load_names(source) as names:
        lm = _resolve_task_lm(source, names)
        is_local = isinstance(getattr(lm, "engine", None), LocalEngine)
        adapter = names.get("adapter") or dspy.settings.adapter or (BriefAdapter() if is_local else None)
        merged_options = dict(names.get("options", {}))
        if "auto" in options:
            # A cap in the file would override the preset.
            merged_options.pop("max_metric_calls", None)
        if source.reflection_model is not None:
            reflection_lm = _create_lm(source.reflection_model)
            merged_options.update(prompt_model=reflection_lm, reflection_lm=reflection_lm)
        task = Task(
            name=Path(source.file or source.data or "").stem,
            program=names["program"],
            metric=names["metric"],
            arguments={name: names.get(name) for name in COMPILE_ARGUMENT_NAMES},
            options={**merged_options, **options},
        )
        thread_count = LOCAL_THREAD_COUNT if is_local else dspy.settings.num_threads
        with dspy.context(lm=lm, adapter=adapter, num_threads=thread_count):
            yield task


def _load_names(source: TaskSource) -> AbstractContextManager[dict[str, Any]]:
    signature_options = _drop_unset(**{name: getattr(source, name) for name in SIGNATURE_OPTION_NAMES})
    if source.file is not None and source.signature is None:
        if signature_options:
            option = next(iter(signature_options)).replace("_", "-")
            raise InputError(f"--{option} applies to --signature only. Define it in {source.file}.")
        return load_task_file(source.file, _parse_assignments(source.assignments or ()) | _drop_unset(data=source.data))
    if source.file is not None or source.signature is None or source.data is None:
        raise InputError('Give either a Python FILE, or --signature "text -> category" with --data.')
    if source.assignments:
        raise InputError("--set applies to the load function of a Python FILE, not to --signature.")
    return nullcontext(create_signature_task(source.signature, Path(source.data), **signature_options))


def _parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, got {assignment!r}.")
        values[name] = value
    return values


def _resolve_task_lm(source: TaskSource, names: Mapping[str, Any]) -> dspy.BaseLM:
    if source.api_base is not None and (source.model is None or source.model.startswith(LOCAL_PREFIX)):
        raise InputError("--api-base needs a --model that the server knows, such as openai/NAME.")
    if source.model is None:
        lm = names.get("lm") or dspy.settings.lm or local_lm()
    else:
        lm = _create_lm(source.model, source.api_base)
    return lm if source.max_tokens is None else lm.copy(max_tokens=source.max_tokens)


def _create_lm(model: str, api_base: str | None = None) -> dspy.BaseLM:
    if model.startswith(LOCAL_PREFIX):
        return local_lm(model.removeprefix(LOCAL_PREFIX))
    return dspy.LM(model) if api_base is None else dspy.LM(model, model_type="chat", api_base=api_base)


def _drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
