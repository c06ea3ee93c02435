"""Writing the tables, plots and report of a run to files."""

from pathlib import Path

from dspy_hbbops.benchmark.output_directory import create_output_directory
from dspy_hbbops.reporting.html_report import render_html_report, render_png
from dspy_hbbops.result import Result

REPORT_FILE_NAME = "report.html"


def write_run_files(result: Result, output_directory: Path) -> list[tuple[str, str]]:
    """Return rows for the summary that say where the files are."""
    tables = result.tables()
    plots = {name: render_png(figure) for name, figure in result.plots().items()}
    create_output_directory(output_directory)
    for name, table in tables.items():
        # Not CSV, in which a spreadsheet would evaluate a text that starts with "=".
        table.to_json(output_directory / f"{name}.jsonl", orient="records", lines=True, default_handler=str)
    for name, image in plots.items():
        (output_directory / f"{name}.png").write_bytes(image)
    report_path = output_directory / REPORT_FILE_NAME
    report_path.write_text(render_html_report(result.report, tables, plots), encoding="utf-8")
    return [
        ("Report", str(report_path)),
        ("Tables", f"{', '.join(tables)} (NAME.jsonl beside the report)"),
        ("Plots", f"{', '.join(plots)} (NAME.png beside the report)"),
    ]
