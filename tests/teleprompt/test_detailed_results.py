import json
import statistics

import dspy
import pytest

from dspy_hbbops import HbBoPsOptimizer
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import Step
from dspy_hbbops.core.outcome import Failure, Outcome
from dspy_hbbops.core.prompt import Operator, Origin
from dspy_hbbops.core.search_state import Choice, SearchState
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.teleprompt.detailed_results import build_detailed_results, list_comparable_candidates
from tests.support import scripted
from tests.support.compiling import CompileHarness

ORIGINAL, PARENT, LUCKY, WINNER, RIVAL = (Candidate((index, 0)) for index in range(5))
PARENTS = {PARENT: ORIGINAL, LUCKY: PARENT, WINNER: LUCKY, RIVAL: ORIGINAL}
SCORES = {
    ORIGINAL: [None, 1.0] * 10,
    PARENT: [0.5] * 40,
    LUCKY: [1.0] * 4,
    WINNER: [1.0, 1.0, 1.0, 0.0] * 20,
    RIVAL: [0.8] * 40,
}


@pytest.fixture
def state():
    space = SearchSpace([PredictorChoices.from_values("self", ["Answer."], [[]])], original=ORIGINAL)
    for candidate, parent in PARENTS.items():
        space.add_instruction(0, f"Rewrite {candidate}.", Origin(Operator.REWRITTEN, parent))
    state = SearchState(space, n_examples=80, choice=Choice(WINNER))
    for candidate, scores in SCORES.items():
        for index, score in enumerate(scores):
            failure = Failure("answer", "unparsable", "", "") if score is None else None
            state.history.add_outcome(candidate, index, Outcome(score, failure))
        state.steps.append(Step(candidate, len(scores), mean=0.0, metric_calls=100 * (1 + len(state.steps))))
    return state


def build_results(state):
    with dspy.context(lm=scripted.create_scripted_lm()):
        inputs = HbBoPsOptimizer(scripted.metric)._validate_inputs(
            scripted.create_program(), scripted.create_examples(10), valset=scripted.create_examples(80, start=10)
        )
    return build_detailed_results(state, inputs, lambda candidate: candidate, metric_calls=184, run_directory=None)


def test_comparable_candidates_exclude_scores_on_few_examples(state):
    assert list_comparable_candidates(state) == [WINNER, RIVAL, PARENT]


def test_comparable_candidates_do_not_count_selected_examples(state):
    for index in range(10, 80):
        state.history.add_outcome(LUCKY, index, Outcome(1.0))
    assert LUCKY not in list_comparable_candidates(state)


def test_detailed_results_list_original_first_with_measured_scores(state):
    results = build_results(state)
    assert results.candidates == [ORIGINAL, PARENT, WINNER, RIVAL]
    assert results.val_aggregate_scores == pytest.approx([0.5, 0.5, 0.75, 0.8])
    assert results.val_example_counts == [20, 40, 80, 40]
    assert results.discovery_eval_counts == [0, 200, 400, 500]
    assert results.num_full_val_evals == 1


def test_best_idx_is_winner_although_rival_has_higher_mean(state):
    assert build_results(state).best_candidate == WINNER


def test_parents_skip_unlisted_ancestors(state):
    assert build_results(state).parents == [[None], [0], [1], [0]]


def test_best_candidates_by_example_compare_only_measured_scores(state):
    results = build_results(state)
    best_indices = list(results.per_val_instance_best_candidates.values())
    assert best_indices[:4] == [{2}, {0, 2}, {2}, {0}]
    assert best_indices[23] == {3}
    assert best_indices[79] == {2}
    assert list(results.highest_score_achieved_per_val_task.values())[23] == 0.8


def test_detailed_results_before_any_evaluation_list_only_original(state):
    results = build_results(SearchState(state.space, n_examples=80))
    assert results.candidates == [ORIGINAL]
    assert results.val_example_counts == [0]
    assert results.best_idx == 0


@pytest.mark.slow
def test_compiled_program_has_results_keyed_by_valset_index():
    valset = scripted.create_examples(40, start=100)
    best = CompileHarness(valset=valset, track_stats=True, track_best_outputs=True).run().program
    results = best.detailed_results
    assert results.best_candidate.dump_state() == best.dump_state()
    assert 100 * results.val_aggregate_scores[results.best_idx] == pytest.approx(best.score)
    assert [statistics.mean(row.values()) for row in results.val_subscores] == pytest.approx(
        results.val_aggregate_scores
    )
    assert len(results.best_outputs_valset) >= 30
    for example_id, [(index, prediction), *_] in results.best_outputs_valset.items():
        assert scripted.metric(valset[example_id], prediction) == results.val_subscores[index][example_id]
    assert min(entry["examples"] for entry in best.candidate_programs if not entry["is_lower_bound"]) >= 30
    assert all(entry["score"] <= best.score for entry in best.candidate_programs if entry["is_lower_bound"])


@pytest.mark.slow
def test_detailed_results_are_json_data_and_not_parameters_of_program():
    best = CompileHarness().run().program
    assert json.loads(json.dumps(best.detailed_results.to_dict()))["best_idx"] == best.detailed_results.best_idx
    assert len(best.predictors()) == 1
