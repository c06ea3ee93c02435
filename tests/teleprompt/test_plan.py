from pathlib import Path

import pytest

from dspy_hbbops import PhaseStarted, ResumeError, SearchStarted
from tests.support.compiling import GROWING, CompileHarness
from tests.support.scripted import create_examples, create_scripted_lm

CALL_COST = 0.001


@pytest.mark.slow
@pytest.mark.parametrize("options", [GROWING, {}, {"method": "hyperband"}, {"method": "triple-sh"}], ids=str)
def test_plan_calls_no_model_and_bounds_the_run(options):
    events = []
    run = CompileHarness(testset=create_examples(10, 500), callbacks=[events.append], **options)
    plan = run.plan()
    assert run.requests == []
    assert not any(Path().iterdir())
    result = run.run().result
    [levels] = [event.settings["fidelity_levels"] for event in events if isinstance(event, SearchStarted)]
    assert plan.validation_examples == result.report.state.n_examples
    assert {step.level for step in result.report.state.steps} <= set(levels)
    assert result.metric_calls <= plan.max_metric_calls <= 120
    assert len(run.requests) - len(run.scored) == plan.proposal_calls + result.reflection_calls
    assert result.reflection_calls <= plan.reflection_calls
    assert result.test_calls <= plan.test_calls
    assert plan.estimated_tokens == pytest.approx(result.usage.tokens, rel=1.0)


@pytest.mark.slow
def test_plan_of_existing_run_says_what_is_left():
    options = {"run_dir": "run", "testset": create_examples(5, 500), **GROWING}
    stopped_run = CompileHarness(callbacks=[PhaseStarted("search").__eq__], **{**options, "testset": None}).run()
    assert CompileHarness(**options).plan().max_metric_calls == 120 - stopped_run.result.metric_calls < 120
    paid_calls = CompileHarness(**options).run().result.metric_calls
    plan = CompileHarness(**options).plan()
    assert (plan.max_metric_calls, plan.reflection_calls, plan.test_calls, plan.estimated_tokens) == (0, 0, 0, 0)
    assert CompileHarness(max_metric_calls=300, **options).plan().max_metric_calls == 300 - paid_calls
    with pytest.raises(ResumeError, match="seed"):
        CompileHarness(seed=1, **options).plan()


@pytest.mark.slow
def test_max_cost_sizes_search_and_covers_test():
    options = {"auto": None, "max_metric_calls": None, "max_cost": 200 * CALL_COST, "num_threads": 1}
    lm = create_scripted_lm(cost=CALL_COST)
    result = (
        CompileHarness(trainset=create_examples(1_000), lm=lm, testset=create_examples(300, 5_000), **options)
        .run()
        .result
    )
    assert len(lm.engine.requests) <= 201
    assert result.best.instruction == "Think about parity."
    assert 30 <= result.test.examples < 300
    assert "max_cost" in result.stop_reason
    assert any("of 300 examples" in note for note in result.notes)
