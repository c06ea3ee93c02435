"""A growing search through `compile`."""

import pickle
import re
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

from dspy_hbbops import ServiceError
from dspy_hbbops.storage.journal import Journal
from dspy_hbbops.storage.metadata import RunMetadata
from tests.support.compiling import GROWING, CompileHarness, get_input_numbers, is_proposal, read_journal_calls
from tests.support.scripted import GOOD_INSTRUCTION, create_examples, create_scripted_lm, hash_to_unit_interval

pytestmark = pytest.mark.slow


def create_growing_run(**options):
    return CompileHarness(**{**GROWING, "max_metric_calls": 200, "valset": create_examples(60, 1_000), **options})


@pytest.fixture(scope="module")
def growing_run(tmp_path_factory):
    return create_growing_run(num_threads=1, run_dir=tmp_path_factory.mktemp("growing")).run()


def test_growth_finds_instruction_that_only_a_rewrite_gives(growing_run):
    assert growing_run.program.signature.instructions == GOOD_INSTRUCTION
    assert growing_run.result.reflection_calls == len(growing_run.requests) - len(growing_run.scored) > 0
    assert growing_run.result.metric_calls == len(growing_run.scored) <= 200


def test_growth_never_shows_valset(growing_run):
    for request in growing_run.requests:
        text = "".join(request[1])
        shown_numbers = (
            re.findall(r"\b10[0-5]\d\b", text) if is_proposal(request[0]) else get_input_numbers(request)[:-1]
        )
        assert all(int(number) < 1_000 for number in shown_numbers)


def test_growth_never_scores_candidate_on_shown_example(growing_run):
    state = growing_run.result.report.state
    assert any(state.space.get_shown_examples(candidate) for candidate in state.training_history.evaluations)
    for candidate, outcomes in state.training_history.evaluations.items():
        assert not state.space.get_shown_examples(candidate) & outcomes.keys()


def test_growth_outcome_is_independent_of_thread_count(growing_run):
    jittery_lm = create_scripted_lm(before=lambda count: threading.Event().wait(0.01 * hash_to_unit_interval(count)))
    assert create_growing_run(lm=jittery_lm, num_threads=16).run().outcome == growing_run.outcome


@pytest.mark.parametrize("cap", [0, 2])
def test_max_reflection_calls_is_a_hard_cap_over_resumes(cap):
    reflection_lm = create_scripted_lm()
    for max_calls in (100, 160):
        options = {"reflection_lm": reflection_lm, "max_reflection_calls": cap, "max_metric_calls": max_calls}
        create_growing_run(run_dir="run", **options).run()
    assert len(reflection_lm.engine.requests) == cap


def test_provided_instructions_are_not_rewritten():
    run = create_growing_run(instructions=["Other."], max_metric_calls=80).run()
    assert run.requests == run.scored


def test_reflection_outage_is_a_service_error_that_a_resume_recovers_from(growing_run):
    def refuse_connection(count):
        raise ConnectionError

    failing_run = create_growing_run(
        reflection_lm=create_scripted_lm(before=refuse_connection), run_dir="run", outage_seconds=0.2
    )
    with pytest.raises(ServiceError):
        failing_run.run()
    assert create_growing_run(run_dir="run").run().outcome == growing_run.outcome


def test_finished_run_reopens_without_calls(growing_run):
    reopened_run = create_growing_run(run_dir=growing_run.result.run_dir).run()
    assert reopened_run.requests == []
    assert reopened_run.outcome == growing_run.outcome
    assert reopened_run.result.report.state.rungs == growing_run.result.report.state.rungs


def test_diverged_replay_continues_without_repeating_calls(growing_run):
    shutil.copytree(growing_run.result.run_dir, "run")
    with closing(sqlite3.connect("run/journal.sqlite")) as database, database:
        database.execute("DELETE FROM facts WHERE key = 'finished'")
    with closing(Journal("run")) as journal:
        metadata = RunMetadata(journal)
        metadata.set_addition(0, metadata.get_addition(0)._replace(training_indices=[0, 1, 2]))
    stored_calls = read_journal_calls("run")
    resumed_run = create_growing_run(run_dir="run").run()
    assert RunMetadata(Journal("run", read_only=True)).segment.known_calls == len(stored_calls)
    assert not set(resumed_run.requests) & set(growing_run.requests)
    assert resumed_run.result.metric_calls <= 200


def test_larger_budget_measures_previous_winner_beside_new_one(growing_run):
    shutil.copytree(growing_run.result.run_dir, "run")
    result = create_growing_run(run_dir="run", max_metric_calls=360).run().result
    history = result.report.state.history
    examples = range(result.measured.examples)
    assert history.get_mean(result.winner, examples).mean >= history.get_mean(growing_run.result.winner, examples).mean


def test_result_survives_pickling(growing_run):
    assert repr(pickle.loads(pickle.dumps(growing_run.result))) == repr(growing_run.result)
