"""Choosing which candidates are rewritten, and from which failures.

A lineage is one combination of instructions. It is represented by the candidate that has the reference's demo sets.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import Trial
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.methods.pooled.allocation import normalize_values
from dspy_hbbops.methods.pooled.candidate_filter import is_context_overflow
from dspy_hbbops.methods.pooled.evaluation_table import EvaluationTable
from dspy_hbbops.methods.pooled.pool_posterior import PoolPosterior, combine_candidates

# A parent is evaluated on training examples until this many new failures are expected.
TARGET_FAILURE_COUNT = 3
MAX_CALLS_PER_FAILURE = 4
MAX_FAILURES_PER_REQUEST = 5
# A score in this lowest fraction of the observed range is a failure.
FAILURE_RANGE_FRACTION = 0.85
# Parents are ranked by posterior mean plus this many deviations, which favors the end of a long lineage.
PARENT_UCB_COEFFICIENT = 2.0
CHILDREN_PER_PARENT = 3
# Below this probability that rewrites beat the user's instruction, a generation shrinks in proportion.
FULL_WIDTH_PROBABILITY = 0.35
# A parent's demos leave it this many training examples to be evaluated on, or half of what its lineage has left.
MIN_UNSHOWN_EXAMPLES = 20


@dataclass(frozen=True)
class Generation:
    possible_parents: list[Candidate]
    child_count: int


class RewritePlanner:
    def __init__(self, problem: Problem, table: EvaluationTable, posterior: PoolPosterior) -> None:
        self._problem = problem
        self._table = table
        self._posterior = posterior
        known_candidates = [posterior.reference, *problem.initial_candidates, *table.candidate_indices]
        self._lineages = dict.fromkeys(map(self._get_lineage, known_candidates))
        self._shown_sets: set[tuple[Candidate, frozenset[int]]] = set()
        self._shown_counts: Counter[tuple[Candidate, int]] = Counter()
        for choices in problem.space.predictors:
            for origin in choices.instruction_origins.values():
                if origin.parent is not None:
                    self._mark_shown(self._get_lineage(origin.parent), list(origin.training_indices))

    def add_lineage(self, candidate: Candidate) -> None:
        self._lineages[self._get_lineage(candidate)] = None

    def plan_generation(self, max_children: int) -> Generation:
        """Shortlist one lineage for each of up to `max_children` rewrites, by upper confidence bound."""
        incumbent = self._posterior.incumbent
        self.add_lineage(incumbent)
        candidates = [combine_candidates(instructions=lineage, demo_sets=incumbent) for lineage in self._lineages]
        ranked_candidates = self._sort_by_upper_bound(candidates)
        child_count = round(
            max_children * min(1, self._compute_payoff_probability(candidates) / FULL_WIDTH_PROBABILITY)
        )
        parents = filter(None, map(self._select_demo_sets, ranked_candidates))
        return Generation(list(itertools.islice(parents, child_count)), child_count)

    def create_failure_trials(self, generation: Generation, max_calls: int) -> list[Trial]:
        """Evaluate the shortlist on training examples that it is likely to fail and that inform the ranking."""
        if not (parents := generation.possible_parents):
            return []
        sibling_count = max(min(CHILDREN_PER_PARENT, generation.child_count), generation.child_count // len(parents))
        target_count = TARGET_FAILURE_COUNT + (sibling_count - 1) // 2
        self._posterior.update_options(parents)
        return [
            trial
            for parent in parents
            for trial in self._create_parent_trials(parent, target_count, max_calls // len(parents))
        ]

    def create_requests(self, generation: Generation) -> list[RewriteRequest]:
        """Divide the rewrites among the shortlisted lineages that rank highest after their failure trials."""
        parents = [parent for parent in generation.possible_parents if self._list_failures(self._get_lineage(parent))]
        if not parents:
            return []
        parents = self._sort_by_upper_bound(parents)[: math.ceil(generation.child_count / CHILDREN_PER_PARENT)]
        child_counts = Counter(itertools.islice(itertools.cycle(parents), generation.child_count))
        return [request for item in child_counts.items() for request in self._create_parent_requests(*item)]

    def _sort_by_upper_bound(self, candidates: list[Candidate]) -> list[Candidate]:
        posterior = self._posterior
        posterior.update_options(candidates)
        indices = [posterior.option_indices[candidate] for candidate in candidates]
        deviations = posterior.compute_difference_deviations(posterior.reference_index)[indices]
        upper_bounds = posterior.mean[indices] + PARENT_UCB_COEFFICIENT * deviations
        return [candidates[index] for index in np.argsort(-upper_bounds.round(9), kind="stable")]

    def _create_parent_trials(self, parent: Candidate, target_count: int, max_calls: int) -> list[Trial]:
        missing_count = target_count - self._count_new_failures(self._get_lineage(parent))
        is_available = self._table.get_available_columns(parent).copy()
        is_available[: self._table.validation_count] = False
        if missing_count <= 0 or max_calls <= 0 or not is_available.any():
            return []
        forecast = self._posterior.forecast_options([parent])
        probabilities = forecast.low_score_probabilities[:, 0] + 1e-9
        reductions = forecast.compute_variance_reductions()[:, 0] + 1e-18
        values = reductions / reductions[is_available].mean() + probabilities / probabilities[is_available].mean()
        order = np.argsort(-normalize_values(np.where(is_available, values, 0), is_available), kind="stable")
        columns = order[: min(MAX_CALLS_PER_FAILURE * missing_count, max_calls, np.count_nonzero(is_available))]
        count = np.searchsorted(probabilities[columns].cumsum().round(6), missing_count - 0.25) + 1
        return self._table.create_trials(parent, columns[:count].tolist())

    def _create_parent_requests(self, parent: Candidate, child_count: int) -> list[RewriteRequest]:
        """Return requests with distinct sets of failures, because equal requests would get equal replies."""
        lineage = self._get_lineage(parent)
        failures = self._list_failures(lineage)
        size = MAX_FAILURES_PER_REQUEST
        requests: list[RewriteRequest] = []
        for _ in range(4 * child_count):
            shuffled = self._problem.rng.permutation(failures).tolist()
            examples = sorted(shuffled, key=lambda example: self._shown_counts[lineage, example])[:size]
            if (lineage, frozenset(examples)) in self._shown_sets:
                size = max(1, min(size, len(failures) - 1))
            elif len(requests) < child_count:
                self._mark_shown(lineage, examples)
                requests.append(RewriteRequest(parent, tuple(examples)))
        return requests

    def _compute_payoff_probability(self, candidates: list[Candidate]) -> float:
        """Return the probability that the better half of `candidates[1:]` beats `candidates[0]`."""
        if len(candidates) < 2:
            return 1.0
        indices = np.array([self._posterior.option_indices[candidate] for candidate in candidates])
        mean = self._posterior.mean
        better_half = indices[1:][np.argsort(-mean[indices[1:]].round(9), kind="stable")[: len(indices) // 2]]
        contrast = np.zeros(len(mean))
        contrast[better_half] = 1 / len(better_half)
        contrast[indices[0]] = -1
        return float(ndtr(contrast @ mean / np.sqrt(contrast @ self._posterior.covariance @ contrast)))

    def _select_demo_sets(self, candidate: Candidate) -> Candidate | None:
        """Return the best variant of `candidate` that has new failures, or training examples on which to find some."""
        table = self._table
        lineage = self._get_lineage(candidate)
        min_unshown = min(MIN_UNSHOWN_EXAMPLES, self._count_unshown_examples(lineage) / 2)
        new_failure_count = self._count_new_failures(lineage)
        ranked_options = (self._posterior.options[index] for index in self._posterior.ranking)
        for option in (candidate, *ranked_options):
            parent = combine_candidates(instructions=candidate, demo_sets=option)
            if new_failure_count < TARGET_FAILURE_COUNT and self._count_unshown_examples(parent) < min_unshown:
                continue
            has_examples = table.get_available_columns(parent)[table.validation_count :].any()
            if (has_examples or new_failure_count) and table.candidate_filter.compute_allowed_mask([parent]).all():
                return parent
        return None

    def _count_unshown_examples(self, candidate: Candidate) -> int:
        return self._table.training_count - len(self._problem.space.get_shown_examples(candidate))

    def _list_failures(self, lineage: Candidate) -> list[int]:
        """While all scores are equal, nothing distinguishes a failure from a success, so every example counts."""
        threshold = self._table.min_score + FAILURE_RANGE_FRACTION * self._table.score_range
        failures: set[int] = set()
        for candidate, outcomes in self._problem.training_history.evaluations.items():
            if self._get_lineage(candidate) == lineage:
                for example, outcome in outcomes.items():
                    is_low_score = outcome.score is not None and outcome.score <= threshold
                    if is_low_score or (outcome.score is None and not is_context_overflow(outcome)):
                        failures.add(example)
        return sorted(failures)

    def _count_new_failures(self, lineage: Candidate) -> int:
        return sum(not self._shown_counts[lineage, example] for example in self._list_failures(lineage))

    def _mark_shown(self, lineage: Candidate, examples: list[int]) -> None:
        self._shown_sets.add((lineage, frozenset(examples)))
        self._shown_counts.update((lineage, example) for example in examples)

    def _get_lineage(self, candidate: Candidate) -> Candidate:
        return combine_candidates(instructions=candidate, demo_sets=self._posterior.reference)
