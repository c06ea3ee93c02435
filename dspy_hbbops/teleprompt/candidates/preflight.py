"""The check that the program and the metric can give a score, before proposals are paid for."""

from collections.abc import Sequence

from dspy_hbbops.runtime.dispatcher import JobDispatcher
from dspy_hbbops.runtime.failure_monitor import create_scoring_error
from dspy_hbbops.runtime.failures import UNUSABLE_SCORE
from dspy_hbbops.runtime.job import Job

PREFLIGHT_EVALUATIONS = 8
# If every job of one kind fails, this many exceptions among them indicate a bug.
MIN_PREFLIGHT_ERRORS = 5


def run_preflight_check(
    dispatcher: JobDispatcher, baseline_jobs: Sequence[Job], bootstrap_jobs: Sequence[Job], has_teacher: bool
) -> list[float]:
    """Return the original's scores. Raises ScoringError if the program or the metric only ever raises."""
    all_jobs = [*baseline_jobs, *bootstrap_jobs]
    outcomes = dict(zip((job.key for job in all_jobs), dispatcher.run_jobs(all_jobs), strict=True))

    checks = ((all_jobs, 1), (baseline_jobs, MIN_PREFLIGHT_ERRORS), (bootstrap_jobs, MIN_PREFLIGHT_ERRORS))
    for jobs, min_error_count in checks:
        failures = [failure for job in jobs if (failure := outcomes[job.key].failure)]
        errors = [failure for failure in failures if failure.kind != "answer"]
        if jobs is baseline_jobs and not has_teacher:
            # If the same program works when it is shown demos, an exception may only mean that the original is weak.
            errors = [failure for failure in errors if failure.reason == UNUSABLE_SCORE]
        if len(failures) == len(jobs) and len(errors) >= min_error_count:
            dispatcher.discard_outcomes([job.key for job in jobs])
            raise create_scoring_error(errors[0], len(jobs))
    return [score for job in baseline_jobs if (score := outcomes[job.key].score) is not None]
