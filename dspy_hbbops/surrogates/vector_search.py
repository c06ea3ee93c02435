"""Nearest-neighbor search by inner product.

Shapes:
    vectors: [rows, dimension]
    query: [dimension]
    codes: [SIGN_BITS / 64, rows], the packed signs of random projections
"""

import numpy as np

# An exact scan of this many float32 values takes about 5 ms. A larger matrix is scanned by its sign codes first.
MAX_EXACT_VALUES = 12_000_000
SIGN_BITS = 1024
SHORTLIST_SIZE = 3_000
BATCH_ROWS = 4_096


class VectorSearch:
    """Exact up to MAX_EXACT_VALUES. Above that, it ranks the rows with the smallest Hamming distance (SimHash)."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self._codes: np.ndarray | None = None
        if vectors.size > MAX_EXACT_VALUES:
            self._center = vectors.mean(axis=0)
            self._projection = np.random.default_rng(0).standard_normal((vectors.shape[1], SIGN_BITS), np.float32)
            batches = (vectors[start : start + BATCH_ROWS] for start in range(0, len(vectors), BATCH_ROWS))
            self._codes = np.concatenate(list(map(self._compute_codes, batches))).T.copy()

    def find_nearest(self, query: np.ndarray, count: int, row_count: int) -> list[int]:
        """Return up to `count` of the first `row_count` rows, nearest first. Ties go to the lower row."""
        if self._codes is None:
            rows = np.arange(row_count)
            similarities = self.vectors[:row_count] @ query
        else:
            distances = np.zeros(row_count, np.int32)
            for words, query_word in zip(self._codes, self._compute_codes(query), strict=True):
                distances += np.bitwise_count(words[:row_count] ^ query_word)
            rows = _find_smallest(distances, SHORTLIST_SIZE)
            similarities = self.vectors[rows] @ query
        return rows[_find_smallest(-similarities, count)].tolist()

    def _compute_codes(self, vectors: np.ndarray) -> np.ndarray:
        return np.packbits((vectors - self._center) @ self._projection > 0, axis=-1).view(np.uint64)


def _find_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` smallest values in order. Unlike `argpartition`, this breaks ties by index."""
    last_rank = min(count, len(values)) - 1
    indices = np.flatnonzero(values <= np.partition(values, last_rank)[last_rank])
    return indices[np.argsort(values[indices], kind="stable")[:count]]
