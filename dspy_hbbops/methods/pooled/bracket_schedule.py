"""How the search over a fixed pool divides its budget into rungs."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

MAX_INITIAL_CANDIDATES = 600
# Even two candidates get several rungs, so that a clear lead can end the search early.
MIN_RUNGS = 3
# A constant that depends on the budget has one value up to the first of these, and another from the second on.
SMALL_AND_LARGE_BUDGETS = (60, 360)


def interpolate_by_budget(values: tuple[float, float], max_calls: int) -> float:
    return float(np.interp(max_calls, SMALL_AND_LARGE_BUDGETS, values))


@dataclass(frozen=True)
class BracketSchedule:
    """One successive-halving bracket, whose rungs take equal fractions of the budget."""

    b_min: int
    eta: int

    def get_initial_candidate_count(self, max_calls: int, pool_size: int) -> int:
        count = min(pool_size, MAX_INITIAL_CANDIDATES)
        while count > 2 and count * self.b_min * self._get_rung_count(count) > max_calls:
            count -= 1
        return count

    def get_levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return sorted({min(int(level), n_examples) for level in self._compute_rung_levels(max_calls, pool_size)})

    def get_target_level(self, spent_fraction: float, max_calls: int, pool_size: int) -> int:
        """Return the number of examples that a contender should have once `spent_fraction` of the calls is spent.

        It passes through each rung's level at the end of that rung's share, and rises geometrically between them.
        """
        levels = self._compute_rung_levels(max_calls, pool_size)
        position = min(max(spent_fraction * len(levels) - 1, 0), len(levels) - 1)
        lower_level = levels[math.floor(position)]
        upper_level = levels[math.ceil(position)]
        return math.ceil(lower_level * (upper_level / lower_level) ** (position % 1) - 1e-9)

    def _compute_rung_levels(self, max_calls: int, pool_size: int) -> list[float]:
        initial_count = self.get_initial_candidate_count(max_calls, pool_size)
        rung_count = self._get_rung_count(initial_count)
        first_level = max(self.b_min, max_calls / rung_count / initial_count)
        counts = (max(min(2, pool_size), initial_count / self.eta**rung) for rung in range(rung_count))
        return list(itertools.accumulate(first_level * initial_count / count for count in counts))

    def _get_rung_count(self, initial_count: int) -> int:
        return max(MIN_RUNGS, math.ceil(math.log(initial_count, self.eta) - 1e-9))
