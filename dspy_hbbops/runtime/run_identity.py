"""Checking that a journal belongs to the run that opens it."""

import json
from collections.abc import Mapping
from typing import Any

from dspy_hbbops.core.errors import ResumeError
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.config import flatten_config
from dspy_hbbops.methods.registry import resolve_method
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata

DIGEST_PREFIX = "sha256:"
# Format 1 stored the digest of a repr with these fields. A class that gains a field must be listed here.
FORMAT_1_FIELDS = {"Pooled": ("b_min", "eta", "margin", "risk", "embeddings", "pick_examples")}


def get_method_identity(method: Method, encoder: Any) -> dict[str, Any]:
    """Return one entry for each setting. Entries that a journal lacks are not compared, so settings can be added."""
    encoder_digest = compute_digest(encoder if method.needs_encoder else None)
    return {**flatten_config("method", method.get_config()), "encoder": encoder_digest}


def verify_run_identity(
    journal: Journal, identity: Mapping[str, Any], method: Method, replace_if_unused: bool = False
) -> None:
    """Store `identity` in a new journal, or raise ResumeError if the journal belongs to another run.

    With `replace_if_unused`, a journal without calls is reset, so that a broken metric can be fixed and run again.
    """
    metadata = RunMetadata(journal)
    if replace_if_unused and not journal.calls and metadata.identity is not None:
        changes = _find_changes(metadata, identity, method)
        if changes and "entry point" not in changes:
            journal.clear_metadata()
    if metadata.identity is None:
        metadata.identity = dict(identity)
    else:
        check_stored_identity(metadata, identity, method)


def check_stored_identity(metadata: RunMetadata, identity: Mapping[str, Any], method: Method) -> None:
    """Raise ResumeError if the journal belongs to another run."""
    if changes := _find_changes(metadata, identity, method):
        raise ResumeError(
            f"The run in {metadata.journal.directory} cannot be resumed, because these differ: "
            f"{'; '.join(changes.values())}. Restore them, or choose another run_dir."
        )


def _find_changes(metadata: RunMetadata, identity: Mapping[str, Any], method: Method) -> dict[str, str]:
    """Return a description of each entry that differs from the stored one, by name."""
    current = json.loads(json.dumps(identity))
    stored = metadata.identity or {}
    if "method" in stored and not matches_format_1_method(stored["method"], method):
        current["method"] = method.get_config()
    return {
        name: _format_change(name, stored[name], value)
        for name, value in current.items()
        if stored.get(name, value) != value
    }


def matches_format_1_method(stored: str, method: Method) -> bool:
    """Return whether the `method` entry of a format 1 identity, a name or a digest, denotes `method`."""
    if not stored.startswith(DIGEST_PREFIX):
        return resolve_method(stored).get_config() == method.get_config()
    # The second digest is for users' own classes, whose repr is unchanged.
    return stored in (compute_digest(_format_repr(method.get_config())), compute_digest(method))


def _format_repr(config: Any) -> str:
    if isinstance(config, list):
        return f"({', '.join(map(_format_repr, config))})"
    if not isinstance(config, dict):
        return str(config)
    class_name = config.get("type", "")
    names = FORMAT_1_FIELDS.get(class_name) or [name for name in config if name != "type"]
    arguments = [f"{name}={_format_repr(config[name])}" for name in names]
    return f"{class_name}({', '.join(arguments)})"


def _format_change(name: str, stored: Any, current: Any) -> str:
    is_digest = isinstance(stored, str) and stored.startswith(DIGEST_PREFIX)
    return name if is_digest else f"{name} (was {stored!r}, now {current!r})"
