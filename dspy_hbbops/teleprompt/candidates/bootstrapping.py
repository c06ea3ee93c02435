"""Running the teacher on training examples, and selecting the traces that may become demos."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.sampling import trim_demo_set
from dspy_hbbops.teleprompt.candidates.token_limits import TokenLimits
from dspy_hbbops.teleprompt.evaluation import ProgramEvaluator
from dspy_hbbops.teleprompt.example_run import PERFECT_SCORES
from dspy_hbbops.teleprompt.inputs import DEFAULT_DEMO_CAP, CompileInputs

# Without a threshold, a trace passes if its score is within this fraction of the range from the highest.
PASSING_FRACTION = 0.15
# The pass rate of the first batch decides how many more examples are bootstrapped.
FIRST_BATCH_SIZE = 12
TRACES_PER_DEMO = 5


def create_bootstrap_jobs(
    inputs: CompileInputs,
    teacher: ProgramEvaluator,
    banks: Mapping[str, DemoBank],
    limits: Mapping[str, TokenLimits],
    job_count: int,
) -> list[Job]:
    """As in BootstrapFewShot, a teacher without demos gets labeled ones, but never the example that it is run on."""
    rng = np.random.default_rng([inputs.settings.seed, 3])
    demo_count = DEFAULT_DEMO_CAP if inputs.is_demo_count_searched else inputs.max_labeled
    labeled_refs = {
        name: trim_demo_set(bank, bank.draw_demos(0, demo_count, rng), limits[name].demos)
        for name, bank in banks.items()
    }
    jobs = []
    for index in range(job_count):
        binding = []
        for name, (instruction, teacher_demos) in zip(banks, inputs.teacher.original_prompts, strict=True):
            labeled_demos = [banks[name].demos[ref] for ref in labeled_refs[name] if ref.training_index != index]
            binding.append((instruction, teacher_demos or labeled_demos))
        arguments = (binding, inputs.data.get_training_example(index), True)
        jobs.append(Job(JobKey.for_bootstrap(index), teacher.evaluate_example, arguments))
    return jobs


def get_bootstrap_count(max_traces: int, first_batch_pass_count: int) -> int:
    """Return the number of examples that should yield enough traces for varied sets."""
    expected_count = math.ceil(TRACES_PER_DEMO * max_traces * FIRST_BATCH_SIZE / max(1, first_batch_pass_count))
    return max(FIRST_BATCH_SIZE, expected_count)


def select_passing_traces(
    outcomes: Sequence[Outcome], threshold: float | None, baseline_scores: Sequence[float]
) -> dict[int, Any]:
    """Return the encoded traces of the outcomes that scored well, by index."""
    if threshold is None:
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        threshold = _infer_threshold(scores, baseline_scores)
    return {
        index: outcome.detail["demos"]
        for index, outcome in enumerate(outcomes)
        if outcome.score is not None and outcome.score >= (1 if outcome.detail["verdict"] else threshold)
    }


def _infer_threshold(scores: Sequence[float], baseline_scores: Sequence[float]) -> float:
    min_score = min(scores, default=0.0)
    max_score = max(scores, default=0.0)
    if min_score < max_score:
        return max_score - PASSING_FRACTION * (max_score - min_score)
    # All traces scored alike, so only the original's scores can show whether that score is good.
    is_highest = max_score >= max(baseline_scores, default=max_score)
    is_good = max_score in PERFECT_SCORES or max_score > min(baseline_scores, default=max_score)
    return max_score if is_highest and is_good else math.inf
