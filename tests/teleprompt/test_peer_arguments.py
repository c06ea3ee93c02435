import inspect
import re
from pathlib import Path

import dspy
import gepa
import pytest

from dspy_hbbops import HbBoPsOptimizer, InputError
from dspy_hbbops.teleprompt import peer_arguments
from dspy_hbbops.teleprompt.peer_arguments import COMPILE_RULES, CONSTRUCTOR_RULES, GEPA_KWARGS_RULES
from tests.support import scripted

SWITCHING_DOC = Path(__file__).parents[2] / "docs" / "switching.md"
QUIET = {"mlflow": False, "progress": False, "retrieval": False}
for_every_peer = pytest.mark.parametrize("peer", [dspy.MIPROv2, dspy.GEPA])


def get_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def validate_inputs(optimizer, train_count=100, **compile_arguments):
    with dspy.context(lm=scripted.create_scripted_lm()):
        trainset = scripted.create_examples(train_count)
        return optimizer._validate_inputs(scripted.create_program(), trainset, **compile_arguments)


def test_rules_cover_exactly_the_peer_arguments_that_optimizer_lacks():
    constructor_names = {*get_defaults(dspy.MIPROv2.__init__), *get_defaults(dspy.GEPA.__init__)}
    assert set(CONSTRUCTOR_RULES) == constructor_names - set(get_defaults(HbBoPsOptimizer.__init__))
    compile_names = {*get_defaults(dspy.MIPROv2.compile), *get_defaults(dspy.GEPA.compile)}
    assert set(COMPILE_RULES) == compile_names - {"valset", "teacher"}
    assert set(GEPA_KWARGS_RULES) <= set(get_defaults(gepa.optimize))


def test_positional_names_match_mipro_signature():
    assert tuple(get_defaults(dspy.MIPROv2.__init__)) == peer_arguments.MIPRO_POSITIONAL_NAMES


@for_every_peer
def test_optimizer_accepts_all_peer_defaults(peer):
    optimizer = HbBoPsOptimizer(scripted.metric, **get_defaults(peer.__init__) | {"max_metric_calls": 300})
    assert validate_inputs(optimizer, **get_defaults(peer.compile)).max_calls == 300


def test_constructor_accepts_mipro_arguments_by_position():
    prompt_model = scripted.create_scripted_lm(name="prompt")
    settings = HbBoPsOptimizer(scripted.metric, prompt_model, None, None, 2, 3, None, 7).settings
    assert settings.prompt_model is prompt_model
    assert (settings.max_bootstrapped_demos, settings.max_labeled_demos) == (2, 3)
    assert settings.auto is None
    assert settings.num_instructions == 7


@pytest.mark.parametrize(
    ("arguments", "expected_settings"),
    [
        ({"num_candidates": 6}, {"num_instructions": 6, "num_demo_sets": 6}),
        ({"log_dir": "logs"}, {"run_dir": "logs"}),
        ({"log_dir": "logs", "run_dir": Path("logs")}, {"run_dir": "logs"}),
        ({"log_dir": None, "run_dir": "run"}, {"run_dir": "run"}),
        ({"use_mlflow": False}, {"mlflow": False}),
        ({"seed": None}, {"seed": 0}),
    ],
)
def test_constructor_maps_peer_argument_to_setting(arguments, expected_settings):
    settings = HbBoPsOptimizer(scripted.metric, **arguments).settings
    assert {name: getattr(settings, name) for name in expected_settings} == expected_settings


def test_compile_arguments_override_settings_for_one_call():
    optimizer = HbBoPsOptimizer(scripted.metric, seed=1, max_labeled_demos=5)
    inputs = validate_inputs(optimizer, seed=7, max_bootstrapped_demos=0, max_labeled_demos=0)
    assert inputs.settings.seed == 7
    assert inputs.is_zero_shot
    inputs = validate_inputs(optimizer, seed=None)
    assert (inputs.settings.seed, inputs.max_labeled) == (1, 5)


@pytest.mark.parametrize(
    ("constructor_arguments", "compile_arguments", "valset_count", "expected_calls"),
    [
        ({"auto": None, "num_candidates": 6}, {"num_trials": 10}, 100, 650),
        ({"auto": None}, {"num_trials": 11, "minibatch_size": 20}, None, 11 * 20 + 4 * 80),
        ({}, {"num_trials": 4, "minibatch": False}, 50, 5 * 50),
        ({}, {"num_trials": 6, "minibatch_full_eval_steps": 2}, 20, 6 * 20 + 4 * 20),
        ({"max_metric_calls": 200}, {"num_trials": 10}, 100, 200),
        ({"auto": None, "max_full_evals": 3}, {}, 50, 3 * 150),
        ({"max_full_evals": 2.5}, {}, None, 250),
    ],
)
def test_peer_budget_converts_to_metric_calls(constructor_arguments, compile_arguments, valset_count, expected_calls):
    valset = None if valset_count is None else scripted.create_examples(valset_count, start=1000)
    optimizer = HbBoPsOptimizer(scripted.metric, **constructor_arguments)
    inputs = validate_inputs(optimizer, valset=valset, **compile_arguments)
    assert inputs.max_calls == expected_calls
    assert f"the budget is {expected_calls} metric calls" in inputs.notes[0]
    assert len(inputs.notes) == 1


def test_compile_without_any_budget_is_rejected():
    with pytest.raises(InputError, match=r"With auto=None, give .* num_trials"):
        validate_inputs(HbBoPsOptimizer(scripted.metric, auto=None, num_candidates=6))


