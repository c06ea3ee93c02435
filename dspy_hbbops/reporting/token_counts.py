"""Tokens per program call: measured where the LM reported them, and otherwise estimated from the prompt's length."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.core.prompt import CHARACTERS_PER_TOKEN
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.space import SearchSpace


class TokenCounts(NamedTuple):
    means: Mapping[Candidate, float]
    is_measured: bool


class InputTokens(NamedTuple):
    """Mean input tokens per call. `original` is None if the search had no original."""

    winner: float
    original: float | None
    is_measured: bool


def count_tokens(
    state: SearchState, candidates: Sequence[Candidate], get_tokens: Callable[[Usage], int]
) -> TokenCounts:
    """An estimate covers only the prompt, so if one candidate needs it, all get it. Cache hits report no tokens."""
    means = {}
    has_any_measurement = False
    for candidate in candidates:
        outcomes = get_outcomes(state, candidate)
        counts = [count for outcome in outcomes if (count := get_tokens(outcome.usage))]
        if counts:
            means[candidate] = fmean(counts)
            has_any_measurement = True
        elif outcomes and all(outcome.failure for outcome in outcomes):
            # A prompt that overflows the context window never reports tokens, and must not void the others' counts.
            means[candidate] = _estimate_prompt_tokens(state.space, candidate)
    if has_any_measurement and len(means) == len(candidates):
        return TokenCounts(means, is_measured=True)
    estimates = {candidate: _estimate_prompt_tokens(state.space, candidate) for candidate in candidates}
    return TokenCounts(estimates, is_measured=False)


def compare_input_tokens(state: SearchState) -> InputTokens:
    original = state.space.original
    candidates = list({state.winner, original or state.winner})
    counts = count_tokens(state, candidates, lambda usage: usage.input_tokens)
    return InputTokens(counts.means[state.winner], counts.means[original] if original else None, counts.is_measured)


def get_outcomes(state: SearchState, candidate: Candidate) -> list[Outcome]:
    """Return the candidate's outcomes on validation and training examples."""
    histories = (state.history, state.training_history)
    return [outcome for history in histories for outcome in history.evaluations.get(candidate, {}).values()]


def _estimate_prompt_tokens(space: SearchSpace, candidate: Candidate) -> float:
    character_count = 0.0
    for choices, indices in zip(space.predictors, candidate.prompt_indices, strict=True):
        character_count += len(choices.instructions[indices.instruction_index])
        character_count += sum(len(demo.text) for demo in choices.demo_sets[indices.demo_set_index])
        if retrieval_count := choices.retrieval_counts.get(indices.demo_set_index):
            demo_lengths = [len(demo.text) for demos in choices.demo_sets for demo in demos]
            character_count += retrieval_count * fmean(demo_lengths or [0])
    return character_count / CHARACTERS_PER_TOKEN
