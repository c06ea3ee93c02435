"""Refusing a resume after a change that the run identity does not cover has altered the scores.

A probe runs a stored evaluation again, twice if any score differs. If nothing has changed, the stored score and the
two new ones are exchangeable, however noisy the LM is, so the stored one is the outlier a third of the time.
"""

import heapq
import logging
import math
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from dspy_hbbops.core.budget import MAX_METRIC_CALLS
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import JournalError, ResumeError
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import NO_USAGE, Outcome
from dspy_hbbops.runtime.attempt import get_current_attempt
from dspy_hbbops.runtime.dispatcher import JobDispatcher, SearchStopped
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.runtime.service_health import CONTROL_JOB_COUNT
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from dspy_hbbops.storage.state_fingerprint import compute_state_fingerprint

logger = logging.getLogger(__name__)

PROBES_PER_ROUND = 8
MAX_PROBES = 32
# A p-value below the first refuses the resume. One above the second ends the probes.
REFUSAL_P_VALUE = 0.005
ACCEPTANCE_P_VALUE = 0.4
MAX_STORED_FINGERPRINTS = 8


class StaleScoreCheck:
    """`roots` are the objects that compute a score, such as the program, the metric, the LMs and the adapter."""

    def __init__(self, dispatcher: JobDispatcher, roots: Sequence[Any]) -> None:
        self._dispatcher = dispatcher
        self._roots = roots
        self._metadata = RunMetadata(dispatcher.journal)
        self._initial_call_count = len(dispatcher.journal.calls)
        self._fingerprint = None
        self._is_verified = True
        if dispatcher.journal.directory is None:
            return
        self._fingerprint = compute_state_fingerprint(roots)
        stored_fingerprints = self._metadata.fingerprints
        if not dispatcher.journal.calls:
            self._metadata.fingerprints = [] if self._fingerprint is None else [self._fingerprint]
        elif stored_fingerprints is not None:  # A format 1 journal has none, and reopens without paying.
            self._is_verified = self._fingerprint in stored_fingerprints

    def verify_scores(self, create_job: Callable[[JobKey, Candidate, int], Job], pool_shape: Sequence[int]) -> None:
        """Probe the stored evaluations within `pool_shape`, unless the fingerprint or earlier probes vouch for them.

        A few stored evaluations also become the dispatcher's first control jobs.

        Raises:
            ResumeError: The stored scores differ from new ones by more than chance.
        """
        calls = self._dispatcher.journal.calls.copy()
        keys = [key for key, outcome in calls.items() if key.kind is JobKind.EVALUATION and outcome.failure is None]
        if not self._is_verified:
            keys.sort()  # The order of arrival depends on timing.
            random.Random(0).shuffle(keys)
        keys = [key for key in keys if all(map(operator.lt, key.candidate, pool_shape))]
        # The best scores are the least likely to hide an error that the program caught.
        control_keys = heapq.nlargest(CONTROL_JOB_COUNT, keys, key=lambda key: _get_score(calls[key]))
        control_jobs = [create_job(key, key.candidate, key.example_index) for key in control_keys]
        for job in control_jobs:
            self._dispatcher.add_control_job(job)
        if self._is_verified or not keys:
            return
        try:
            probe_jobs = [create_job(key, key.candidate, key.example_index) for key in keys[:MAX_PROBES]]
            self._run_probes(probe_jobs, control_jobs)
        except SearchStopped as stop:
            logger.warning("The check that the stored scores are still valid was %s.", stop.reason)
            return
        self._is_verified = True
        self._store_fingerprint(self._fingerprint)

    def store_final_fingerprint(self) -> None:
        """The run has changed the code's logs and counters, and a resume in this process will see them so."""
        journal = self._dispatcher.journal
        has_new_calls = len(journal.calls) > self._initial_call_count
        if journal.directory is None or not self._is_verified:
            return
        if has_new_calls or self._metadata.fingerprints is not None:
            self._store_fingerprint(self._fingerprint)
            self._store_fingerprint(self._fingerprint and compute_state_fingerprint(self._roots))

    def _store_fingerprint(self, fingerprint: str | None) -> None:
        fingerprints = self._metadata.fingerprints or []
        if fingerprint is not None and fingerprint not in fingerprints:
            # The first one is what a new process starts with.
            fingerprints = [*fingerprints[:1], *fingerprints[1:][2 - MAX_STORED_FINGERPRINTS :], fingerprint]
        self._metadata.fingerprints = fingerprints

    def _run_probes(self, jobs: list[Job], control_jobs: list[Job]) -> None:
        calls = self._dispatcher.journal.calls
        triples: list[tuple[float, float, float]] = []
        with self._open_probe_dispatcher(control_jobs) as dispatcher:
            for start in range(0, len(jobs), PROBES_PER_ROUND):
                round_jobs = jobs[start : start + PROBES_PER_ROUND]
                stored_scores = [_get_score(calls[job.key]) for job in round_jobs]
                first_scores = _repeat_jobs(dispatcher, round_jobs, bypasses_cache=False)
                if not triples and all(map(_is_same_score, stored_scores, first_scores)):
                    return
                second_scores = _repeat_jobs(dispatcher, round_jobs, bypasses_cache=True)
                triples += zip(stored_scores, first_scores, second_scores, strict=True)
                p_value = compute_change_p_value(triples)
                if p_value < REFUSAL_P_VALUE:
                    raise self._create_refusal(triples)
                if p_value > ACCEPTANCE_P_VALUE:
                    return

    @contextmanager
    def _open_probe_dispatcher(self, control_jobs: list[Job]) -> Iterator[JobDispatcher]:
        """Probes are retried like any call and count toward max_cost, but are not journaled."""
        main_dispatcher = self._dispatcher
        if reason := main_dispatcher.budget.get_exceeded_limit():
            raise SearchStopped(reason)
        remaining_cost = main_dispatcher.limits.get_remaining_cost()
        max_cost = remaining_cost if math.isfinite(remaining_cost) else None
        budget = replace(main_dispatcher.budget, max_calls=MAX_METRIC_CALLS, max_cost=max_cost, calls=0, usage=NO_USAGE)
        journal = Journal(None)
        try:
            with JobDispatcher(budget, journal, main_dispatcher.concurrency) as dispatcher:
                for job in control_jobs:
                    journal.add_call(job.key, Outcome(score=0.0))
                    dispatcher.add_control_job(job)
                yield dispatcher
        finally:
            main_dispatcher.add_failed_usage(budget.usage)

    def _create_refusal(self, triples: Sequence[tuple[float, float, float]]) -> ResumeError:
        changed_count = sum(not _is_same_score(stored, first) for stored, first, _ in triples)
        return ResumeError(
            f"The run in {self._dispatcher.journal.directory} cannot be resumed, because its scores are stale: "
            f"{changed_count} of {len(triples)} stored evaluations now score differently, and a second run agrees. "
            "Code, data or a model that the program or the metric uses has changed. "
            "Restore it, or choose another run_dir."
        )


