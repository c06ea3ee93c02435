"""Turning the candidates of a search into bindings and DSPy programs."""

from typing import Any

import dspy

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.statistics import compute_mean_interval
from dspy_hbbops.teleprompt.candidates.retrieval_phase import RetrievalPhase
from dspy_hbbops.teleprompt.detailed_results import MAX_LISTED_CANDIDATES, list_comparable_candidates
from dspy_hbbops.teleprompt.program_template import Binding, ProgramTemplate, set_score
from dspy_hbbops.teleprompt.saving import get_program_state


class CandidatePrograms:
    def __init__(self, student: ProgramTemplate, state: SearchState, retrieval: RetrievalPhase) -> None:
        self._student = student
        self._state = state
        self._retrieval = retrieval

    def get_binding(self, candidate: Candidate, excluded_key: str | None = None) -> Binding:
        """Leave out the demos made from the example `excluded_key`, so that it is not scored with its own answer."""
        binding: list[tuple[str, Any]] = []
        for predictor_index, indices in enumerate(candidate.prompt_indices):
            choices = self._state.space.predictors[predictor_index]
            retriever = self._retrieval.get_retriever(candidate, predictor_index)
            demos = choices.demo_sets[indices.demo_set_index]
            demo_fields = [demo.fields for demo in demos if excluded_key is None or demo.source_key != excluded_key]
            binding.append(
                (choices.instructions[indices.instruction_index], demo_fields if retriever is None else retriever)
            )
        return binding

    def build_program(self, candidate: Candidate) -> dspy.Module:
        program = self._student.build_program(self.get_binding(candidate))
        measured = self._state.history.get_prefix_mean(candidate)
        set_score(program, measured.mean if measured else None)
        return program

    def build_retrieval_program(self) -> dspy.Module | None:
        candidate = self._retrieval.candidate
        return None if candidate is None else self.build_program(candidate)

    def format_subject(self, candidate: Candidate) -> str:
        """Return the candidate's name in job keys."""
        return self._retrieval.format_subject(candidate)

    def list_finalists(self) -> list[dict[str, Any]]:
        """Return MIPROv2's `candidate_programs`: the winner, those measured on comparably many examples, then others.

        A mean of a few examples can be high by chance, so the `score` of the others is a lower bound that never
        exceeds an earlier entry's.
        """
        state = self._state
        history = state.history
        excluded = None if state.winner == self._retrieval.candidate else self._retrieval.candidate
        entries = {}
        for candidate in list_comparable_candidates(state):
            if candidate != excluded and (measured := history.get_prefix_mean(candidate)):
                entries[candidate] = self._create_entry(candidate, measured.mean, measured.examples, is_comparable=True)
        scores = {
            candidate: self._list_scores(candidate)
            for candidate in (*history.evaluations, *state.training_history.evaluations)
        }
        others = [candidate for candidate in scores if candidate not in entries and candidate != excluded]
        others.sort(key=lambda candidate: -len(scores[candidate]))
        all_scores = [score for row in scores.values() for score in row]
        for candidate in others[: MAX_LISTED_CANDIDATES - len(entries)]:
            lower_bound = compute_mean_interval(scores[candidate], min(all_scores), max(all_scores)).low
            score = min([lower_bound, *(entry["score"] / 100 for entry in entries.values())])
            entries[candidate] = self._create_entry(candidate, score, len(scores[candidate]), is_comparable=False)
        return list(entries.values())

    def _list_scores(self, candidate: Candidate) -> list[float]:
        histories = [
            item for item in (self._state.history, self._state.training_history) if candidate in item.evaluations
        ]
        return [
            score for item in histories for score in item.get_scores(candidate, item.evaluations[candidate], item.floor)
        ]

    def _create_entry(
        self, candidate: Candidate, score: float, example_count: int, is_comparable: bool
    ) -> dict[str, Any]:
        program = self._student.build_program(self.get_binding(candidate))
        set_score(program, score if is_comparable else None)
        return {
            "program": program,
            "score": 100 * score,
            "is_lower_bound": not is_comparable,
            "examples": example_count,
            "full_eval": is_comparable and example_count >= self._state.n_examples,
        }

    def get_winner_state(self) -> Any:
        return get_program_state(self.build_program(self._state.winner))