def test_ignored_arguments_are_named_once_without_values():
    optimizer = HbBoPsOptimizer(
        scripted.metric, use_merge=False, wandb_api_key="sk-example", gepa_kwargs={"use_cloudpickle": True}
    )
    validate_inputs(optimizer, tip_aware_proposer=False)
    inputs = validate_inputs(optimizer, minibatch_size=20)
    expected_names = "use_merge, wandb_api_key, gepa_kwargs['use_cloudpickle'], minibatch_size"
    assert inputs.notes == (f"these arguments of MIPROv2 or GEPA have no effect here: {expected_names}",)
    assert "sk-example" not in repr(optimizer.settings)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"use_wandb": True}, "use_wandb.*MLflow"),
        ({"instruction_proposer": print}, "instruction_proposer.*reflection_lm"),
        ({"code_proposer": print}, "code_proposer.*dspy.GEPA"),
        ({"gepa_kwargs": {"stop_callbacks": [print]}}, r"gepa_kwargs\['stop_callbacks'\].*max_seconds"),
        ({"gepa_kwargs": {"max_reflection_cost": 0}}, "max_reflection_cost.*max_reflection_calls"),
        ({"gepa_kwargs": [1]}, "gepa_kwargs must be a dict"),
        ({"log_dir": "a", "run_dir": "b"}, "log_dir='a' contradicts run_dir='b'"),
        ({"use_mlflow": True, "mlflow": False}, "use_mlflow=True contradicts mlflow=False"),
        ({"num_candidates": 0}, "num_candidates must be"),
        ({"max_full_evals": "2"}, "max_full_evals must be"),
        ({"max_full_evals": 0}, "max_full_evals must be"),
        ({"init_temperature": -1}, "init_temperature must be"),
    ],
)
def test_constructor_rejects_unusable_peer_argument(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        HbBoPsOptimizer(scripted.metric, **arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"requires_permission_to_run": True}, r"optimizer\.plan"),
        ({"num_trials": 0}, "num_trials must be"),
        ({"num_trials": 5, "minibatch_size": 0}, "minibatch_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"num_trails": 5}, "Did you mean num_trials"),
        ({"val_set": []}, "Did you mean valset"),
        ({"num_threads": 2}, "Pass it to the constructor"),
    ],
)
def test_compile_rejects_unusable_peer_argument(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        HbBoPsOptimizer(scripted.metric).compile(scripted.create_program(), scripted.create_examples(20), **arguments)


@pytest.mark.parametrize(
    ("positional", "keywords", "expected_message"),
    [
        ((), {"num_thread": 2}, "Did you mean num_threads"),
        ((), {"use_merges": True}, "Did you mean use_merge"),
        ((), {"gepa_kwargs": {"stop_callback": None}}, "Did you mean stop_callbacks"),
        ((), {"num_trials": 2}, "Pass it to compile"),
        ((None,), {"prompt_model": "lm"}, "prompt_model both by position and by keyword"),
        ((None,) * 16, {}, "at most 16 positional"),
    ],
)
def test_constructor_raises_type_error_for_call_that_matches_no_signature(positional, keywords, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        HbBoPsOptimizer(scripted.metric, *positional, **keywords)


@pytest.mark.slow
def test_better_together_forwards_mipro_compile_arguments():
    optimizer = HbBoPsOptimizer(scripted.metric, auto=None, num_candidates=2, **QUIET)
    program = scripted.create_program()
    program.set_lm(scripted.create_scripted_lm())
    dspy.BetterTogether(scripted.metric, p=optimizer).compile(
        program,
        trainset=scripted.create_examples(20),
        valset=scripted.create_examples(20, start=20),
        strategy="p",
        optimizer_compile_args={"p": {"num_trials": 3}},
    )
    assert "with num_trials=3, the budget is 100 metric calls" in optimizer.result.notes


@pytest.mark.slow
def test_init_temperature_applies_to_proposals_and_not_to_program():
    temperatures = {True: set(), False: set()}

    class RecordingEngine(scripted.Engine):
        def complete(self, request):
            temperatures["proposed_instruction" in request.system].add(request.config.temperature)
            return super().complete(request)

    optimizer = HbBoPsOptimizer(
        scripted.metric, max_metric_calls=60, num_candidates=3, init_temperature=0.6, grow=False, **QUIET
    )
    with dspy.context(lm=dspy.LM("scripted", engine=RecordingEngine(), cache=False, temperature=0.1)):
        optimizer.compile(scripted.create_program(), scripted.create_examples(30))
    assert temperatures[True] == {0.6}
    assert 0.1 in temperatures[False]


def test_switching_doc_names_every_peer_argument():
    documented_names = set(re.findall(r"`(\w+)", SWITCHING_DOC.read_text()))
    assert {*CONSTRUCTOR_RULES, *COMPILE_RULES} <= documented_names


@pytest.mark.slow
@pytest.mark.parametrize("block_index", [0, 1], ids=["mipro", "gepa"])
def test_switching_doc_example_runs(block_index):
    class QuietOptimizer(HbBoPsOptimizer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, **QUIET)

    def score_with_feedback(gold, pred, trace=None, pred_name=None, pred_trace=None):
        return dspy.Prediction(score=float(scripted.metric(gold, pred)), feedback=f"The answer is {gold.answer}.")

    lm = scripted.create_scripted_lm()
    namespace = {
        "HbBoPsOptimizer": QuietOptimizer,
        "metric": score_with_feedback,
        "reflection_lm": lm,
        "program": scripted.create_program(),
        "trainset": scripted.create_examples(30),
        "valset": scripted.create_examples(20, start=30),
    }
    with dspy.context(lm=lm):
        exec(re.findall(r"```python\n(.*?)```", SWITCHING_DOC.read_text(), re.S)[block_index], namespace)
    assert 0 < namespace["optimizer"].result.metric_calls <= 260
    assert namespace["best"].score == pytest.approx(100 * namespace["optimizer"].result.score)
