"""A Python file that defines a program, a metric and data. docs/command-line.md lists the names that it may define."""

import inspect
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dspy_hbbops.core.errors import InputError

REQUIRED_NAMES = ("program", "metric", "trainset")


@contextmanager
def load_task_file(path: Path, load_arguments: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Run the file, and yield its names updated by the result of its `load(**load_arguments)`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet"):
        raise InputError(f"FILE must be a Python file, got {path}. Pass data with --signature and --data.")
    # As `python FILE` does, so that the file can import modules from its directory.
    directory = str(path.absolute().parent)
    sys.path.insert(0, directory)
    try:
        yield _run_task_file(path, load_arguments)
    finally:
        sys.path.remove(directory)


def _run_task_file(path: Path, load_arguments: Mapping[str, str]) -> dict[str, Any]:
    names = runpy.run_path(str(path))
    # An imported function, such as json.load, is not the file's `load`.
    if getattr(names.get("load"), "__module__", None) == names["__name__"]:
        signature = inspect.signature(names["load"])
        try:
            signature.bind(**load_arguments)
            loaded_names = names["load"](**load_arguments)
        except (TypeError, ValueError, OSError) as error:
            raise InputError(
                f"{path} could not load its task: {error} It takes {', '.join(signature.parameters)}."
            ) from error
        names |= loaded_names
    elif load_arguments:
        raise InputError(f"{path} has no load function, so it takes neither --data nor --set.")
    if missing_names := [name for name in REQUIRED_NAMES if name not in names]:
        raise InputError(f"{path} must define {', '.join(REQUIRED_NAMES)}. It lacks {', '.join(missing_names)}.")
    return names
