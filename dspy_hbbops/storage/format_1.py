"""Reading what a format 1 journal implies but does not store."""

from collections import defaultdict

from dspy_hbbops.core.budget import get_baseline_size
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.core.search_state import Choice, StopReason
from dspy_hbbops.storage.metadata import FinishedSearch, Limits, RunMetadata

# In that release, a search that spent its budget left at most this fraction of it.
MAX_UNSPENT_FRACTION = 0.1
# In that release, no search stopped early before two candidates had this many examples.
MIN_EXAMPLES_TO_CONVERGE = 24


def infer_finished_search(
    metadata: RunMetadata, limits: Limits, n_examples: int, may_converge: bool
) -> FinishedSearch | None:
    """Return the end of the search if the journal shows that it ran to completion. Format 1 has no such flag."""
    leader = metadata.leader
    steps = metadata.steps
    if leader is None or not steps or not metadata.journal.calls:
        return None
    examples: defaultdict[Candidate, set[int]] = defaultdict(set)
    keys = list(metadata.journal.calls)
    for key in keys:
        if key.kind is JobKind.EVALUATION:
            examples[key.candidate].add(key.example_index)
    levels: defaultdict[Candidate, int] = defaultdict(int)
    for step in steps:
        levels[step.candidate] = max(levels[step.candidate], step.level)
    # The examples on which that release measured the original and the finalists, whatever their level.
    final_sample = set(range(get_baseline_size(n_examples, limits.max_calls)))

    kinds = [key.kind for key in keys]
    spent_calls = sum(kind.is_budgeted for kind in kinds)
    is_budget_spent = spent_calls >= (1 - MAX_UNSPENT_FRACTION) * limits.max_calls
    reported_calls = max(step.metric_calls for step in steps)
    # An interruption leaves evaluations of a batch that never became a step.
    is_complete = all(
        len(indices) <= levels[candidate]
        or (final_sample <= indices and len(indices) <= levels[candidate] + len(final_sample))
        for candidate, indices in examples.items()
    ) and spent_calls - reported_calls <= 2 * len(final_sample)
    well_measured_count = sum(
        len(indices) >= min(MIN_EXAMPLES_TO_CONVERGE, n_examples) for indices in examples.values()
    )
    has_converged = final_sample <= examples[leader] and well_measured_count >= min(2, len(examples))
    if kinds[-1] is not JobKind.TEST and not (is_complete and (is_budget_spent or (may_converge and has_converged))):
        return None
    return FinishedSearch(
        limits, Choice(leader), StopReason.BUDGET_SPENT if is_budget_spent else StopReason.CONVERGED, []
    )
