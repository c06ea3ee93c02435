"""A score table holds one model's score for every prompt on every example. The format is in docs/benchmark.md."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.storage.fingerprint import compute_digest

FORMAT_VERSION = 1
SINGLE_PREDICTOR_NAME = "prompt"


@dataclass(frozen=True)
class Table:
    """Recorded scores.

    Attributes:
        group: The name of the file's directory. A report averages the tables of each group.
        scores: Of shape (candidates, examples).
    """

    name: str
    group: str
    predictors: Sequence[PredictorChoices]
    candidates: Sequence[Candidate]
    scores: np.ndarray

    @cached_property
    def space(self) -> SearchSpace:
        product = SearchSpace(self.predictors)
        return product if product.size == len(self.candidates) else SearchSpace(self.predictors, self.candidates)

    @cached_property
    def rows(self) -> dict[Candidate, int]:
        """The row index of each candidate in `scores`."""
        return {candidate: row_index for row_index, candidate in enumerate(self.candidates)}

    @cached_property
    def checksum(self) -> str:
        return compute_digest([self.candidates, self.scores.tobytes().hex()])[-12:]


def read_tables(directory: str | Path) -> list[Table]:
    """Read every .json file in or below `directory`, which may also be one such file."""
    root = Path(directory).expanduser()
    paths = [root] if root.is_file() else sorted(root.rglob("[!.]*.json"))
    if not paths:
        raise InputError(f"There are no .json tables in {root}.")
    tables = [read_table(path) for path in paths]
    [(name, count)] = Counter(table.name for table in tables).most_common(1)
    if count > 1:
        raise InputError(f"More than one table in {root} is named {name!r}.")
    return tables


def read_table(path: Path) -> Table:
    try:
        return _parse_table(json.loads(path.read_bytes()), path)
    except KeyError as error:
        raise InputError(f"{path} is not a table: it has no {error}.") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the table {path}: {error}") from error


def write_table(
    path: Path, description: Mapping[str, Any], space: SearchSpace, scores: Mapping[Candidate, Sequence[float]]
) -> None:
    def key_by_predictor(values: Sequence[Any]) -> Any:
        if len(space.predictors) == 1:
            return values[0]
        return {choices.name: value for choices, value in zip(space.predictors, values, strict=True)}

    is_binary = all(score in (0, 1) for row in scores.values() for score in row)
    prompts = [
        {
            "instruction": key_by_predictor([indices.instruction_index for indices in candidate.prompt_indices]),
            "demo_set": key_by_predictor([indices.demo_set_index for indices in candidate.prompt_indices]),
            "scores": "".join(str(int(score)) for score in row) if is_binary else row,
        }
        for candidate, row in sorted(scores.items())
    ]
    document = {
        "format_version": FORMAT_VERSION,
        "kind": "grid" if len(scores) == SearchSpace(space.predictors).size else "pool",
        **description,
        "instructions": key_by_predictor([choices.instructions for choices in space.predictors]),
        "demo_sets": key_by_predictor([choices.demo_values for choices in space.predictors]),
        "prompts": prompts,
    }
    # Replaced atomically, so that an interruption leaves the earlier table intact.
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_text(json.dumps(document) + "\n")
    temporary_path.replace(path)


def _parse_table(document: Any, path: Path) -> Table:
    if (version := document.get("format_version", 1)) != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, and this release reads version {FORMAT_VERSION}.")

    def key_by_predictor(value: Any) -> Any:
        return value if isinstance(document["instructions"], dict) else {SINGLE_PREDICTOR_NAME: value}

    demo_sets = key_by_predictor(document["demo_sets"])
    predictors = [
        PredictorChoices.from_values(name, instructions, demo_sets[name] or [[]])
        for name, instructions in key_by_predictor(document["instructions"]).items()
    ]
    shape = SearchSpace(predictors).shape
    rows: dict[Candidate, list[float]] = {}
    for prompt in document["prompts"]:
        instruction_indices = key_by_predictor(prompt["instruction"])
        demo_set_indices = key_by_predictor(prompt["demo_set"])
        candidate = Candidate.from_prompt_indices(
            (instruction_indices[choices.name], demo_set_indices[choices.name]) for choices in predictors
        )
        if candidate in rows:
            raise ValueError(f"the prompt with indices {candidate} is listed twice.")
        if not all(index in range(size) for index, size in zip(candidate, shape, strict=True)):
            raise ValueError(f"the prompt with indices {candidate} has an instruction or demo set that does not exist.")
        rows[Candidate(map(int, candidate))] = list(map(float, prompt["scores"]))
    row_lengths = set(map(len, rows.values()))
    if len(row_lengths) != 1 or 0 in row_lengths:
        raise ValueError("it needs at least one prompt, and the same number of scores for each.")
    scores = np.array(list(rows.values()))
    if not np.isfinite(scores).all():
        raise ValueError("a score is not a finite number.")
    return Table(
        name=str(document.get("name", path.stem)),
        group=path.absolute().parent.name,
        predictors=predictors,
        candidates=list(rows),
        scores=scores,
    )
