"""The prior of `CensoredScoreModel` over a pool that grows: instruction lineage, demo count and shared demos.

Values are in units of the noise deviation. Near 50% accuracy, 0.025 is one point. Each component is the mean of one
table for each predictor, so the number of weights does not depend on the program.

Symbols and shapes:
    M       the number of candidates
    A       the number of choices on one axis that those candidates use
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.candidate import Axis, AxisKind, Candidate
from dspy_hbbops.core.space import SearchSpace
from dspy_hbbops.surrogates.censored_model import KernelMatrices
from dspy_hbbops.surrogates.demo_overlap import compute_demo_overlap

# Prior deviations of quality. They are starting points, and the model fits them to each task.
SIGNAL_DEVIATIONS = {
    "constant": 1.0,
    "lineage": 0.15,
    "same_ancestor": 0.2,
    "rewrite_trend": 0.3,
    "has_demos": 0.14,
    "demo_count_trend": 0.12,
    "similar_demo_count": 0.06,
    "shared_demos": 0.055,
    "same_demo_set": 0.045,
    "same_candidate": 0.03,
}
# Prior fractions of the noise variance. In GEPA's public logs, unrelated prompts correlate 0.5 over examples.
NOISE_FRACTIONS = {"constant": 0.5, "lineage": 0.25, "shared_demos": 0.1, "same_demo_set": 0.05, "same_candidate": 0.1}
# The correlation between two instructions falls by this factor for each rewrite that separates them.
LINEAGE_CORRELATION = 0.63
# Successive rewrites have diminishing returns: this depth has half of the trend's limit.
HALF_TREND_DEPTH = 2
# Prior means at the limits of `has_demos` and `rewrite_trend`. On real tasks both help more often than not.
EXPECTED_DEMO_GAIN = 0.22
EXPECTED_REWRITE_GAIN = 0.11
# A warm start knows which axes paid off. Their prior mean is multiplied by the first factor, and the others' by the
# second. The earlier winner's instruction stands for a lineage of this depth.
EARLIER_GAIN_FACTORS = (2.0, 0.5)
EARLIER_WINNER_DEPTH = 4
# `demo_count_trend` is 1 at this count, and `similar_demo_count` has this lengthscale in doublings.
REFERENCE_DEMO_COUNT = 32
DEMO_COUNT_LENGTHSCALE = 2.5


def get_signal_prior() -> np.ndarray:
    return np.array(list(SIGNAL_DEVIATIONS.values())) ** 2


def get_noise_prior() -> np.ndarray:
    return np.array(list(NOISE_FRACTIONS.values()))


@dataclass(frozen=True)
class AxisTables:
    """The prior mean [A] and the components [A, A] of one axis. `rows` maps a choice index to its row."""

    rows: dict[int, int]
    prior_mean: np.ndarray
    components: dict[str, np.ndarray]


class LineageKernel:
    """Caches the tables of the choices in use, which stay valid because the space is append-only."""

    def __init__(self, space: SearchSpace, earlier_winner: Candidate | None = None) -> None:
        self._space = space
        self._earlier_winner = earlier_winner
        self._tables: dict[Axis, AxisTables] = {}

    def compute_matrices(self, candidates: Sequence[Candidate], headroom: float = 1.0) -> KernelMatrices:
        """Return the prior over `candidates`. `headroom` multiplies its mean."""
        count = len(candidates)
        signal_components = np.zeros((len(SIGNAL_DEVIATIONS), count, count))
        components = dict(zip(SIGNAL_DEVIATIONS, signal_components, strict=True))
        prior_mean = np.zeros(count)
        for axis in self._space.axes:
            choice_indices = [candidate[axis.axis_index] for candidate in candidates]
            tables = self._get_tables(axis, set(choice_indices))
            rows = np.array([tables.rows[index] for index in choice_indices])
            pairs = rows[:, None] * len(tables.rows) + rows
            prior_mean += self._get_gain_factor(axis) * tables.prior_mean[rows]
            for name, table in tables.components.items():
                components[name] += table.take(pairs)
        predictor_count = len(self._space.predictors)
        signal_components /= predictor_count
        components["constant"] += 1
        components["same_candidate"] += np.eye(count)
        noise_components = np.stack([components[name] for name in NOISE_FRACTIONS])
        instruction_axes = [axis.axis_index for axis in self._space.axes if axis.kind is AxisKind.INSTRUCTION]
        instruction_ids = np.array(candidates)[:, instruction_axes] * predictor_count + np.arange(predictor_count)
        prior_mean *= headroom / predictor_count
        return KernelMatrices(prior_mean, signal_components, noise_components, instruction_ids)

    def _get_tables(self, axis: Axis, choice_indices: set[int]) -> AxisTables:
        if axis not in self._tables or not choice_indices <= self._tables[axis].rows.keys():
            rows = {index: row for row, index in enumerate(sorted(choice_indices))}
            if axis.kind is AxisKind.DEMO_SET:
                self._tables[axis] = _build_demo_set_tables(self._space, axis, rows)
            else:
                self._tables[axis] = _build_instruction_tables(self._space, axis, rows, self._get_earlier_choice(axis))
        return self._tables[axis]

    def _get_earlier_choice(self, axis: Axis) -> int | None:
        """Return the earlier winner's choice, unless it is the original's."""
        winner = self._earlier_winner
        original = self._space.original
        if winner is None or original is None or winner[axis.axis_index] == original[axis.axis_index]:
            return None
        return winner[axis.axis_index]

    def _get_gain_factor(self, axis: Axis) -> float:
        if self._earlier_winner is None:
            return 1.0
        changed_factor, unchanged_factor = EARLIER_GAIN_FACTORS
        return unchanged_factor if self._get_earlier_choice(axis) is None else changed_factor


def _build_instruction_tables(
    space: SearchSpace, axis: Axis, rows: dict[int, int], earlier_index: int | None
) -> AxisTables:
    """An instruction without a parent, such as one that the user provided, counts as a child of the original."""
    root_index = 0 if space.original is None else space.original[axis.axis_index]
    lineages = [_list_lineage(space, axis, index) for index in rows]
    paths = [set(lineage) - {root_index} for lineage in lineages]
    distances = np.array([[len(path ^ other) for other in paths] for path in paths])
    depths = np.array([len(lineage) - 1 for lineage in lineages])
    depths[[lineage[-1] == earlier_index for lineage in lineages]] += EARLIER_WINNER_DEPTH
    trend = depths / (depths + HALF_TREND_DEPTH)
    # Instructions that were written independently can differ more than a rewrite does from its parent.
    ancestors = np.array([root_index if lineage[-1] == earlier_index else lineage[-1] for lineage in lineages])
    components = {
        "lineage": LINEAGE_CORRELATION**distances,
        "same_ancestor": (ancestors[:, None] == ancestors).astype(float),
        "rewrite_trend": np.outer(trend, trend),
    }
    return AxisTables(rows, EXPECTED_REWRITE_GAIN * trend, components)


def _build_demo_set_tables(space: SearchSpace, axis: Axis, rows: dict[int, int]) -> AxisTables:
    demo_sets = [space.predictors[axis.predictor_index].demo_sets[index] for index in rows]
    demo_counts = np.array([len(demos) for demos in demo_sets])
    has_demos = demo_counts / (demo_counts + 1)
    doublings = np.log2(1 + demo_counts)
    trend = doublings / np.log2(1 + REFERENCE_DEMO_COUNT)
    components = {
        "has_demos": np.outer(has_demos, has_demos),
        "demo_count_trend": np.outer(trend, trend),
        "similar_demo_count": np.exp(-np.abs(doublings[:, None] - doublings) / DEMO_COUNT_LENGTHSCALE),
        "shared_demos": compute_demo_overlap([[demo.text for demo in demos] for demos in demo_sets]),
        "same_demo_set": np.eye(len(rows)),
    }
    return AxisTables(rows, EXPECTED_DEMO_GAIN * has_demos, components)


def _list_lineage(space: SearchSpace, axis: Axis, instruction_index: int) -> list[int]:
    """Return the index of the instruction, then those of its ancestors."""
    lineage = [instruction_index]
    while (parent := space.get_origin(axis, lineage[-1]).parent) is not None:
        lineage.append(parent[axis.axis_index])
    return lineage
