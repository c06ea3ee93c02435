"""The HTML elements of the report. They escape every text that they are given."""

import html
import math
from collections.abc import Sequence

from dspy_hbbops.reporting.formatting import format_score


def render_section(title: str, body_html: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>{body_html}</details>"


def render_table(columns: Sequence[str], rows: Sequence[Sequence[object]], css_class: str = "") -> str:
    header = "".join(f"<th>{html.escape(column)}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(f'<td>{_format_value(value)}</td>' for value in row)}</tr>" for row in rows)
    return f'<table class="{css_class}"><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>'


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else format_score(value)
    return "" if value is None else html.escape(str(value))
