"""Writing a program's model files, and checking that they rebuild the same program."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import dspy
from dspy.utils.json_utils import dumps

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.secrets import redact_credentials
from dspy_hbbops.runtime.failures import format_error
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.program_template import copy_program, find_secrets
from dspy_hbbops.teleprompt.saving import get_program_state
from dspy_hbbops.teleprompt.serving import loader
from dspy_hbbops.teleprompt.serving.source_writer import SourceWriter, UnsupportedValue
from dspy_hbbops.tracking.artifacts import contains_credential
from dspy_hbbops.tracking.model import ModelFiles, ModelOptions

logger = logging.getLogger(__name__)

# Attributes of DSPy's modules that do not affect a prediction, or that are compared in another form.
IGNORED_ATTRIBUTES = frozenset(
    {"_compiled", "callbacks", "demos", "history", "lm", "score", "stage", "traces", "train"}
)
CREATE_STUDENT_HINT = "Pass create_student=, a function that returns the student, or list its files in code_paths=."


class ModelExporter:
    """Create it in the compile's DSPy context, whose adapter it keeps."""

    def __init__(self, inputs: CompileInputs) -> None:
        self._default_lm = inputs.models.default_lm
        self._adapter = dspy.settings.adapter
        self._encoder = inputs.settings.encoder
        self._example = inputs.data.datasets.trainset[0]
        self._secrets = inputs.models.secrets

    def __call__(self, program: dspy.Module, options: ModelOptions) -> ModelFiles:
        if not isinstance(program, dspy.Module):
            raise InputError(f"program must be an instance of dspy.Module, got {type(program).__name__}.")
        program = copy_program(program)  # Without the candidate programs that compile attaches.
        state = get_program_state(program)
        state_json = json.dumps(state, indent=1)
        try:
            source = self._write_source(program, options)
        except UnsupportedValue as error:
            raise InputError(f"Cannot log the model: {error}. {CREATE_STUDENT_HINT}") from error
        input_example = self._get_input_example(options)
        secrets = self._secrets | find_secrets(program)
        has_credential = contains_credential(source + state_json + json.dumps(input_example), secrets)
        if has_credential or redact_credentials(source, ()) != source:
            raise InputError(
                "Cannot log the model: its code, LM settings, prompt or input example contain a credential. "
                "Pass create_lm= or create_student=, functions that read it from the environment."
            )
        self._verify_model(source, state, program)
        return ModelFiles(
            loader_module=loader.__name__,
            files={loader.SOURCE_FILE_NAME: source, loader.STATE_FILE_NAME: state_json},
            input_example=input_example,
            output_example=self._get_output_example(program),
        )

    def _write_source(self, program: dspy.Module, options: ModelOptions) -> str:
        writer = SourceWriter(options.code_paths)
        student = writer.format_call(options.create_student) if options.create_student else None
        has_retrieval = any(hasattr(predictor, "demo_retriever") for predictor in program.predictors())
        lms = self._get_lms(program)
        main_lm = self._default_lm if self._default_lm in lms.values() else next(iter(lms.values()))
        other_lms = []
        for name, lm in lms.items():
            # If the student's constructor does not set such an LM, the verification fails.
            with suppress(UnsupportedValue):
                if lm is not main_lm:
                    other_lms.append(f"{name!r}: {writer.format_value(lm)}")
        factories = {
            "_create_student": student or _format_student(writer, program),
            "_create_lm": writer.format_call(options.create_lm) if options.create_lm else _format_lm(writer, main_lm),
            "_create_predictor_lms": f"{{{', '.join(other_lms)}}}",
            "_create_adapter": "None" if self._adapter is None else _format_adapter(writer, self._adapter),
            "_get_encoder": writer.format_value(self._encoder if has_retrieval and callable(self._encoder) else None),
        }
        return writer.format_module(factories)

    def _get_lms(self, program: dspy.Module) -> dict[str, dspy.BaseLM]:
        return {name: predictor.lm or self._default_lm for name, predictor in program.named_sub_modules(dspy.Predict)}

    def _verify_model(self, source: str, state: Any, program: dspy.Module) -> None:
        """A constructor's defaults may differ from the student's arguments, which would change the predictions."""
        try:
            model = loader.ProgramModel(source, state)
        except Exception as error:
            reason = format_error(error, self._secrets)
            raise InputError(f"Cannot log the model: rebuilding it failed ({reason}). {CREATE_STUDENT_HINT}") from error
        expected = _describe_program(program)
        actual = _describe_program(model.program)
        rebuilt_predictors = dict(model.program.named_sub_modules(dspy.Predict))
        lms = self._get_lms(program)
        if len({lm.model for lm in lms.values()}) > 1:
            expected |= {f"{name}.lm": lm.model for name, lm in lms.items()}
            fallback_lm = model.lm or self._default_lm
            actual |= {f"{name}.lm": (item.lm or fallback_lm).model for name, item in rebuilt_predictors.items()}
        if names := [name for name in {**expected, **actual} if expected.get(name) != actual.get(name)]:
            raise InputError(f"Cannot log the model: the rebuilt program differs in {names}. {CREATE_STUDENT_HINT}")

    def _get_input_example(self, options: ModelOptions) -> dict[str, Any]:
        inputs = dict(options.input_example or self._example.inputs().items())
        if names := [name for name, value in inputs.items() if not _is_json_data(value)]:
            raise InputError(f"Cannot log the model: a served model takes JSON, and the inputs {names} are not JSON.")
        return inputs

    def _get_output_example(self, program: dspy.Module) -> dict[str, Any]:
        """Calling the program would cost money, so the fields are its last predictor's and the values are labels."""
        fields = program.predictors()[-1].signature.output_fields
        labels = {name: self._example.get(name) for name in fields}
        return json.loads(dumps({name: "" if label is None else label for name, label in labels.items()}))


