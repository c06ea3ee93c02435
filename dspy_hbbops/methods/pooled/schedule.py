"""How the search over a growing pool divides its budget."""

import itertools
import math

# A reflection call costs about as much as ten evaluations, so rewrites add at most 37.5% to a small budget's cost.
REWRITES_PER_CALL = 0.0375
REWRITES_PER_SQRT_CALL = 0.75
MAX_REWRITES = 60
# A generation is only as wide as the budget can compare, so a small budget makes one long lineage. Each generation
# waits for a reflection call, which sets the least wall-clock time of a search.
CALLS_PER_CHILD = 150
MAX_GENERATION_WIDTH = 10
MIN_GENERATIONS = 3
MAX_GENERATIONS = 10
# The demo counts of the first pool, most useful first. Large sets come early because they tend to score higher, and a
# small one lets the model see the trend.
FIRST_DEMO_COUNTS = (16, 4, 8, 32, 16, 8, 32, 16, 2, 4)
MIN_FIRST_DEMO_SETS = 4
MAX_FIRST_DEMO_SETS = 40
MIN_GROWTH_LEVEL = 4


def get_growth_levels(sample_size: int) -> list[int]:
    """Return the example counts at which a growing search reports a candidate's score. They affect no decision."""
    doublings = (MIN_GROWTH_LEVEL * 2**exponent for exponent in itertools.count())
    return list(itertools.takewhile(lambda level: level <= sample_size, doublings)) or [1]


def get_default_max_rewrites(max_calls: int) -> int:
    """Return the number of reflection calls for a budget. It grows slowly, because each rewrite has to be evaluated."""
    count = min(REWRITES_PER_CALL * max_calls, REWRITES_PER_SQRT_CALL * math.sqrt(max_calls), MAX_REWRITES)
    return max(1, round(count))


def get_generation_count(max_calls: int, rewrite_count: int) -> int:
    """Return the number of sequential rounds of rewrites and new demo sets."""
    width = min(max(1, max_calls // CALLS_PER_CHILD), MAX_GENERATION_WIDTH)
    return min(max(MIN_GENERATIONS, round(rewrite_count / width)), MAX_GENERATIONS)


def get_first_demo_counts(max_calls: int) -> list[int]:
    """Return the size of each demo set that a growing search starts with, for one predictor."""
    set_count = min(max(MIN_FIRST_DEMO_SETS, round(math.sqrt(max_calls) / 2)), MAX_FIRST_DEMO_SETS)
    return list(itertools.islice(itertools.cycle(FIRST_DEMO_COUNTS), set_count))
