"""The winning prompt in MLflow's prompt registry."""

import re
from typing import Any

from dspy_hbbops.core.candidate import format_candidate_label
from dspy_hbbops.core.secrets import redact_credentials
from dspy_hbbops.reporting.run_report import RunReport
from dspy_hbbops.tracking.startup import open_client


def register_prompts(report: RunReport, name: str) -> list[Any]:
    """Add one prompt version for each predictor, linked to the run. The user asked for it, so errors are raised."""
    versions = []
    with open_client(report.mlflow_uri) as client:
        for predictor_name, prompt in report.prompts.items():
            suffix = "." + re.sub(r"[^A-Za-z0-9_.-]", "_", predictor_name) if len(report.prompts) > 1 else ""
            version = client.register_prompt(
                name + suffix,
                redact_credentials(prompt.text, report.get_secrets()),
                commit_message=f"{format_candidate_label(report.winner)}, chosen by HbBoPs ({report.method})",
            )
            if report.mlflow_run_id:
                client.link_prompt_version_to_run(report.mlflow_run_id, version)
            versions.append(version)
    return versions
