"""Scoring finished prompts on the test set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import dspy

from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.storage.fingerprint import compute_state_digest
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.program_template import Binding


class HeldOutOutcomes(NamedTuple):
    """The test examples on which every prompt was scored, and the outcomes on them by the prompt's name."""

    examples: list[dspy.Example]
    outcomes: dict[str, list[Outcome]]


def index_test_examples(testset: Sequence[dspy.Example]) -> dict[str, dspy.Example]:
    """Key each example by its content, so that a resumed run may be given another test set."""
    occurrence_counts: Counter[str] = Counter()
    examples = {}
    for example in testset:
        digest = compute_state_digest(example)[-16:]
        occurrence_counts[digest] += 1
        examples[f"{digest}-{occurrence_counts[digest]}"] = example
    return examples


def run_test_set(
    dispatcher: JobDispatcher,
    evaluator: ProgramEvaluator,
    bindings: Mapping[str, Binding],
    testset: Sequence[dspy.Example],
) -> HeldOutOutcomes:
    """Score each prompt on each example. If `max_cost` or `max_seconds` ends this, a random sample is scored."""
    dispatcher.end_search()
    examples = index_test_examples(testset)
    # The order of the digests is random, so adjacent bad rows are not taken for an outage.
    jobs = [
        Job(JobKey(JobKind.TEST, name, item), evaluator.evaluate_with_prediction, (binding, examples[item]))
        for item in sorted(examples)
        for name, binding in bindings.items()
    ]
    with suppress(SearchStopped):
        dispatcher.run_jobs(jobs)
    dispatcher.check_last_calls()
    calls = dispatcher.journal.calls
    items = [item for item in examples if all(JobKey(JobKind.TEST, name, item) in calls for name in bindings)]
    outcomes = {name: [calls[JobKey(JobKind.TEST, name, item)] for item in items] for name in bindings}
    return HeldOutOutcomes([examples[item] for item in items], outcomes)
