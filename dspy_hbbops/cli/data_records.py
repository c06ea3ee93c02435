"""The records of a CSV, JSON Lines or Parquet file, reduced to the columns of a signature's fields."""

import csv
import functools
import io
import itertools
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dspy_hbbops.core.errors import InputError

DELIMITERS = ",;\t|"
# The header may follow a title, but must be among this many rows.
MAX_HEADER_ROWS = 20


class Record(NamedTuple):
    """`location` is a line or a row number, for error messages. `values` are in the order of the fields."""

    location: str
    values: list[Any]


def read_csv_records(path: Path, field_names: Sequence[str], encoding: str | None) -> Iterator[Record]:
    text = _read_text(path, encoding)
    delimiter, header_index = _find_header(text, field_names)
    rows = _iter_csv_rows(text, delimiter, start_index=header_index)
    header_location, header = next(rows)
    column_indices = _find_columns(header, field_names, header_location)
    # Delimiters at the end of the header add no column.
    column_count = max(number for number, name in enumerate(header, start=1) if name.strip())
    for location, row in rows:
        if row == header or not "".join(row).strip():
            continue
        if len(row) <= max(column_indices) or "".join(row[column_count:]).strip():
            raise InputError(
                f"{location} has {len(row)} values and the header has {column_count}: {reprlib.repr(row)}. "
                f"A value that contains {delimiter!r} or a line break must be in double quotes."
            )
        yield Record(location, [row[index] for index in column_indices])


def read_json_lines_records(path: Path, field_names: Sequence[str], encoding: str | None) -> Iterator[Record]:
    for line_number, line in enumerate(io.StringIO(_read_text(path, encoding), newline=None), start=1):
        if not line.strip():
            continue
        location = f"line {line_number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"{location} is not JSON ({reason}). Expected one whole object on each line.") from error
        if not isinstance(row, dict):
            raise InputError(f"{location} is {reprlib.repr(row)}. Expected one object on each line.")
        if row:
            values = list(row.values())
            yield Record(location, [values[index] for index in _find_columns(list(row), field_names, location)])


def read_parquet_records(path: Path, field_names: Sequence[str], encoding: str | None) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as parquet_file:
            header = parquet_file.schema_arrow.names
            columns = [header[index] for index in _find_columns(header, field_names, "the schema")]
            rows = (row for batch in parquet_file.iter_batches(columns=columns) for row in batch.to_pylist())
            for row_number, row in enumerate(rows, start=1):
                yield Record(f"row {row_number}", [row[column] for column in columns])
    except pyarrow.ArrowException as error:
        raise InputError(f"it is not a valid Parquet file ({error}).") from error


def _read_text(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    try:
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding that Python knows.") from None
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line_number} is not {error.encoding.upper()} text. Save the file as UTF-8, "
            "or name its encoding, as in --encoding cp1252."
        ) from None


def _iter_csv_rows(text: str, delimiter: str, start_index: int = 0) -> Iterator[tuple[str, list[str]]]:
    """Yield each row with the line on which it starts, from the line with index `start_index`."""
    lines = itertools.islice(io.StringIO(text, newline=None), start_index, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start_index + 1
    try:
        for row in reader:
            yield f"line {line_number}", row
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line_number} is not valid CSV ({error}). A quote inside a quoted value must be doubled, and a "
            f"value may have {csv.field_size_limit():,} characters."
        ) from error


def _find_header(text: str, field_names: Sequence[str]) -> tuple[str, int]:
    """Return the delimiter and the line index of the row that names the most fields. The first such row wins."""
    expected_names = set(map(_normalize_name, field_names))
    scores: dict[tuple[str, int], tuple[int, int, int]] = {}
    for line_index, line in enumerate(itertools.islice(io.StringIO(text, newline=None), MAX_HEADER_ROWS)):
        for delimiter in DELIMITERS if line.strip() else "":
            with suppress(csv.Error):
                [row] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                match_count = len(expected_names.intersection(map(_normalize_name, row)))
                scores[delimiter, line_index] = (match_count, -line_index, len(row))
    if not scores:
        raise InputError(f"its first {MAX_HEADER_ROWS} lines have no header. Expected the columns {list(field_names)}.")
    return max(scores, key=scores.__getitem__)


def _find_columns(header: Iterable[str], field_names: Sequence[str], location: str) -> list[int]:
    column_names = list(header)
    normalized_names = list(map(_normalize_name, column_names))
    column_indices = []
    for field_name in field_names:
        indices = [index for index, name in enumerate(normalized_names) if name == _normalize_name(field_name)]
        if not indices:
            raise InputError(
                f"{location} has no column for the field {field_name!r} of --signature. "
                f"Its columns are {[name[:40] for name in column_names[:30]]}."
            )
        if len(indices) > 1:
            raise InputError(
                f"{location} has {len(indices)} columns for the field {field_name!r}: "
                f"{[column_names[index] for index in indices]}. Rename all but one."
            )
        column_indices += indices
    return column_indices


@functools.lru_cache(maxsize=1024)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
