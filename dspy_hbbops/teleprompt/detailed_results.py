"""GEPA's `detailed_results`, for the candidates whose scores rest on enough examples to be compared."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy
from dspy.teleprompt.gepa.gepa import DspyGEPAResult

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.traces import decode_prediction

MAX_LISTED_CANDIDATES = 10
# A candidate is listed with at least this many random examples and this fraction of the winner's, or with all of them.
MIN_COMPARABLE_EXAMPLES = 30
MIN_COMPARABLE_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class DetailedResults(DspyGEPAResult):
    """GEPA's result type. Candidate 0 is the original, and the others follow in the order of their discovery.

    The keys of the per-example fields are indices into `valset`, or into `trainset` if there is none.

    Attributes:
        val_example_counts: The number of random validation examples behind each of `val_aggregate_scores`.
        winner_index: The value of `best_idx`.
    """

    val_example_counts: list[int]
    winner_index: int

    @property
    def best_idx(self) -> int:
        """The index of the returned program. Another candidate can have a higher mean on fewer examples."""
        return self.winner_index

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "val_example_counts": self.val_example_counts}


def list_comparable_candidates(state: SearchState) -> list[Candidate]:
    """Return the winner, then the best of the candidates that were measured on a comparable number of examples."""
    history = state.history
    winner_count = history.get_prefix_length(state.winner)
    if winner_count == 0:
        return []
    min_count = min(winner_count, max(MIN_COMPARABLE_EXAMPLES, MIN_COMPARABLE_FRACTION * winner_count))
    counts = {candidate: history.get_prefix_length(candidate) for candidate in history.evaluations}
    rivals = [candidate for candidate, count in counts.items() if count >= min_count and candidate != state.winner]
    rivals.sort(key=lambda rival: (-counts[rival], -history.get_rank_value(rival, counts[rival])))
    return [state.winner, *rivals][:MAX_LISTED_CANDIDATES]


def build_detailed_results(
    state: SearchState,
    inputs: CompileInputs,
    build_program: Callable[[Candidate], dspy.Module],
    *,
    metric_calls: int,
    run_directory: Path | None,
) -> DetailedResults:
    """Describe the search in GEPA's terms. Every score is a measured one; a failure counts as `History.floor`."""
    history = state.history
    candidates = _list_in_discovery_order(state)
    example_counts = [history.get_prefix_length(candidate) for candidate in candidates]
    example_ids = inputs.data.split.validation
    subscores = [
        dict(zip(example_ids, history.get_scores(candidate, range(count), history.floor), strict=False))
        if count
        else {}
        for candidate, count in zip(candidates, example_counts, strict=True)
    ]
    best_indices = _find_best_candidates_by_example(subscores)
    tracks_outputs = inputs.settings.peer_options.track_best_outputs
    first_step_calls = {step.candidate: step.metric_calls for step in reversed(state.steps)}
    return DetailedResults(
        candidates=list(map(build_program, candidates)),
        parents=[_find_parent_indices(state, candidates, index) for index in range(len(candidates))],
        val_aggregate_scores=[math.fsum(scores.values()) / len(scores) if scores else math.nan for scores in subscores],
        val_subscores=subscores,
        val_example_counts=example_counts,
        per_val_instance_best_candidates=best_indices,
        best_outputs_valset=_collect_best_outputs(state, inputs, candidates, best_indices) if tracks_outputs else None,
        discovery_eval_counts=[0, *(first_step_calls.get(candidate, metric_calls) for candidate in candidates[1:])],
        total_metric_calls=metric_calls,
        num_full_val_evals=sum(len(outcomes) >= state.n_examples for outcomes in history.evaluations.values()),
        log_dir=None if run_directory is None else str(run_directory),
        seed=inputs.settings.seed,
        winner_index=candidates.index(state.winner),
    )


def _list_in_discovery_order(state: SearchState) -> list[Candidate]:
    """GEPA's users read index 0 as the baseline, so the original is listed whatever its number of examples."""
    assert state.space.original is not None
    listed = {state.winner, *list_comparable_candidates(state)}
    discovered = [*(step.candidate for step in state.steps), *state.history.evaluations, state.winner]
    return list(dict.fromkeys([state.space.original, *filter(listed.__contains__, discovered)]))


def _find_parent_indices(state: SearchState, candidates: Sequence[Candidate], index: int) -> list[int | None]:
    """Return the nearest ancestors among the earlier `candidates`. The first pool descends from the original."""
    if index == 0:
        return [None]
    earlier_candidates = candidates[:index]
    ancestors = {candidates[index]}
    unexpanded = [candidates[index]]
    while unexpanded:
        candidate = unexpanded.pop()
        for axis in state.space.axes:
            parent = state.space.get_origin(axis, candidate[axis.axis_index]).parent
            if parent is not None and parent not in ancestors:
                ancestors.add(parent)
                if parent not in earlier_candidates:
                    unexpanded.append(parent)
    parent_indices: list[int | None] = [i for i in range(1, index) if candidates[i] in ancestors]
    return parent_indices or [0]


def _find_best_candidates_by_example(subscores: Sequence[dict[int, float]]) -> dict[int, set[int]]:
    best_indices = {}
    for example_id in max(subscores, key=len):
        scores = {index: row[example_id] for index, row in enumerate(subscores) if example_id in row}
        max_score = max(scores.values())
        best_indices[example_id] = {index for index, score in scores.items() if score == max_score}
    return best_indices


def _collect_best_outputs(
    state: SearchState, inputs: CompileInputs, candidates: Sequence[Candidate], best_indices: dict[int, set[int]]
) -> dict[int, list[tuple[int, Any]]]:
    """A failed call has no prediction, nor has one that an earlier run made without `track_best_outputs`."""
    outputs = {}
    for example_index, example_id in enumerate(inputs.data.split.validation[: len(best_indices)]):
        details = {i: state.history.evaluations[candidates[i]][example_index].detail for i in best_indices[example_id]}
        outputs[example_id] = [
            (index, decode_prediction(detail, inputs.student.predictors))
            for index, detail in sorted(details.items())
            if isinstance(detail, dict) and detail.get("prediction") is not None
        ]
    return outputs
