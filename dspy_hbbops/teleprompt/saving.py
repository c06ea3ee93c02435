"""Saving and loading a program's state as JSON, without credentials."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy
from dspy.adapters.utils import format_field_value
from dspy.utils.json_utils import dumps
from dspy.utils.saving import get_dependency_versions

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.surrogates.encoders import EncoderSpec
from dspy_hbbops.teleprompt.demo_retriever import (
    LOAD_GUARD,
    RETRIEVAL_KEY,
    DemoRetriever,
    remove_load_guard,
    set_retriever,
)
from dspy_hbbops.teleprompt.program_template import copy_program
from dspy_hbbops.teleprompt.traces import to_demo_value

FORMAT_VERSION = 1
FORMAT_VERSION_KEY = "dspy_hbbops_format_version"
METADATA_KEY = "metadata"


def get_program_state(program: dspy.Module) -> dict[str, Any]:
    """Return the JSON data that `program.save` would write, without the LMs whose settings can hold credentials."""
    program = copy_program(program)
    omitted_lm_owners = [parameter for parameter, lm in _get_own_lms(program).values() if not _is_portable(lm)]
    for parameter in omitted_lm_owners:
        parameter.lm = None
    for predictor in program.predictors():
        predictor.demos = [_convert_demo(demo, predictor.signature) for demo in predictor.demos]
    state = program.dump_state()
    versions = get_dependency_versions()
    # DSPy's `load` would silently reset these LMs and skip nested predictors. It raises on an unknown dependency.
    if omitted_lm_owners or not all(map(str.isidentifier, vars(program))):  # `copy_program` names those by their paths.
        versions[LOAD_GUARD] = ""
    state[METADATA_KEY] = {"dependency_versions": versions, FORMAT_VERSION_KEY: FORMAT_VERSION}
    return json.loads(dumps(state))  # Dates and enums as `program.save` writes them.


def save_program(program: dspy.Module, path: str | Path) -> None:
    """Write a program's instructions, demos and retrieval index to a JSON file, without credentials.

    Args:
        program: Any DSPy program.
        path: The file to write, which `load_program` reads.
    """
    Path(path).write_text(json.dumps(get_program_state(program), indent=2) + "\n", encoding="utf-8")


def load_program(path: str | Path, student: dspy.Module, *, encoder: EncoderSpec | None = None) -> dspy.Module:
    """Return a copy of `student` with the saved instructions, demos and retrieval index.

    Args:
        path: A JSON file from `save_program`, `program.save`, the command line or MLflow.
        student: The program that was compiled. It is not modified, and the copy keeps its LMs.
        encoder: Replaces the saved encoder name. Required if the program was compiled with a function as its encoder.

    Returns:
        The loaded program.

    Raises:
        InputError: If the file cannot be read or does not match `student`, or if its encoder cannot be loaded.
    """
    try:
        state = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read a saved program from path={str(path)!r}: {error}") from error
    return load_program_state(state, student, encoder=encoder)


def load_program_state(state: Any, student: dspy.Module, *, encoder: EncoderSpec | None = None) -> dspy.Module:
    """Do as `load_program`, given the JSON data. `state` is not modified."""
    if not isinstance(student, dspy.Module):
        raise InputError(f"student must be an instance of dspy.Module, got {student!r}.")
    program = copy_program(student)
    try:
        _validate_format_version(state)
        _restore_program(program, state, encoder)
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"The data is not a saved {type(student).__name__} program: {error!r}") from error
    return program


def _is_portable(lm: dspy.BaseLM) -> bool:
    """Return whether DSPy's `load` restores `lm` from its model name and numbers. Text may be a URL or a credential."""
    if type(lm) is not dspy.LM or not isinstance(lm.engine, str) or lm.launch_kwargs or lm.train_kwargs:
        return False
    # DSPy never saves `api_key`.
    return all(isinstance(value, int | float | None) for name, value in lm.kwargs.items() if name != "api_key")


def _convert_demo(demo: Mapping[str, Any], signature: type[dspy.Signature]) -> dspy.Example:
    """Return a demo that JSON can hold and that gives the same prompt. A provided demo can have any value."""
    values = dict(demo.items())
    for name, field in signature.fields.items():
        # JSON would make these a list, which DSPy formats differently in a text field.
        if field.annotation is str and isinstance(values.get(name), tuple | set | frozenset):
            values[name] = format_field_value(field, values[name])
    return dspy.Example(to_demo_value(values))


def _restore_program(program: dspy.Module, state: dict[str, Any], encoder: EncoderSpec | None) -> None:
    own_lms = _get_own_lms(program)
    # Copied to the depth at which it is modified below.
    state = {name: dict(value) if isinstance(value, dict) else value for name, value in state.items()}
    _validate_predictor_names(program, state)
    retrieval_states = []
    for name, parameter in program.named_parameters():
        parameter_state = _get_parameter_state(state, name) or {}
        if "lm" in parameter_state:
            parameter_state["lm"] = None
        if isinstance(parameter, dspy.Predict):
            _validate_field_count(name, parameter, parameter_state)
            parameter_state.update(remove_load_guard(parameter_state))
            if RETRIEVAL_KEY in parameter_state:
                retrieval_states.append((parameter, parameter_state.pop(RETRIEVAL_KEY)))
    program.load_state(state)
    for parameter, lm in own_lms.values():
        parameter.lm = lm
    for predictor, retrieval_state in retrieval_states:
        set_retriever(predictor, DemoRetriever.from_state(retrieval_state, predictor.signature, encoder))


def _get_own_lms(program: dspy.Module) -> dict[str, tuple[Any, dspy.BaseLM]]:
    """Return each parameter that has an LM of its own, and that LM, by name."""
    return {
        name: (parameter, parameter.lm)
        for name, parameter in program.named_parameters()
        if getattr(parameter, "lm", None) is not None
    }


def _get_parameter_state(state: dict[str, Any], name: str) -> dict[str, Any] | None:
    """A program that is itself a parameter, such as a bare `dspy.Predict`, has no level of names in its state."""
    return state if name == "self" else state.get(name)


def _validate_format_version(state: Mapping[str, Any]) -> None:
    version = state.get(METADATA_KEY, {}).get(FORMAT_VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(
            f"The saved program has format version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade dspy-hbbops."
        )


def _validate_predictor_names(program: dspy.Module, state: dict[str, Any]) -> None:
    # A bare predictor would otherwise get the metadata as an attribute.
    state.pop(METADATA_KEY, None)
    saved_names = [name for name, value in state.items() if isinstance(value, dict) and "signature" in value]
    if "demos" in state and "signature" in state and not saved_names:
        saved_names = ["self"]
    student_names = [name for name, _ in program.named_predictors()]
    if set(saved_names) != set(student_names):
        raise InputError(f"The saved program's predictors are {saved_names}, and the student's are {student_names}.")


def _validate_field_count(name: str, predictor: dspy.Predict, predictor_state: Mapping[str, Any]) -> None:
    """DSPy saves no field names, and would assign the descriptions by position."""
    saved_count = len(predictor_state["signature"]["fields"])
    if saved_count != len(predictor.signature.fields):
        raise InputError(
            f"The saved predictor {name!r} has {saved_count} fields, and the student's has "
            f"{list(predictor.signature.fields)}."
        )
