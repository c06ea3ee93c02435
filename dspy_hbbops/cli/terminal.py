"""Printing results and errors."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from dspy_hbbops.core.errors import HbBoPsError
from dspy_hbbops.core.resume_hint import get_resume_hint
from dspy_hbbops.core.secrets import get_environment_secrets
from dspy_hbbops.core.text import sanitize_text

ERROR_STATUS = 1
INTERRUPTED_STATUS = 130


def escape_unencodable_output() -> None:
    """Print a character that stdout's encoding lacks as a backslash escape, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_text(value: object, is_error: bool = False) -> None:
    typer.echo(sanitize_text(str(value), get_environment_secrets()), err=is_error)


@contextmanager
def translate_errors(has_directory_option: bool = True) -> Iterator[None]:
    """Turn an expected exception into a message and an exit status.

    Args:
        has_directory_option: False for a command that finds its journal without an option.
    """
    try:
        yield
    except (HbBoPsError, OSError, KeyboardInterrupt) as error:
        message = str(error)
        if hint := get_resume_hint(error):
            option = f" with --{hint.parameter.replace('_', '-')} {str(hint.directory)!r}"
            message = hint.format_message(f"repeat the command{option if has_directory_option else ''}")
        is_interrupted = isinstance(error, KeyboardInterrupt)
        print_text(f"{'Interrupted.' if is_interrupted else 'Error:'} {message}", is_error=True)
        raise typer.Exit(INTERRUPTED_STATUS if is_interrupted else ERROR_STATUS) from None
