"""Traces and predictions as JSON for the journal, and back. A live run uses the JSON too, so a resume matches it."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import dspy
import pydantic
from dspy.adapters.utils import serialize_for_json
from dspy.utils.json_utils import dumps

from dspy_hbbops.core.secrets import redact_credentials
from dspy_hbbops.core.text import SERIALIZED_MEDIA, map_strings, replace_media
from dspy_hbbops.teleprompt.field_text import format_fields, is_tool_list, to_json_data

# Set on the predictors of a job's program copy. It survives the further copies that BestOfN and Refine run.
PREDICTOR_NAME_ATTRIBUTE = "_hbbops_predictor_name"
# Set on such a predictor once it is called from a thread or a task that the program started.
CONCURRENT_ATTRIBUTE = "_hbbops_is_concurrent"
# The field that holds a program's return value if that is not a dspy.Prediction.
RETURN_VALUE_FIELD = "<return value>"


class TraceStep(NamedTuple):
    """One call of a predictor, as DSPy records it."""

    predictor: dspy.Predict
    inputs: dict[str, Any]
    outputs: dspy.Prediction

    @property
    def declared_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.inputs.items() if name in self.predictor.signature.input_fields}


def group_trace_steps(trace: Sequence[Any]) -> dict[str, list[TraceStep]]:
    """Return the steps of each optimized predictor that was called, by predictor name."""
    steps: dict[str, list[TraceStep]] = {}
    for step in map(TraceStep._make, trace):
        if (name := getattr(step.predictor, PREDICTOR_NAME_ATTRIBUTE, None)) is not None:
            steps.setdefault(name, []).append(step)
    for predictor_steps in steps.values():
        if any(hasattr(step.predictor, CONCURRENT_ATTRIBUTE) for step in predictor_steps):
            predictor_steps.sort(key=_get_sort_key)  # The trace's order would depend on timing.
    return steps


def encode_trace(trace: Sequence[Any], example: dspy.Example, secrets: Collection[str]) -> dict[str, Any]:
    """Return one demo for each predictor. An input that equals a field of `example` is stored as that field's name."""
    demos = {}
    for name, steps in group_trace_steps(trace).items():
        # The first step with the most inputs: later turns of a ReAct loop omit the question.
        demo = _encode_step(max(steps, key=lambda step: len(step.inputs)), example)
        # A demo with a credential is dropped, because a redacted one is not what the teacher did.
        if map_strings(demo, lambda text: redact_credentials(text, secrets)) == demo:
            demos[name] = demo
    return demos


def decode_demo(stored: Mapping[str, Any], signature: Any, example: dspy.Example) -> dspy.Example:
    values = {field: to_demo_value(example[key]) for field, key in stored["fields"].items()}
    for field, value in stored["values"].items():
        if field in signature.fields:
            values[field] = _restore_type(value, signature.fields[field].annotation)
    return dspy.Example({"augmented": True, **{field: values[field] for field in signature.fields if field in values}})


def to_demo_value(value: Any) -> Any:
    """Return `value`, with each object that `program.save` cannot write replaced by its text in the prompt."""
    if type(value) is list:
        return [to_demo_value(item) for item in value]
    if type(value) is dict:
        return {key: to_demo_value(item) for key, item in value.items()}
    if isinstance(value, str | int | float | pydantic.BaseModel | None):
        return value
    try:
        dumps(value)
    except (TypeError, ValueError):
        return serialize_for_json(value)
    return value


def encode_prediction(prediction: Any, secrets: Collection[str]) -> dict[str, Any]:
    """Return the prediction's fields as JSON, without media, credentials or a ReAct trajectory."""
    fields = dict(prediction.items()) if isinstance(prediction, dspy.Example) else {RETURN_VALUE_FIELD: prediction}
    data = {name: to_json_data(value) for name, value in fields.items() if not isinstance(value, dspy.History)}
    encoded: dict[str, Any] = map_strings(data, lambda text: redact_credentials(replace_media(text), secrets))
    return encoded


def decode_prediction(detail: Mapping[str, Any], predictors: Mapping[str, dspy.Predict]) -> Any:
    """Return the prediction in the detail of `evaluate_with_prediction`, typed as the predictors' outputs are."""
    fields = detail["prediction"]
    if RETURN_VALUE_FIELD in fields:
        return fields[RETURN_VALUE_FIELD]
    annotations = {
        name: field.annotation
        for predictor in predictors.values()
        for name, field in predictor.signature.output_fields.items()
    }
    values = {}
    for name, value in fields.items():
        restored = _restore_type(value, annotations.get(name, str))
        # `forward` may return another type under an output's name, such as the text "1" for the number 1.
        values[name] = restored if to_json_data(restored) == value else value
    return dspy.Prediction(values)


def _get_sort_key(step: TraceStep) -> tuple[int, int, str]:
    """The turns of an agent loop keep their order, because its history grows."""
    turn_count = sum(len(value.messages) for value in step.inputs.values() if isinstance(value, dspy.History))
    text = json.dumps([format_fields(step.declared_inputs), format_fields(step.outputs)])
    return turn_count, len(text), text


def _encode_step(step: TraceStep, example: dspy.Example) -> dict[str, Any]:
    inputs = step.declared_inputs
    if any(map(is_tool_list, inputs.values())):
        # An agent loop supplies its tools and its own history on each call.
        inputs = {
            field: value
            for field, value in inputs.items()
            if not is_tool_list(value) and not isinstance(value, dspy.History)
        }
    example_keys = {
        field: key
        for field, value in inputs.items()
        for key, example_value in example.inputs().items()
        if _is_equal(value, example_value)
    }
    fields = step.predictor.signature.fields
    values = {
        field: _encode_value(value, fields[field].annotation if field in fields else str)
        for field, value in {**inputs, **step.outputs}.items()
        if field not in example_keys
    }
    return {"fields": example_keys, "values": values}


def _encode_value(value: Any, annotation: Any) -> Any:
    data = to_json_data(value)
    if not isinstance(value, str) and SERIALIZED_MEDIA.search(json.dumps(data)):
        # The prompt form of media cannot be parsed back into a dspy.Image.
        typed_data = to_json_data(value, round_trip=True)
        if to_json_data(_restore_type(typed_data, annotation)) == data:
            return typed_data
    return data


def _is_equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (ValueError, RuntimeError):  # Arrays and tensors have no single truth value.
        return False


def _restore_type(value: Any, annotation: Any) -> Any:
    try:
        return value if annotation is str else _get_type_adapter(annotation).validate_python(value)
    except (ValueError, TypeError, pydantic.PydanticUserError):
        return value  # The JSON form is what a saved program would hold.


@functools.lru_cache(maxsize=256)
def _get_type_adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)
