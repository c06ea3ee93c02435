"""The calls that an existing run has left to pay."""

from collections import Counter
from typing import NamedTuple

from dspy_hbbops.core.candidate import format_candidate_label
from dspy_hbbops.core.job_key import JobKind
from dspy_hbbops.runtime.resume_policy import find_finished_search
from dspy_hbbops.runtime.run_identity import check_stored_identity
from dspy_hbbops.storage.metadata import Limits
from dspy_hbbops.teleprompt.held_out import index_test_examples
from dspy_hbbops.teleprompt.identity import get_compile_identity
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.stored_run import read_stored_run


class CallCounts(NamedTuple):
    """`metric` includes `bootstrap`."""

    metric: int
    bootstrap: int
    proposal: int
    reflection: int
    test: int


def subtract_paid_calls(calls: CallCounts, inputs: CompileInputs) -> tuple[CallCounts, int]:
    """Return what is left of `calls`, and the metric calls already paid. Raises ResumeError as `compile` would."""
    stored_run = read_stored_run(inputs.settings.run_dir)
    if stored_run is None or not stored_run.journal.calls:
        return calls, 0
    check_stored_identity(stored_run, get_compile_identity(inputs), inputs.method)
    keys = stored_run.journal.calls
    paid_counts = Counter(key.kind for key in keys)
    paid_metric_calls = sum(count for kind, count in paid_counts.items() if kind.is_budgeted)

    tested_examples = index_test_examples(inputs.data.datasets.testset)
    paid_tests = Counter(key.subject for key in keys if key.kind is JobKind.TEST and key.item in tested_examples)
    original_label = "_".join("i0-d0" for _ in inputs.predictor_names)
    finished_search = find_finished_search(stored_run, inputs.method, inputs.n_examples)
    if finished_search is not None and finished_search.choice and _has_limits(inputs, finished_search.limits):
        labels = {original_label, format_candidate_label(finished_search.choice.candidate)}
        test_calls = sum(len(tested_examples) - paid_tests[label] for label in labels)
        return CallCounts(metric=0, bootstrap=0, proposal=0, reflection=0, test=test_calls), paid_metric_calls

    has_pool = stored_run.pool is not None
    remaining_calls = CallCounts(
        metric=max(0, calls.metric - paid_metric_calls),
        bootstrap=0 if has_pool else max(0, calls.bootstrap - paid_counts[JobKind.BOOTSTRAP]),
        proposal=0 if has_pool else max(0, calls.proposal - paid_counts[JobKind.PROPOSAL]),
        reflection=max(0, calls.reflection - paid_counts[JobKind.REWRITE]),
        test=calls.test - paid_tests[original_label],
    )
    return remaining_calls, paid_metric_calls


def _has_limits(inputs: CompileInputs, limits: Limits) -> bool:
    settings = inputs.settings
    if (limits.max_cost, limits.max_seconds) != (settings.max_cost, settings.max_seconds):
        return False
    # Under max_cost a compile sizes its calls by a measured price, which a plan does not know.
    return limits.max_calls == inputs.max_calls or settings.max_cost is not None
