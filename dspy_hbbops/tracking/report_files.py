"""Rendering a report's plots, tables and page for MLflow, in the process that imports MLflow."""

import dataclasses
import functools
import importlib
from typing import TYPE_CHECKING

from dspy_hbbops.core.preload import submit_preload
from dspy_hbbops.reporting.html_report import render_html_report, render_png
from dspy_hbbops.reporting.run_report import RunReport

if TYPE_CHECKING:
    import pandas as pd

# The UI loads a table whole, and these have long text in every row.
MAX_TABLE_ROWS = {"leaderboard": 500, "winner_examples": 5_000, "test_examples": 5_000, "demo_effects": 1_000}


def preload_renderers() -> None:
    """Load the modules and fonts in the preload thread, so that a run can be marked as killed meanwhile."""
    submit_preload(_load_renderers)


def load_renderers() -> None:
    submit_preload(_load_renderers).result()


def render_report(report: RunReport, secrets: frozenset[str]) -> tuple[dict[str, str | bytes], dict[str, str]]:
    """Return the other files and the tables, by relative path. A report that was pickled lacks its `secrets`."""
    from dspy_hbbops.reporting.plots import build_plots
    from dspy_hbbops.reporting.tables import build_tables

    report = dataclasses.replace(report, secrets=secrets)
    tables = build_tables(report)
    images = {name: render_png(figure) for name, figure in build_plots(report).items()}
    files: dict[str, str | bytes] = {f"plots/{name}.png": image for name, image in images.items()}
    files["report.html"] = render_html_report(report, tables, images)
    return files, {
        f"tables/{name}.json": format_table(table[: MAX_TABLE_ROWS.get(name)]) for name, table in tables.items()
    }


def format_table(table: "pd.DataFrame") -> str:
    return table.to_json(orient="split", index=False, double_precision=6)


@functools.cache
def _load_renderers() -> None:
    # A package is imported before its submodules, whose import can deadlock with another thread's import of it.
    importlib.import_module("matplotlib")
    for name in ("tables", "plots", "estimates"):
        importlib.import_module(f"dspy_hbbops.reporting.{name}")
    from dspy_hbbops.reporting.figures import create_blank_figure

    render_png(create_blank_figure("Loading fonts"))
