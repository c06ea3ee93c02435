"""What the failures confirmed so far predict about the next one, which keeps confirmation calls few."""

import math
import time
from collections import Counter

from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.runtime.symptom import Symptom, SymptomKind, get_message_signature

# After this many confirmations, an error is a known way in which candidates fail.
MIN_CONFIRMATIONS = 3
# The failed retries that confirm the first error with a signature, and those that confirm later ones.
RETRY_COUNTS = {
    SymptomKind.TRANSIENT_ERROR: (5, 3),
    SymptomKind.CALL_TIMEOUT: (1, 1),
    SymptomKind.REQUEST_ERROR: (3, 2),
    SymptomKind.EMPTY_REPLY: (3, 2),
}
DEFAULT_RETRY_COUNTS = (2, 1)
MAX_RETRY_COUNT = 12
# The tolerated probability that a flaky service fails one job on every retry.
FALSE_CONFIRMATION_PROBABILITY = 1e-5
MIN_STREAK_LENGTH = 5
MAX_STREAK_LENGTH = 40
# A streak of failures that is less probable than this, at the candidates' failure rate, suggests an outage.
STREAK_PROBABILITY = 1e-3
MIN_RESERVED_CALLS = 12
RESERVED_CALLS_PER_FAILURE = 4
MAX_RESERVED_FRACTION = 0.03


def get_confirmation_reserve(failure_count: int, max_calls: int) -> int:
    """Return the metric calls to withhold from a method that has seen `failure_count` failures of the metric.

    The number of retries and control calls depends on timing, so a search sets aside this bound instead. Most of
    them are spent on the first few failures, which may all be in flight when the method sees the first.
    """
    if not failure_count:
        return 0
    max_reserve = min(MIN_RESERVED_CALLS + math.ceil(MAX_RESERVED_FRACTION * max_calls), max_calls // 4)
    return min(MIN_RESERVED_CALLS + RESERVED_CALLS_PER_FAILURE * (failure_count - 1), max_reserve)


class FailureStatistics:
    """Counts errors by signature. A confirmed error recurred on retry; a recovered one did not."""

    def __init__(self) -> None:
        self._success_count = 0
        self._failure_count = 0
        self._working_prompts: set[tuple[JobKind, str]] = set()
        self._working_examples: set[tuple[JobKind, str]] = set()
        self._example_failures: set[tuple[tuple[JobKind, str], str]] = set()
        self._prompt_failure_counts: Counter[tuple[tuple[JobKind, str], str]] = Counter()
        self._confirmation_counts: Counter[str] = Counter()
        self._recovery_counts: Counter[str] = Counter()
        self._service_recovery_count = 0
        self._random_failure_times: dict[str, float] = {}

    def add_stored_outcome(self, key: JobKey, outcome: Outcome) -> None:
        """A journal holds only confirmed failures."""
        if (failure := outcome.failure) is None:
            self.add_success(key)
            return
        is_unparsable = failure.reason == "AdapterParseError"
        signature = SymptomKind.UNPARSABLE_REPLY.name if is_unparsable else get_message_signature(failure.message)
        self.add_failure(key, signature)
        self.add_confirmation(signature)

    def add_success(self, key: JobKey) -> None:
        self._success_count += 1
        self._working_prompts.add(key.prompt_id)
        self._working_examples.add(key.example_id)

    def add_failure(self, key: JobKey, signature: str) -> None:
        self._failure_count += 1
        self._example_failures.add((key.example_id, signature))
        self._prompt_failure_counts[key.prompt_id, signature] += 1

    def add_confirmation(self, signature: str) -> None:
        self._confirmation_counts[signature] += 1

    def add_random_failure(self, signature: str, start_time: float) -> None:
        """Count a failure that began at `start_time` and did not recur, unless it overlaps the last one counted.

        Failures that overlap may be one short outage, and must not make each other look common.
        """
        if start_time > self._random_failure_times.get(signature, -math.inf):
            self._random_failure_times[signature] = time.perf_counter()
            self.add_confirmation(signature)

    def add_recovery(self, symptom: Symptom, failed_attempt_count: int) -> None:
        self._recovery_counts[symptom.signature] += failed_attempt_count
        if symptom.kind.suggests_service:
            self._service_recovery_count += failed_attempt_count

    def has_recovered(self, symptom: Symptom) -> bool:
        return self._get_recovery_count(symptom) > 0

    def is_common(self, symptom: Symptom) -> bool:
        """Return whether candidates are known to fail in this way, so that only a streak needs retries."""
        confirmation_count = self._confirmation_counts[symptom.signature]
        required_count = max(MIN_CONFIRMATIONS, self._get_recovery_count(symptom))
        return not symptom.kind.suggests_service and confirmation_count >= required_count

    def is_expected(self, key: JobKey, symptom: Symptom) -> bool:
        """Return whether the job's example or prompt has never worked, and is known to fail in this way."""
        if not key.kind.is_scored:
            return False
        signature = symptom.signature
        if key.example_id not in self._working_examples and (key.example_id, signature) in self._example_failures:
            return True
        if key.prompt_id in self._working_prompts:
            return False
        return self._prompt_failure_counts[key.prompt_id, signature] >= MIN_CONFIRMATIONS or self.is_common(symptom)

    def get_required_retries(self, symptom: Symptom) -> int:
        """Return the number of failed retries that confirm an error. It rises with the flakiness of the service."""
        first_count, later_count = RETRY_COUNTS.get(symptom.kind, DEFAULT_RETRY_COUNTS)
        retry_count = later_count if self._confirmation_counts[symptom.signature] else first_count
        recovery_count = self._get_recovery_count(symptom)
        if not recovery_count:
            return retry_count
        if symptom.kind is SymptomKind.CALL_TIMEOUT:
            return retry_count + 1  # Each retry takes call_timeout.
        error_rate = recovery_count / (recovery_count + self._success_count + 1)
        return _get_improbable_length(error_rate, FALSE_CONFIRMATION_PROBABILITY, retry_count, MAX_RETRY_COUNT)

    def get_outage_streak_length(self) -> int:
        """Return the number of consecutive failures that suggests an outage."""
        failure_rate = (self._failure_count + 1) / (self._failure_count + self._success_count + MIN_STREAK_LENGTH)
        return _get_improbable_length(failure_rate, STREAK_PROBABILITY, MIN_STREAK_LENGTH, MAX_STREAK_LENGTH)

    def _get_recovery_count(self, symptom: Symptom) -> int:
        # One flaky service produces many kinds of errors.
        return (
            self._service_recovery_count if symptom.kind.suggests_service else self._recovery_counts[symptom.signature]
        )


def _get_improbable_length(rate: float, probability: float, minimum: int, maximum: int) -> int:
    """Return the smallest n with rate ** n <= probability, clipped to the bounds."""
    return min(max(math.ceil(math.log(probability) / math.log(rate)), minimum), maximum)
