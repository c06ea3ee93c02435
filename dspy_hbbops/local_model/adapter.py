"""A short prompt format for the local model, whose run time is mostly proportional to its input tokens."""

from typing import Any

import dspy
from dspy.adapters.utils import format_field_value


class BriefAdapter(dspy.JSONAdapter):
    """JSONAdapter without its explanations of the format, which `local_lm` enforces as it decodes."""

    def format_system_message(self, signature: type[dspy.Signature]) -> str:
        descriptions = {name: field.json_schema_extra["desc"] for name, field in signature.fields.items()}
        # A field without a description has the placeholder ${name}.
        lines = [f"{name}: {text}" for name, text in descriptions.items() if text and not text.startswith("${")]
        return "\n".join([signature.instructions, *lines])

    def format_user_message_content(self, signature: type[dspy.Signature], inputs: dict[str, Any], **_: Any) -> str:
        fields = signature.input_fields.items()
        return "\n".join(
            f"{name}: {format_field_value(field, inputs[name])}" for name, field in fields if name in inputs
        )
