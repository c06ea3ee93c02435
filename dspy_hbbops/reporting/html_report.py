"""A report as one self-contained HTML page, for notebooks and for MLflow. All text is escaped."""

import base64
import html
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dspy_hbbops.reporting.held_out import Change
from dspy_hbbops.reporting.html_elements import render_section, render_table
from dspy_hbbops.reporting.html_sections import render_confusion_matrices, render_rewrites
from dspy_hbbops.reporting.prompt_diff import format_prompt_diff
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.reporting.summary import build_summary_rows, format_rows

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_TABLE_ROWS = 20
MAX_CHANGED_EXAMPLES = 50
# Scoped by class, because in a notebook the rules apply to the whole document.
STYLE = """
.hbbops { font: 14px/1.4 system-ui, sans-serif; color: #222; background: #fff; padding: 4px 12px }
.hbbops h2 { font-size: 17px; margin: 22px 0 6px; border-bottom: 1px solid #ddd }
.hbbops h3 { font-size: 14px; margin: 14px 0 6px }
.hbbops p { margin: 4px 0 8px }
.hbbops pre { white-space: pre-wrap; overflow-wrap: anywhere; color: #222; background: #f6f7f9; padding: 10px }
.hbbops pre > * { display: block; text-decoration: none; padding-left: 2ch; text-indent: -2ch }
.hbbops .rows > * { padding-left: 12ch; text-indent: -12ch }
.hbbops ins { background: #d8f3e3 }
.hbbops del { background: #fde2d9 }
.hbbops img { width: 100%; max-width: 800px; vertical-align: top }
.hbbops summary { cursor: pointer; font-weight: 600; margin: 8px 0 }
.hbbops details, .hbbops .columns > * { overflow-x: auto }
.hbbops table { border-collapse: collapse; font-size: 12px }
.hbbops th, .hbbops td { text-align: left; vertical-align: top; padding: 3px 8px; border-bottom: 1px solid #ddd }
.hbbops td { max-width: 32em; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.hbbops td:hover, .hbbops .wrapped td { white-space: pre-wrap; overflow-wrap: break-word }
.hbbops .columns { display: flex; flex-wrap: wrap; gap: 0 20px; align-items: flex-start }
.hbbops .columns > * { flex: 1 1 24em; margin-top: 0 }
.hbbops .compact > * { flex: 0 1 auto }
.hbbops .matrix th { vertical-align: bottom }
.hbbops .matrix td { text-align: center }
.hbbops .matrix .label { writing-mode: vertical-rl; transform: rotate(180deg); white-space: nowrap; padding: 6px 3px }
"""


def render_png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def render_html_report(
    report: RunReport, tables: Mapping[str, "pd.DataFrame"], plots: Mapping[str, "Figure | bytes"]
) -> str:
    """A plot is a figure or its PNG."""
    images = {name: _render_image(name, plot) for name, plot in plots.items()}
    parts = [
        _render_summary(report),
        render_section("What changed in the prompt", f"<pre>{html.escape(format_prompt_diff(report))}</pre>"),
    ]
    if "lineage" in images:
        parts += ["<h2>How the winner came about</h2>", images.pop("lineage"), render_rewrites(report)]
    if report.test_examples:
        parts += ["<h2>Test examples</h2>", _render_changed_examples(report, tables["test_examples"])]
        parts.append(render_confusion_matrices(report))
    parts += ["<h2>The search</h2>", *images.values(), "<h2>Tables</h2>"]
    for name, table in tables.items():
        if len(table):
            parts.append(_render_truncated_table(_format_title(name), table, MAX_TABLE_ROWS))
    # The second and third classes keep a notebook from typesetting the text between two dollar signs.
    page = f'<style>{STYLE}</style><div class="hbbops tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _render_summary(report: RunReport) -> str:
    """Each line is an element, so that a long one wraps under its own text and not under its heading."""
    lines = format_rows(build_summary_rows(report), report.secrets).split("\n")
    return f'<pre class="rows">{"".join(f"<span>{html.escape(line)}</span>" for line in lines)}</pre>'


def _render_changed_examples(report: RunReport, table: "pd.DataFrame") -> str:
    if report.kept_original:
        return ""
    parts = []
    for change, comparison in ((Change.FIXED, "higher"), (Change.BROKEN, "lower")):
        rows = table[table["change"] == change].drop(columns="change")
        title = f"{change.capitalize()}: the winner scores {comparison} on {len(rows):,} of {len(table):,}"
        parts.append(_render_truncated_table(title, rows, MAX_CHANGED_EXAMPLES))
    return "".join(parts)


def _render_truncated_table(title: str, table: "pd.DataFrame", max_rows: int) -> str:
    if len(table) > max_rows:
        title += f" (first {max_rows} of {len(table):,} rows)"
    return render_section(title, render_table(list(table.columns), table.head(max_rows).to_numpy(object).tolist()))


def _render_image(name: str, plot: "Figure | bytes") -> str:
    data = base64.b64encode(plot if isinstance(plot, bytes) else render_png(plot)).decode()
    return f'<img alt="{_format_title(name)}" src="data:image/png;base64,{data}">'


def _format_title(name: str) -> str:
    return name.replace("_", " ").capitalize()
