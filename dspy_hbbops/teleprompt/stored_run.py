"""What an existing `run_dir` decides about a compile before its session opens."""

import dataclasses
from pathlib import Path

from dspy_hbbops.core.errors import ResumeError
from dspy_hbbops.storage.journal import FILE_NAME, Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.teleprompt.inputs import DEFAULT_DEMO_CAP
from dspy_hbbops.teleprompt.settings import Settings


def read_stored_run(run_dir: str | Path | None, reads_calls: bool = True) -> RunMetadata | None:
    """Return the run in `run_dir`, or None if there is none. Without `reads_calls`, it has only the metadata."""
    if run_dir is None or not Path(run_dir, FILE_NAME).expanduser().is_file():
        return None
    return RunMetadata(Journal(run_dir, read_only=True, reads_calls=reads_calls))


def is_format_1_run(stored_run: RunMetadata | None) -> bool:
    identity = stored_run and stored_run.identity
    return bool(identity and "grow" not in identity)


def apply_format_1_defaults(settings: Settings, stored_run: RunMetadata | None) -> Settings:
    """A format 1 run continues with the defaults that it began with: a fixed pool, capped demos and no retrieval."""
    if not is_format_1_run(stored_run):
        return settings
    for name in ("required_text", "max_prompt_tokens", "dataset_metric", "warm_start"):
        if getattr(settings, name) is not None:
            raise ResumeError(
                f"The run in {settings.run_dir} cannot be resumed, because it began without {name}. "
                "Remove the argument, or choose another run_dir."
            )
    caps = {name: getattr(settings, name) for name in ("max_bootstrapped_demos", "max_labeled_demos")}
    caps = {name: DEFAULT_DEMO_CAP if cap is None else cap for name, cap in caps.items()}
    return dataclasses.replace(
        settings, grow=False, finds_nested_predictors=False, retrieval=bool(settings.retrieval), **caps
    )
