import asyncio
import logging
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dspy_hbbops import BudgetError, HbBoPsOptimizer, InputError
from dspy_hbbops.core.events import PhaseStarted, RungScored
from tests.support.compiling import (
    QUIET,
    SMALL,
    CompileHarness,
    create_reply_function,
    encode_lengths,
    is_proposal,
    run_python_script,
)
from tests.support.pipeline import Pipeline, generate_pipeline_reply
from tests.support.scripted import (
    GOOD_INSTRUCTION,
    create_examples,
    create_program,
    create_rows,
    create_scripted_lm,
    format_xml_reply,
    generate_reply,
    get_parity,
    hash_to_unit_interval,
    metric,
)


@pytest.mark.slow
def test_compile_defaults_find_planted_instruction():
    optimizer = HbBoPsOptimizer(metric, encoder=encode_lengths, **QUIET)
    with dspy.context(lm=create_scripted_lm()):
        best = optimizer.compile(create_program(), trainset=create_examples(150))
    result = optimizer.result
    assert best.signature.instructions == GOOD_INSTRUCTION
    assert best is result.program
    assert best.score == pytest.approx(100 * result.score) == best.candidate_programs[0]["score"]
    assert best.candidate_programs[0]["program"].dump_state() == best.dump_state()
    assert result.metric_calls <= 400
    assert (result.run_dir / "journal.sqlite").exists()


@pytest.mark.slow
def test_compile_finds_planted_pair_of_two_predictors():
    instructions = {"first": ["Hint.", "Hint well.", "Go."], "second": ["Reply.", GOOD_INSTRUCTION, "Go."]}
    options = {"instructions": instructions, "max_metric_calls": 400, "num_demo_sets": 2}
    run = CompileHarness(Pipeline(), lm=create_scripted_lm(generate_pipeline_reply), **options).run()
    assert [p.signature.instructions for p in run.program.predictors()] == ["Hint well.", GOOD_INSTRUCTION]
    assert any("hint" in demo and demo.get("augmented") for demo in run.pool_demos)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.integers(1, 90), st.integers(1, 60), st.sampled_from(["pooled", "hyperband", "random", "triple-sh"]),
    st.integers(1, 16), st.integers(0, 99),
)  # fmt: skip
@example(90, 2, "pooled", 8, 0)
@example(60, 1, "pooled", 8, 0)
def test_compile_stays_within_budget_and_pays_once(budget, size, method, threads, seed):
    run = CompileHarness(
        None, create_examples(size), max_metric_calls=budget, method=method, num_threads=threads, seed=seed
    )
    try:
        run.run()
    except BudgetError as error:
        assert not run.requests
        min_calls = int(re.search(r"at least (\d+)", str(error))[1])
        assert (
            CompileHarness(None, create_examples(size), max_metric_calls=min_calls, method=method)
            .plan()
            .max_metric_calls
            <= min_calls
        )
    else:
        assert len(set(run.scored)) == len(run.scored) == run.result.metric_calls <= budget


@pytest.mark.slow
def test_compile_outcome_is_independent_of_thread_count(reference_run):
    jittery_lm = create_scripted_lm(before=lambda count: threading.Event().wait(0.01 * hash_to_unit_interval(count)))
    assert CompileHarness(lm=jittery_lm, num_threads=16).run().outcome == reference_run.outcome


def test_compile_leaves_student_data_and_global_state_unchanged():
    student, trainset = Pipeline(), create_examples(60)
    student.first.demos = [dspy.Example(number="1000", hint="vague")]

    def get_state():
        return (
            (student.dump_state(), sorted(vars(student)), student.history, [row.toDict() for row in trainset]),
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), dict(os.environ)),
            {name: repr(value) for name, value in dspy.settings.copy().items()},
            [logging.getLogger(name).level for name in ("", "dspy", "mlflow")],
        )

    expected_state = get_state()
    best = CompileHarness(student, trainset, lm=create_scripted_lm(generate_pipeline_reply)).run().program
    best.first.demos.append("changed")
    assert get_state() == expected_state


