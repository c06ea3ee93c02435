"""Rebuild the published tables and plots from the raw results under benchmarks/: `python -m benchmarks.build`.

In README.md and docs/*.md, the lines between `<!-- table NAME -->` and `<!-- end -->` are replaced by the table NAME of
`ALL_TABLE_BUILDERS`. With `--print`, every table that has raw results is printed and no file is changed.
"""

import argparse
import re
from contextlib import suppress
from pathlib import Path

from benchmarks.growth_tables import GROWTH_TABLE_BUILDERS
from benchmarks.published_tables import TABLE_BUILDERS, read_replay_results
from benchmarks.selection_tables import SELECTION_TABLE_BUILDERS
from dspy_hbbops.benchmark.replay.report import format_markdown_table, plot_curves

ALL_TABLE_BUILDERS = {**TABLE_BUILDERS, **GROWTH_TABLE_BUILDERS, **SELECTION_TABLE_BUILDERS}
REPOSITORY_ROOT = Path(__file__).parent.parent
TABLE_BLOCK = re.compile(r"^(<!-- table ([\w-]+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def list_documents(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def format_table(name: str, root: Path) -> str:
    """Raises FileNotFoundError if the table's raw results are missing."""
    return format_markdown_table(ALL_TABLE_BUILDERS[name](root / "benchmarks"))


def replace_tables(document: str, root: Path) -> str:
    def replace_block(block: re.Match[str]) -> str:
        start_marker, name, end_marker = block.groups()
        try:
            # Markdown needs a blank line between a table and a comment.
            return f"{start_marker}\n{format_table(name, root)}\n\n{end_marker}"
        except FileNotFoundError as error:
            print(f"Kept the table {name}, because {error.filename} does not exist.")
            return block[0]

    return TABLE_BLOCK.sub(replace_block, document)


def rebuild_documents(root: Path) -> None:
    for path in list_documents(root):
        document = path.read_text(encoding="utf-8")
        if (new_document := replace_tables(document, root)) != document:
            path.write_text(new_document, encoding="utf-8")
            print(f"Updated {path.relative_to(root)}")
    replay_results = read_replay_results(root / "benchmarks")
    if not replay_results.empty:
        plot_curves(replay_results).savefig(root / "docs/curves.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--print", action="store_true", help="Print the tables, and change no file.")
    if not parser.parse_args().print:
        rebuild_documents(REPOSITORY_ROOT)
        return
    for name in ALL_TABLE_BUILDERS:
        with suppress(FileNotFoundError):
            print(f"{name}\n\n{format_table(name, REPOSITORY_ROOT)}\n")


if __name__ == "__main__":
    main()