def _format_student(writer: SourceWriter, program: dspy.Module) -> str:
    program_class = getattr(program, "predictor_class", type(program))
    if program_class is dspy.Predict:
        return writer.format_call(dspy.Predict, program.signature, **program.config)
    if program_class is dspy.ChainOfThought:
        signature = program.predict.signature
        keywords = {"rationale_field_type": signature.fields["reasoning"].annotation, **program.predict.config}
        return writer.format_call(dspy.ChainOfThought, signature.delete("reasoning"), **keywords)
    return writer.format_call(program_class)


def _format_lm(writer: SourceWriter, lm: dspy.BaseLM) -> str:
    try:
        return writer.format_value(lm)
    except UnsupportedValue as error:
        logger.warning(
            "The model is logged without its LM, because %s. Call dspy.configure(lm=...) where it is loaded, or pass "
            "create_lm=, which `mlflow models serve` needs.",
            error,
        )
        return "None"


def _format_adapter(writer: SourceWriter, adapter: Any) -> str:
    """DSPy's adapters keep each argument in an attribute of the same name."""
    parameter_names = type(adapter).__init__.__code__.co_varnames
    keywords = {name: value for name, value in vars(adapter).items() if name in parameter_names and name != "callbacks"}
    return writer.format_call(type(adapter), **keywords)


def _describe_program(program: dspy.Module) -> dict[str, Any]:
    """Return the plain settings of every module, by path."""
    description: dict[str, Any] = {}
    for path, module in program.named_sub_modules(dspy.Module):
        attributes = {name: value for name, value in vars(module).items() if name not in IGNORED_ATTRIBUTES}
        description |= {f"{path}.{name}": value for name, value in attributes.items() if _is_json_data(value)}
        if isinstance(module, dspy.Predict):
            signature = module.signature
            field_types = {name: getattr(field.annotation, "__name__", "") for name, field in signature.fields.items()}
            description[f"{path}.signature"] = [field_types, signature.dump_state()]
            description[f"{path}.demos"] = len(module.demos)
    return description


def _is_json_data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_json_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_json_data, value))
    return isinstance(value, str | int | float | None)