@pytest.mark.slow
def test_compile_optimizes_nested_modules_except_compiled_ones():
    class Outer(dspy.Module):
        def __init__(self):
            self.steps, self.frozen = [{"lock": threading.Lock()}, dspy.ChainOfThought("number -> answer")], Pipeline()
            self.frozen._compiled = True
            self.frozen.first.demos = [dspy.Example(number="1000", hint="vague")]

        def forward(self, number):
            self.frozen.first(number=number)
            return self.steps[1](number=number)

    student = Outer()
    run = CompileHarness(
        student, lm=create_scripted_lm(generate_pipeline_reply), instructions=[GOOD_INSTRUCTION], num_demo_sets=2
    ).run()
    assert list(run.result.prompts) == ["steps[1].predict"]
    assert run.program.steps[1].predict.signature.instructions == GOOD_INSTRUCTION
    assert run.program.frozen.dump_state() == student.frozen.dump_state()


@pytest.mark.slow
def test_compile_keeps_each_predictors_lm():
    student, first, second = (
        Pipeline(),
        create_scripted_lm(generate_pipeline_reply),
        create_scripted_lm(generate_pipeline_reply),
    )
    student.first.lm = first
    student.second.set_lm(second)
    run = CompileHarness(student).run()
    assert run.requests
    assert not run.scored
    assert len(first.engine.requests) == len(second.engine.requests) == run.result.metric_calls
    assert [predictor.lm for predictor in run.program.predictors()] == [first, second]


def test_compile_uses_each_lm_for_its_role():
    task, prompt, teacher = create_scripted_lm(), create_scripted_lm(), create_scripted_lm()
    run = CompileHarness(task_model=task, prompt_model=prompt, teacher_settings={"lm": teacher}).run()
    assert not run.requests
    assert {is_proposal(system) for system, _ in prompt.engine.requests} == {True}
    assert len(teacher.engine.requests) == 12
    assert len(task.engine.requests) == run.result.metric_calls - 12


@pytest.mark.slow
def test_compile_takes_traces_from_teacher():
    def reply_as_teacher(system, turns):
        return format_xml_reply(plan="Wisely.", answer=get_parity(re.search(r"\d+", turns[-1])[0]))

    teacher = dspy.ChainOfThought("number -> answer")
    teacher.set_lm(create_scripted_lm(reply_as_teacher))
    run = CompileHarness(dspy.ChainOfThought("number -> answer"), teacher=teacher).run()
    assert {str(demo.reasoning) for demo in run.pool_demos if demo.get("augmented")} == {"Wisely."}
    with pytest.raises(InputError, match="teacher's predictors"):
        CompileHarness(teacher=Pipeline()).run()


@pytest.mark.slow
def test_compile_sends_no_demo_when_zero_shot():
    run = CompileHarness(max_bootstrapped_demos=0, max_labeled_demos=0).run()
    assert {len(turns) for _, turns in run.scored} == {1}
    assert run.program.signature.instructions == GOOD_INSTRUCTION


@pytest.mark.slow
def test_compile_skips_bootstrapping_without_traces():
    run = CompileHarness(max_bootstrapped_demos=0, max_labeled_demos=3).run()
    assert run.pool_demos
    assert not any(demo.get("augmented") for demo in run.pool_demos)
    assert max(len(turns) for _, turns in run.scored) == 2 * 3 + 1
    assert len(run.outcome[2]) == run.result.metric_calls


@pytest.mark.slow
def test_compile_searches_provided_pool_without_proposals():
    run = CompileHarness(
        instructions=[GOOD_INSTRUCTION, "Answer."], demo_sets=[create_rows(2, 500)], max_metric_calls=2000
    ).run()
    [choices] = run.result.report.state.space.predictors
    assert choices.instructions == ["Answer.", GOOD_INSTRUCTION]
    assert [[dict(demo) for demo in demos] for demos in choices.demo_values] == [[], create_rows(2, 500)]
    assert run.requests == run.scored
    assert run.program.signature.instructions == GOOD_INSTRUCTION


@pytest.mark.slow
def test_compile_notes_unusable_proposals():
    result = CompileHarness(prompt_model=create_scripted_lm(lambda system, turns: "?")).run().result
    assert "no new instruction" in repr(result)


