"""Reading and validating public data through `datasets`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets

Row = dict[str, Any]


def read_file(source: str | Path, columns: list[str]) -> list[Row]:
    """Read a CSV or JSON Lines file, given its path or URL."""
    if str(source).endswith(".csv"):
        # Without `na_filter`, a text such as "None" would be read as missing.
        rows = datasets.Dataset.from_csv(str(source), na_filter=False)
    else:
        rows = datasets.Dataset.from_json(str(source))
    return select_columns(rows, columns, source)


def select_columns(rows: Iterable[Mapping[str, Any]], columns: list[str], source: str | Path) -> list[Row]:
    """Keep `columns`, with scalars as stripped text. A missing value is an error: it would score as a wrong answer."""
    selected_rows = []
    for record_number, row in enumerate(rows, 1):
        values = {column: _normalize_value(row.get(column)) for column in columns}
        if empty_columns := [column for column, value in values.items() if value == ""]:
            raise ValueError(
                f"{source}: record {record_number} has no {empty_columns[0]!r}. Its fields are {list(row)}."
            )
        selected_rows.append(values)
    return selected_rows


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict | list):
        return value
    return "" if value is None else str(value).strip()