@contextmanager
def track_fingerprint(dispatcher: JobDispatcher, roots: Sequence[Any]) -> Iterator[StaleScoreCheck]:
    """Store the fingerprint of `roots` before and after the block, in which `verify_scores` must be called."""
    check = StaleScoreCheck(dispatcher, roots)
    try:
        yield check
    finally:
        with suppress(JournalError):
            check.store_final_fingerprint()


def compute_change_p_value(triples: Sequence[tuple[float, float, float]]) -> float:
    """Return the probability that chance makes the stored score, the first of each triple, the outlier this often."""
    stored_outlier_count = 0
    outlier_count = 0
    for triple in triples:
        low, middle, high = sorted(triple)
        lower_gap = 0.0 if _is_same_score(low, middle) else middle - low
        upper_gap = 0.0 if _is_same_score(middle, high) else high - middle
        if lower_gap != upper_gap:
            outlier_count += 1
            if triple[0] == (low if lower_gap > upper_gap else high):
                stored_outlier_count += 1
    counts = range(stored_outlier_count, outlier_count + 1)
    return sum(math.comb(outlier_count, count) * 2 ** (outlier_count - count) for count in counts) / 3**outlier_count


def _repeat_jobs(dispatcher: JobDispatcher, jobs: Sequence[Job], bypasses_cache: bool) -> list[float]:
    probes = [
        Job(job.key._replace(item=f"{job.key.item}-{bypasses_cache}"), _run_probe, (job, bypasses_cache))
        for job in jobs
    ]
    return list(map(_get_score, dispatcher.run_jobs(probes)))


def _run_probe(job: Job, bypasses_cache: bool) -> Outcome:
    get_current_attempt().bypasses_cache |= bypasses_cache
    return job.function(*job.arguments)


def _get_score(outcome: Outcome) -> float:
    return -math.inf if outcome.score is None else outcome.score


def _is_same_score(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)
