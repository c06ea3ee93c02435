"""The order in which the candidates of a fixed pool are first evaluated."""

from collections.abc import Sequence

import numpy as np

from dspy_hbbops.core.candidate import Candidate


def sort_by_coverage(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Order `candidates` so that every prefix uses the choices of each axis about equally often. Ties keep their order.

    A small budget evaluates only a prefix, and a random one can miss an instruction altogether.
    """
    indices = np.array(candidates).T
    shared_choice_counts = np.zeros(len(candidates))
    order = []
    for _ in candidates:
        row = int(shared_choice_counts.argmin())
        order.append(candidates[row])
        shared_choice_counts += (indices == indices[:, row, None]).sum(axis=0)
        shared_choice_counts[row] = np.inf
    return order
