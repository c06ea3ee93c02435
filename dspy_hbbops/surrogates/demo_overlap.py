"""Which demos the demo sets have in common."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

# An empty set holds this placeholder, so that it resembles only other empty sets.
EMPTY_SET_TEXT = ""


def build_demo_membership(demo_sets: Sequence[Sequence[str]]) -> tuple[list[str], scipy.sparse.csr_array]:
    """Return the distinct demo texts, and a membership matrix [sets, texts] whose rows have unit length."""
    text_indices: dict[str, int] = {}
    members = [
        [text_indices.setdefault(text, len(text_indices)) for text in dict.fromkeys(texts or [EMPTY_SET_TEXT])]
        for texts in demo_sets
    ]
    sizes = np.array([len(member) for member in members])
    row_starts = np.concatenate([[0], sizes.cumsum()])
    membership = scipy.sparse.csr_array((np.repeat(sizes**-0.5, sizes), np.concatenate(members), row_starts))
    return list(text_indices), membership


def compute_demo_overlap(demo_sets: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the cosine similarity [sets, sets] of the sets' demos."""
    _, membership = build_demo_membership(demo_sets)
    return (membership @ membership.T).toarray()
