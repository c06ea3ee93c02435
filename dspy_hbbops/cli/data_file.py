"""The rows of a data file, with each value converted to the type of its signature field."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import dspy
import pydantic

from dspy_hbbops.cli.data_records import Record, read_csv_records, read_json_lines_records, read_parquet_records
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import MAX_ITEMS

MAX_FILE_BYTES = 500_000_000
# Pydantic reads this as the integer before the point, and a spreadsheet may mean a thousand times that.
THOUSANDS_WITH_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.000")
READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv_records),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines_records),
    ".parquet": read_parquet_records,
}


def read_data_file(path: Path, signature: type[dspy.Signature], encoding: str | None = None) -> list[dict[str, Any]]:
    """Return one dict for each row that is not empty, with the fields of `signature` as its keys.

    Raises:
        InputError: The file cannot be read, or is ambiguous. The message names the line and the cause.
    """
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    read_records = READERS.get(path.suffix.lower())
    if read_records is None:
        raise InputError(f"The name of --data must end in one of {', '.join(READERS)}, got {path.name!r}.")
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {byte_count:,} bytes; expected at most {MAX_FILE_BYTES:,}. Pass a sample.")
    try:
        rows = list(_convert_records(read_records(path, list(signature.fields), encoding), signature))
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not rows:
        raise InputError(f"{path} has no rows of data.")
    return rows


def _convert_records(records: Iterable[Record], signature: type[dspy.Signature]) -> Iterator[dict[str, Any]]:
    field_names = list(signature.fields)
    output_names = list(signature.output_fields)
    input_names = list(signature.input_fields)
    adapters = {
        name: pydantic.TypeAdapter(field.annotation)
        for name, field in signature.fields.items()
        if field.annotation is not str
    }
    row_count = 0
    for record in records:
        texts = dict(zip(field_names, map(_convert_to_text, record.values), strict=True))
        if not any(texts.values()):
            continue
        if (row_count := row_count + 1) > MAX_ITEMS:
            raise InputError(f"it has more than {MAX_ITEMS:,} rows. Pass a sample.")
        # An empty label would make every answer wrong. One of several inputs may be empty.
        empty_names = [name for name in output_names if not texts[name]]
        if not any(texts[name] for name in input_names):
            empty_names = input_names
        if empty_names:
            raise InputError(f"{record.location} has no value for {empty_names[0]!r}. Fill it in, or delete the row.")
        typed_values = {name: _parse_text(texts[name], adapter, name, record) for name, adapter in adapters.items()}
        yield texts | typed_values


def _convert_to_text(value: Any) -> str:
    """All formats go through text, so that they give the same result."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        raise InputError(f"it has the binary value {reprlib.repr(value)}. Expected text, numbers, lists or objects.")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _parse_text(text: str, adapter: pydantic.TypeAdapter[Any], field_name: str, record: Record) -> Any:
    try:
        value = _parse_scalar_or_json(text, adapter)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
    else:
        if type(value) is int and THOUSANDS_WITH_POINT.fullmatch(text):
            reason = f"That can mean {value} or {1000 * value}. Write it without the point"
        elif isinstance(value, float) and not math.isfinite(value):
            reason = "Expected a finite number"
        else:
            return value
    raise InputError(f"{record.location} has {reprlib.repr(text)} for {field_name!r}. {reason}.")


def _parse_scalar_or_json(text: str, adapter: pydantic.TypeAdapter[Any]) -> Any:
    try:
        return adapter.validate_python(text)
    except pydantic.ValidationError:
        with suppress(pydantic.ValidationError):
            return adapter.validate_json(text or "null")
        raise
