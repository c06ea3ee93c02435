"""Feature maps, which represent a candidate as a point in the unit cube.

embeddings    [n, e]   one encoder vector for each of n candidates or texts
projection    [e, d]   maps an embedding to d features
reference     [r, d]   the rows that the scaling and the projection are fitted on
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dspy_hbbops.core.candidate import AxisKind, Candidate
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.surrogates.encoders import Encoder

MAX_REFERENCE_CANDIDATES = 1_000
REDUCED_DIMENSIONS = 10
# A feature with a smaller range holds only rounding error, and is not scaled up to the unit interval.
MIN_FEATURE_RANGE = 1e-9


@dataclass(frozen=True)
class Features:
    """The features of one search space.

    Attributes:
        rows: Maps n candidates to a float64 array of shape [n, d].
        blocks: The number of embeddings of equal width that are concatenated in a row.
    """

    rows: Callable[[Sequence[Candidate]], np.ndarray]
    blocks: int = 1

    def __call__(self, candidates: Sequence[Candidate]) -> torch.Tensor:
        return torch.from_numpy(self.rows(candidates))


FeatureMap = Callable[[SearchSpace, Encoder, np.random.Generator], Features]


def separate(space: SearchSpace, encoder: Encoder, rng: np.random.Generator) -> Features:
    """Concatenate an embedding of the instruction and one of the demo set, for each predictor."""
    tables = [_fit_min_max_scaler(table)(table) for table in embed_axes(space, encoder)]

    def get_rows(candidates: Sequence[Candidate]) -> np.ndarray:
        indices_by_axis = np.array(candidates).T
        return np.hstack([table[indices] for table, indices in zip(tables, indices_by_axis, strict=True)])

    return Features(get_rows, blocks=len(tables))


def whole(space: SearchSpace, encoder: Encoder, rng: np.random.Generator) -> Features:
    """Use one embedding of the whole prompt."""
    return _build_whole_prompt_features(space, encoder, rng, fit_projection=None)


def principal_components(space: SearchSpace, encoder: Encoder, rng: np.random.Generator) -> Features:
    """Use the first ten principal components of the whole-prompt embeddings."""

    def fit_projection(embeddings: np.ndarray) -> np.ndarray:
        centered = embeddings - embeddings.mean(axis=0)
        return np.linalg.svd(centered, full_matrices=False).Vh[:REDUCED_DIMENSIONS].T

    return _build_whole_prompt_features(space, encoder, rng, fit_projection)


def random_projection(space: SearchSpace, encoder: Encoder, rng: np.random.Generator) -> Features:
    """Use ten random Gaussian directions of the whole-prompt embeddings."""

    def sample_projection(embeddings: np.ndarray) -> np.ndarray:
        return rng.normal(size=(embeddings.shape[1], REDUCED_DIMENSIONS))

    return _build_whole_prompt_features(space, encoder, rng, sample_projection)


def embed_axes(space: SearchSpace, encoder: Encoder) -> list[np.ndarray]:
    """Return, for each of `space.axes`, the embeddings of its choices."""
    tables = []
    for axis in space.axes:
        choices = space.predictors[axis.predictor_index]
        if axis.kind is AxisKind.INSTRUCTION:
            tables.append(encoder.embed_texts(choices.instructions))
        else:
            tables.append(encoder.embed_sequences(choices.demo_texts))
    return tables


def _build_whole_prompt_features(
    space: SearchSpace,
    encoder: Encoder,
    rng: np.random.Generator,
    fit_projection: Callable[[np.ndarray], np.ndarray] | None,
) -> Features:
    cache: dict[Candidate, np.ndarray] = {}

    def format_prompts(candidate: Candidate) -> str:
        return "\n\n".join(prompt.text for prompt in space.get_prompts(candidate).values())

    def embed_candidates(candidates: Sequence[Candidate]) -> np.ndarray:
        if new_candidates := [candidate for candidate in candidates if candidate not in cache]:
            embeddings = encoder.embed_texts(list(map(format_prompts, new_candidates)))
            cache.update(zip(new_candidates, embeddings, strict=True))
        return np.array([cache[candidate] for candidate in candidates])

    reference_candidates = space.sample(MAX_REFERENCE_CANDIDATES, rng)
    projection = None if fit_projection is None else fit_projection(embed_candidates(reference_candidates))

    def project_candidates(candidates: Sequence[Candidate]) -> np.ndarray:
        embeddings = embed_candidates(candidates)
        return embeddings if projection is None else embeddings @ projection

    scale_rows = _fit_min_max_scaler(project_candidates(reference_candidates))
    return Features(lambda candidates: scale_rows(project_candidates(candidates)))


def _fit_min_max_scaler(reference: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    minimums = reference.min(axis=0)
    ranges = np.ptp(reference, axis=0)
    scales = np.where(ranges > MIN_FEATURE_RANGE, ranges, 1.0)
    return lambda rows: (rows - minimums) / scales
