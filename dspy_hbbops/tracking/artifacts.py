"""The files of an MLflow run."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dspy_hbbops.core.secrets import contains_secret, iter_secrets
from dspy_hbbops.core.text import redact_json
from dspy_hbbops.reporting.prompt_diff import format_prompt_diff
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.reporting.stored.encoding import to_plain_report
from dspy_hbbops.tracking import report_files
from dspy_hbbops.tracking.connection import Connection
from dspy_hbbops.tracking.mlflow_internals import TABLES_TAG


def upload_result(connection: Connection, run_id: str, report: RunReport) -> None:
    result_json = json.dumps(redact_json(report.to_dict(), report.get_secrets()), indent=1)
    connection.upload_files(run_id, {"result.json": result_json, "diff.txt": format_prompt_diff(report)})


def upload_program(connection: Connection, run_id: str, program_state: Any) -> None:
    """Redaction would change the program, so it is uploaded verbatim or not at all."""
    program_json = json.dumps(program_state, indent=1)
    if contains_credential(program_json, connection.secrets.union(_iter_lm_secrets(program_state))):
        connection.warn_once("program.json was left out, because the program contains a credential")
    else:
        connection.upload_files(run_id, {"program.json": program_json})


def upload_report(connection: Connection, run_id: str, report: RunReport) -> None:
    files, tables = connection.call_function(report_files.render_report, to_plain_report(report), report.secrets)
    connection.upload_files(run_id, files)
    upload_tables(connection, run_id, tables)


def upload_tables(connection: Connection, run_id: str, tables: Mapping[str, str]) -> None:
    """Upload results of `format_table`. Unlike `MlflowClient.log_table`, this replaces instead of appending."""
    connection.upload_files(run_id, tables)
    connection.set_tags(run_id, {TABLES_TAG: json.dumps([{"path": path, "type": "table"} for path in tables])})


def contains_credential(text: str, secrets: Collection[str]) -> bool:
    """Return whether `text` holds one of `secrets`, verbatim or escaped as in JSON."""
    return contains_secret(text, [*secrets, *(json.dumps(secret)[1:-1] for secret in secrets)])


def _iter_lm_secrets(state: Any) -> Iterator[str]:
    """Search only the predictors' LM settings: elsewhere a name such as `keywords` is the user's own field."""
    if isinstance(state, Mapping):
        for name, value in state.items():
            is_lm = name == "lm" and isinstance(value, Mapping)
            yield from iter_secrets(value) if is_lm else _iter_lm_secrets(value)
