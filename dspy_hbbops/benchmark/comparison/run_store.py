"""The finished runs of a comparison: their costs and programs in its journal, and the programs as files."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import dspy

from dspy_hbbops.benchmark.output_directory import create_output_directory
from dspy_hbbops.core.outcome import NO_USAGE, Usage
from dspy_hbbops.storage.fingerprint import compute_digest
from dspy_hbbops.storage.journal import FILE_NAME, Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.saving import get_program_state, load_program_state, save_program

PROGRAMS_DIRECTORY_NAME = "programs"

Curve = Sequence[tuple[int, float]]


class OptimizerRun(NamedTuple):
    """What an optimizer returned and spent.

    Attributes:
        curve: Metric calls, and the best score so far among programs that were scored on the whole validation set.
        reflection_calls: The LM calls in `usage` that proposed or rewrote instructions. None in a format 1 journal.
    """

    program: dspy.Module
    curve: Curve = ()
    metric_calls: int = 0
    usage: Usage = NO_USAGE
    seconds: float = 0.0
    reflection_calls: int | None = 0


class StoredRun(NamedTuple):
    """`program_digest` is equal for equal programs, which share their test calls."""

    run: OptimizerRun
    program_path: Path
    program_digest: str


class RunStore:
    """Every program that it returns was loaded from its saved state, so that the test scores hold for the files."""

    def __init__(self, journal: Journal, inputs: CompileInputs) -> None:
        assert journal.directory is not None
        self._metadata = RunMetadata(journal)
        self._directory = journal.directory / PROGRAMS_DIRECTORY_NAME
        self._inputs = inputs

    def add_run(self, name: str, seed: int, run: OptimizerRun) -> None:
        self._metadata.set_optimizer_run(name, seed, {**run._asdict(), "program": get_program_state(run.program)})

    def has_run(self, name: str, seed: int) -> bool:
        return self._metadata.get_optimizer_run(name, seed) is not None

    def load_run(self, name: str, seed: int) -> StoredRun:
        """Return the run, and write its program to a file."""
        stored = self._metadata.get_optimizer_run(name, seed)
        run, digest = self._decode_format_1_run(stored) if isinstance(stored, list) else self._decode_run(stored)
        create_output_directory(self._directory)
        path = self._directory / f"{name}-seed-{seed}.json"
        save_program(run.program, path)
        return StoredRun(run, path, digest)

    def _decode_run(self, stored: dict[str, Any]) -> tuple[OptimizerRun, str]:
        encoder = self._inputs.settings.encoder
        decoded_values = {
            "program": load_program_state(stored["program"], self._inputs.student.program, encoder=encoder),
            "curve": [tuple(point) for point in stored["curve"]],
            "usage": Usage(*stored["usage"]),
        }
        return OptimizerRun(**stored | decoded_values), compute_digest(stored["program"])

    def _decode_format_1_run(self, stored: list[Any]) -> tuple[OptimizerRun, str]:
        """Its curve is dropped, because it mixes scores on samples of any size."""
        prompts, _, metric_calls, usage, seconds = stored
        binding = [(instruction, list(map(dspy.Example, demos))) for instruction, demos in prompts]
        program = self._inputs.student.build_program(binding)
        run = OptimizerRun(
            program, metric_calls=metric_calls, usage=Usage(*usage), seconds=seconds, reflection_calls=None
        )
        return run, compute_digest(binding)


def remove_metric_identity(run_directory: Path) -> None:
    """Let an unfinished run of a format 1 comparison continue with the user's metric.

    Its identity has the fingerprint of a wrapper around the metric. The comparison's journal has verified the metric.
    """
    if not (run_directory / FILE_NAME).is_file():
        return
    with closing(Journal(run_directory)) as journal:
        metadata = RunMetadata(journal)
        if identity := metadata.identity:
            metadata.identity = {name: value for name, value in identity.items() if name.split()[0] != "metric"}