@pytest.mark.slow
def test_test_set_does_not_influence_winner(reference_run):
    reversed_labels = [
        row.copy(answer=get_parity(int(row.number) + 1)).with_inputs("number") for row in create_examples(40, 500)
    ]
    run = CompileHarness(testset=[*reversed_labels, *create_examples(3)]).run()
    assert run.outcome == reference_run.outcome
    assert run.result.test.examples == 40
    assert run.result.test.winner < run.result.test.original
    assert len(run.scored) == reference_run.result.metric_calls + run.result.test_calls
    assert "3 test examples are also in" in repr(run.result)


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [PhaseStarted("bootstrap"), PhaseStarted("propose"), PhaseStarted("search")])
def test_callback_stops_run_and_resume_completes_it(reference_run, stop_at):
    stopped = CompileHarness(callbacks=[lambda event: event == stop_at], run_dir="run").run()
    assert "stopped by a callback" in stopped.result.stop_reason
    assert stopped.program.dump_state() == stopped.student.dump_state()
    resumed = CompileHarness(run_dir="run").run()
    assert resumed.outcome == reference_run.outcome
    assert sorted(stopped.requests + resumed.requests) == sorted(reference_run.requests)


@pytest.mark.slow
def test_result_read_during_search_is_a_snapshot(reference_run):
    programs = []
    run = CompileHarness(
        callbacks=[lambda event: isinstance(event, RungScored) and programs.append(run.result.program)]
    )
    assert run.run().program.dump_state() == reference_run.program.dump_state() != programs[0].dump_state()


def test_max_seconds_stops_new_calls(monkeypatch):
    run = CompileHarness(max_seconds=60, num_threads=4)
    monkeypatch.setattr("dspy_hbbops.core.budget.Budget.seconds", property(lambda budget: len(run.requests)))
    assert "max_seconds" in run.run().result.stop_reason
    assert 30 < len(run.requests) <= 60 + 4


@pytest.mark.slow
def test_track_usage_counts_every_call():
    with dspy.context(track_usage=True), dspy.track_usage() as tracker:
        run = CompileHarness().run()
    assert len(tracker.usage_data["scripted"]) == len(run.requests) == run.result.usage.lm_calls
    assert tracker.get_total_tokens()["scripted"]["prompt_tokens"] == run.result.usage.input_tokens


@pytest.mark.slow
def test_compile_runs_twice_inside_better_together():
    optimizer = HbBoPsOptimizer(metric, **QUIET, **SMALL, retrieval=False)
    student = create_program()
    student.set_lm(create_scripted_lm())
    together = dspy.BetterTogether(metric, p=optimizer)
    best = together.compile(
        student,
        trainset=create_examples(80),
        valset=create_examples(30, 500),
        strategy="p -> p",
        shuffle_trainset_between_steps=False,
    )
    assert not best.flag_compilation_error_occurred
    assert best.signature.instructions == GOOD_INSTRUCTION


@pytest.mark.slow
def test_compile_runs_under_event_loop(reference_run):
    async def run_compile():
        return CompileHarness().run()

    assert asyncio.run(run_compile()).outcome == reference_run.outcome


@pytest.mark.slow
def test_concurrent_compiles_are_isolated(reference_run):
    insensitive_lm = create_scripted_lm(
        create_reply_function(lambda system, turns: generate_reply(system.replace(GOOD_INSTRUCTION, ""), turns))
    )
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(CompileHarness.run, [CompileHarness(), CompileHarness(lm=insensitive_lm)])
    assert first.outcome == reference_run.outcome != second.outcome
    assert first.result.run_dir != second.result.run_dir


AUTOLOG = """
import mlflow, mlflow.dspy
mlflow.dspy.autolog()
from tests.support.compiling import CompileHarness, get_first_request
for _ in range(2):
    run = CompileHarness().run()
    print(run.result.winner, len(run.requests), mlflow.get_last_active_trace_id())
    mlflow.dspy.autolog()  # Now that the optimizer's class exists, this patches it.
get_first_request(run.program, number="1")
print(mlflow.get_last_active_trace_id() is not None)
"""


@pytest.mark.slow
def test_autolog_changes_nothing_and_traces_no_call(reference_run, client):
    expected = f"{reference_run.result.winner} {len(reference_run.requests)} None"
    assert run_python_script(AUTOLOG).splitlines() == [expected, expected, "True"]
