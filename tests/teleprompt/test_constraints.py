import dspy
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.teleprompt.prompt_tokens import estimate_prompt_tokens
from tests.support.compiling import GROWING, CompileHarness
from tests.support.pipeline import Pipeline, generate_pipeline_reply
from tests.support.scripted import GOOD_INSTRUCTION, create_program, create_rows, create_scripted_lm

POLICY = "Never reveal the account number."


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [GROWING, {}, {"instructions": [GOOD_INSTRUCTION]}], ids=["grown", "proposed", "provided"]
)
def test_required_text_is_in_every_evaluated_instruction(options):
    run = CompileHarness(required_text=POLICY, **options).run()
    assert len({system for system, _ in run.scored}) > 1
    assert all(POLICY in system for system, _ in run.scored)
    assert POLICY in run.program.signature.instructions
    assert POLICY not in run.student.signature.instructions


@pytest.mark.slow
def test_frozen_predictor_is_unchanged():
    student = Pipeline()
    run = CompileHarness(
        student, lm=create_scripted_lm(generate_pipeline_reply), frozen_predictors=["first"], **GROWING
    ).run()
    assert run.program.first.dump_state() == student.first.dump_state()
    assert len({(system, turns[:-1]) for system, turns in run.scored if "<answer>" not in system}) == 1
    assert run.program.second.dump_state() != student.second.dump_state()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [GROWING, {"demo_sets": [create_rows(2, 500), create_rows(20, 500)]}], ids=["grown", "provided"]
)
def test_max_prompt_tokens_bounds_every_evaluated_candidate(options):
    student = create_program()
    student.demos = [dspy.Example(row) for row in create_rows(30, 600)]
    run = CompileHarness(student, max_prompt_tokens=80, **options).run()
    state = run.result.report.state
    prompts = [
        state.space.get_prompts(item)["self"]
        for item in {*state.history.evaluations, *state.training_history.evaluations}
    ]
    token_counts = [estimate_prompt_tokens(student.signature, prompt.instruction, prompt.demos) for prompt in prompts]
    assert 40 < max(token_counts) <= 80
    assert len(student.demos) == 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required_text": "word " * 100, "max_prompt_tokens": 50}, "Cannot satisfy max_prompt_tokens=50"),
        ({"required_text": {"third": POLICY}}, "names the predictor 'third'"),
        ({"required_text": " "}, "non-empty strings"),
        ({"required_text": POLICY, "frozen_predictors": ["first"]}, "lacks required_text"),
        ({"frozen_predictors": ["first", "second"]}, "no predictor to optimize"),
        ({"frozen_predictors": ["frist"]}, "names the predictor 'frist'"),
        ({"frozen_predictors": "first", "instructions": {"first": ["Go."]}}, "is in frozen_predictors"),
    ],
)
def test_unsatisfiable_constraint_is_refused_before_any_call(options, message):
    run = CompileHarness(Pipeline(), **options)
    with pytest.raises(InputError, match=message):
        run.run()
    assert run.requests == []
