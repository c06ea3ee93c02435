"""What the labeled examples alone can provide as demos."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import dspy

from dspy_hbbops.teleprompt.traces import to_demo_value

# With this many complete examples, the largest demo set needs no trace.
SUFFICIENT_EXAMPLE_COUNT = 32


def create_labeled_demo(signature: type[dspy.Signature], example: dspy.Example) -> dspy.Example | None:
    """Return the example's values for the signature's fields, or None if it lacks every input or every output."""
    # Other columns would end up in the saved program.
    fields = {name: to_demo_value(example[name]) for name in signature.fields if example.get(name) is not None}
    has_input = any(name in fields for name in signature.input_fields)
    has_output = any(not _is_blank(fields.get(name)) for name in signature.output_fields)
    return dspy.Example(fields) if has_input and has_output else None


def has_complete_labels(signatures: Iterable[type[dspy.Signature]], examples: Sequence[dspy.Example]) -> bool:
    """Return whether the examples fill every field of every signature, so that a trace could only repeat a label."""
    required_count = min(len(examples), SUFFICIENT_EXAMPLE_COUNT)
    for signature in signatures:
        complete_examples = (example for example in examples if _is_complete(signature, example))
        if len(list(itertools.islice(complete_examples, required_count))) < required_count:
            return False
    return True


def _is_complete(signature: type[dspy.Signature], example: dspy.Example) -> bool:
    if any(example.get(name) is None for name in signature.input_fields):
        return False
    for name, field in signature.output_fields.items():
        value = example.get(name)
        # A collection for a text field holds accepted answers or criteria for the metric, not the output itself.
        if _is_blank(value) or (field.annotation is str and isinstance(value, list | tuple | set | dict)):
            return False
    return True


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
