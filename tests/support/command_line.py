"""Running the command line in this process."""

import shlex

from typer.testing import CliRunner

from dspy_hbbops.cli.commands import app


def run_command(command, expected_status=0, charset="utf-8"):
    """Return what `dspy-hbbops COMMAND` writes to stdout and stderr, whose encoding is `charset`."""
    outcome = CliRunner(charset=charset).invoke(app, shlex.split(command), catch_exceptions=False)
    assert outcome.exit_code == expected_status, outcome.output
    return outcome.output
