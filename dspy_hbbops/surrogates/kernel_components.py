"""The similarities between candidates. `ScoreModel` learns one weight for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.candidate import AxisKind, Candidate
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.surrogates.demo_overlap import compute_demo_overlap
from dspy_hbbops.surrogates.encoders import Encoder

# Whether a prompt has demos, and how many, tends to matter more than which ones it has.
DEMO_COUNT_PRIOR_WEIGHT = 6.0
MAX_LENGTHSCALE_VECTORS = 500


@dataclass(frozen=True)
class KernelComponent:
    """A correlation between candidates.

    Attributes:
        axis_index: The only axis that it depends on, or None if it is 1 for equal candidates and 0 otherwise.
        table: The correlation between the choices on that axis. None is the identity.
        is_in_noise: Whether candidates that are similar in this way also tend to solve the same examples.
        prior_weight: Its expected variance, relative to the other components.
        is_demo_overlap: Whether `table` is the cosine similarity of the sets' demos.
        outlier_fraction: The prior probability that a choice is its axis's outlier, which widens the variance.
    """

    axis_index: int | None
    table: np.ndarray | None = None
    is_in_noise: bool = True
    prior_weight: float = 1.0
    is_demo_overlap: bool = False
    outlier_fraction: float = 0.0

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the correlations [L, R] between candidates given as indices [L, axes] and [R, axes]."""
        if self.axis_index is None:
            is_equal = [np.equal.outer(rows, columns) for rows, columns in zip(left.T, right.T, strict=True)]
            return np.logical_and.reduce(is_equal)
        rows = left[:, self.axis_index]
        columns = right[:, self.axis_index]
        if self.table is None:
            return np.equal.outer(rows, columns)
        return self.table.take(rows, axis=0).take(columns, axis=1)


def to_index_array(candidates: Sequence[Candidate]) -> np.ndarray:
    return np.array(candidates)


def build_kernel_components(space: SearchSpace, encoder: Encoder | None) -> list[KernelComponent]:
    """For each predictor: same instruction, same demo set, shared demos and demo count; with an encoder, meaning."""
    varying_axes = [axis for axis, size in zip(space.axes, space.shape, strict=True) if size > 1]
    demo_axes = [axis for axis in varying_axes if axis.kind is AxisKind.DEMO_SET]
    components = [
        KernelComponent(axis.axis_index, outlier_fraction=1 / space.shape[axis.axis_index]) for axis in varying_axes
    ]
    for axis in demo_axes:
        overlap = compute_demo_overlap(space.predictors[axis.predictor_index].demo_texts)
        components.append(KernelComponent(axis.axis_index, overlap, is_demo_overlap=True))
    for axis in demo_axes:
        demo_counts = np.array([len(demos) for demos in space.predictors[axis.predictor_index].demo_sets])
        components += [
            KernelComponent(axis.axis_index, table, is_in_noise=False, prior_weight=DEMO_COUNT_PRIOR_WEIGHT)
            for table in compute_demo_count_kernels(demo_counts)
        ]
    if encoder is not None:
        from dspy_hbbops.surrogates.features import embed_axes  # It imports torch.

        embeddings = embed_axes(space, encoder)
        for axis in varying_axes:
            table = compute_embedding_kernel(embeddings[axis.axis_index])
            components.append(KernelComponent(axis.axis_index, table, is_in_noise=False))
    return components


def compute_demo_count_kernels(demo_counts: np.ndarray) -> list[np.ndarray]:
    """Return a kernel for having demos and one for a similar number of them, each only if the sets differ in it."""
    kernels = []
    has_demos = demo_counts > 0
    if has_demos.any() and not has_demos.all():
        kernels.append(np.equal.outer(has_demos, has_demos))
    if len(np.unique(demo_counts[has_demos])) > 1:
        log_counts = np.log1p(demo_counts)
        kernels.append(np.exp(-(np.subtract.outer(log_counts, log_counts) ** 2) / 2))
    return kernels


def compute_embedding_kernel(vectors: np.ndarray) -> np.ndarray:
    """Return a Matérn 5/2 kernel whose lengthscale is the mean distance between `vectors`."""
    from scipy.spatial.distance import pdist
    from sklearn.gaussian_process.kernels import Matern

    return Matern(max(pdist(vectors[:MAX_LENGTHSCALE_VECTORS]).mean(), 1e-6), nu=2.5)(vectors)
