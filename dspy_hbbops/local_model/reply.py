"""A local model's reply during decoding: which text is forced, which tokens are allowed, and when it is complete.

A JSON schema fixes the keys and the punctuation, so the model samples only the values. Forced tokens are processed
together in one forward pass, while each sampled token needs its own.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dspy import lm15

JSON_DECODER = json.JSONDecoder(strict=False)  # Small models put raw newlines in strings.


@dataclass(frozen=True)
class _Field:
    key_text: str  # The forced text before the value.
    value_prefix: str  # The forced start of the value.
    choices: tuple[str, ...] = ()  # The allowed continuations of `value_prefix`, if the schema has an enum.


class Reply:
    def __init__(self, tokenizer: Any, end_tokens: Collection[int], config: lm15.Config) -> None:
        self.config = config
        self.text = ""
        self.is_complete = False
        self.sampled_token_count = 0
        self.forced_token_count = 0
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._fields, self._closing_text = _parse_response_format(config.response_format)
        self._value_start = 0
        self._value_tokens: list[int] = []
        self._choices: list[list[int]] = []
        self.opening_tokens = self._start_field() if self._fields else []

    def get_allowed_tokens(self) -> list[int]:
        """Return the tokens that may come next, or an empty list if any token may."""
        return sorted({choice[len(self._value_tokens)] for choice in self._choices})

    def add_token(self, token: int) -> list[int]:
        """Append a sampled token, and return the tokens that the model must process before it samples the next."""
        self.sampled_token_count += 1
        if token in self._end_tokens:
            self.is_complete = True
            return []
        processed_length = len(self.text)
        self._choices = [choice for choice in self._choices if choice[len(self._value_tokens)] == token]
        self._value_tokens.append(token)
        sampled_text = self._tokenizer.decode(self._choices[0] if len(self._choices) == 1 else self._value_tokens)
        value_prefix = self._fields[0].value_prefix if self._fields else ""
        value = value_prefix + sampled_text
        value_end = _find_json_value_end(value) if self._fields else None
        self.text = self.text[: self._value_start] + value[:value_end]

        sampled_start = self._value_start + len(value_prefix)
        if stop_indices := [index for stop in self.config.stop if (index := self.text.find(stop, sampled_start)) >= 0]:
            self.text = self.text[: min(stop_indices)]
            self.is_complete = True
        elif value_end is None:
            return [token]
        elif len(self._fields) > 1:
            del self._fields[0]
            # The token may extend past the value, so the model processes the truncated text instead.
            return self._start_field(pending_text=self.text[processed_length:])
        else:
            self.text += self._closing_text
            self.is_complete = True
        return []

    def _start_field(self, pending_text: str = "") -> list[int]:
        field = self._fields[0]
        self._value_start = len(self.text) + len(field.key_text)
        self._value_tokens = []
        self._choices = [self._encode_text(choice) for choice in field.choices]
        self.text += field.key_text + field.value_prefix
        forced_tokens = self._encode_text(pending_text + field.key_text + field.value_prefix)
        self.forced_token_count += len(forced_tokens)
        return forced_tokens

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _parse_response_format(response_format: dict[str, Any] | None) -> tuple[list[_Field], str]:
    """Return the fields to fill and the text after them, with the whitespace of JSONAdapter's demos."""
    if response_format is None:
        return [], ""
    schema = response_format.get("schema", {"type": "object"})
    if not schema.get("properties"):
        return [_create_field("", schema)], ""
    fields: list[_Field] = []
    for name, value_schema in schema["properties"].items():
        separator = "," if fields else "{"
        fields.append(_create_field(f"{separator}\n  {json.dumps(name, ensure_ascii=False)}:", value_schema))
    return fields, "\n}"


def _create_field(key_text: str, schema: dict[str, Any]) -> _Field:
    space = " " if key_text else ""
    if schema.get("type") == "string":
        choices = tuple(json.dumps(choice, ensure_ascii=False)[1:] for choice in schema.get("enum", ()))
        return _Field(key_text, space + '"', choices)
    return _Field(key_text, space + "{" if schema.get("type") == "object" else "")


def _find_json_value_end(text: str) -> int | None:
    try:
        _, end = JSON_DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except json.JSONDecodeError:
        return None
    is_unfinished_number = text[end - 1].isdigit() and not text[end:].strip(".eE+-")
    return None if is_unfinished_number else end
