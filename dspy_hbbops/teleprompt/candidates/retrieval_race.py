"""Choosing the number of retrieved demos, and deciding whether retrieval beats fixed demos. It does no I/O."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dspy_hbbops.core.statistics import PairedComparison

# In the order in which they are tried as the budget grows.
DEMO_COUNTS = (8, 4, 16, 32)
# The calls that pay for each count in the race. The fourth count doubles the prompt, so it needs a large budget.
MIN_CALLS_BY_COUNT_TOTAL = {2: 30, 3: 60, 4: 240}
# The gain, as a fraction of the range of the scores, that justifies a prompt with twice the demos.
MARGIN_FRACTION = 0.01
MIN_FUTILITY_EXAMPLES = 10

# Scores each demo count on that many examples of the validation prefix, against the winner with fixed demos.
CompareCounts = Callable[[Sequence[int], int], list[PairedComparison]]


class RaceSettings(NamedTuple):
    """The limits of the race.

    Attributes:
        max_examples: The length of the validation prefix on which the winner has scores.
        span: The range of the scores.
        needs_significance: Whether retrieval counts as better only if its whole interval is above zero.
    """

    max_demo_count: int
    max_calls: int
    max_examples: int
    span: float
    needs_significance: bool


def race_demo_counts(compare_counts: CompareCounts, settings: RaceSettings) -> tuple[int, PairedComparison]:
    """Compare the counts on a short prefix, then extend the best while it can still win. Return it and its result."""
    demo_counts = select_demo_counts(settings.max_demo_count, settings.max_calls)
    loser_count = len(demo_counts) - 1
    # Half of the calls choose the count, or more if the best count cannot use the rest.
    spare_examples = (settings.max_calls - settings.max_examples) // loser_count if loser_count else 0
    example_count = min(settings.max_examples, max(1, settings.max_calls // (2 * len(demo_counts)), spare_examples))
    if not loser_count:
        example_count = min(example_count, 2 * MIN_FUTILITY_EXAMPLES)
    final_count = min(settings.max_examples, settings.max_calls - loser_count * example_count)

    comparisons = dict(zip(demo_counts, compare_counts(demo_counts, example_count), strict=True))
    margin = MARGIN_FRACTION * settings.span
    best_count = max(demo_counts, key=lambda count: comparisons[count].winner - margin * math.log2(count))
    comparison = comparisons[best_count]
    while example_count < final_count and not _is_futile(comparison, final_count, settings):
        example_count = min(final_count, 2 * example_count)
        [comparison] = compare_counts([best_count], example_count)
    return best_count, comparison


def select_demo_counts(max_demo_count: int, max_calls: int) -> list[int]:
    affordable_total = max(
        (total for total, calls in MIN_CALLS_BY_COUNT_TOTAL.items() if calls <= max_calls), default=1
    )
    capped_counts = dict.fromkeys(min(count, max_demo_count) for count in DEMO_COUNTS)
    return list(capped_counts)[:affordable_total]


def is_retrieval_better(comparison: PairedComparison, settings: RaceSettings, is_against_original: bool) -> bool:
    """The winner was selected on these examples, which inflates its score, so a small gain over it is enough.

    The original has no such bias, and is replaced only for a gain of one standard error.
    """
    difference = comparison.difference
    if difference.mean < MARGIN_FRACTION * settings.span:
        return False
    if settings.needs_significance:
        return difference.low > 0
    return not is_against_original or difference.mean > _get_standard_error(comparison)


def _is_futile(comparison: PairedComparison, final_count: int, settings: RaceSettings) -> bool:
    """Return whether the remaining examples are unlikely to make the gain large enough."""
    if comparison.examples < MIN_FUTILITY_EXAMPLES:
        return False
    standard_error = _get_standard_error(comparison)
    required_gain = MARGIN_FRACTION * settings.span
    if settings.needs_significance:
        if comparison.difference.mean <= 0:
            return True
        final_standard_error = standard_error * math.sqrt(comparison.examples / final_count)
        required_gain = max(required_gain, 2 * final_standard_error)
    return comparison.difference.mean + standard_error < required_gain


def _get_standard_error(comparison: PairedComparison) -> float:
    return (comparison.difference.high - comparison.difference.low) / 4
