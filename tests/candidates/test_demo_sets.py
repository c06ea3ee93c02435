import dspy
import numpy as np
import pytest
from dspy import lm15

from dspy_hbbops.core.prompt import Demo, Operator
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.sampling import iter_nested_sets, sample_first_sets
from dspy_hbbops.teleprompt.labeled_demos import has_complete_labels
from dspy_hbbops.teleprompt.prompt_tokens import (
    MAX_DEMO_TOKENS,
    MEDIA_TOKENS,
    estimate_prompt_tokens,
    get_context_window,
)
from tests.candidates.harness import FactoryHarness, answer_wrongly, create_text_examples, reply_with
from tests.support.scripted import create_examples, create_program, create_scripted_lm

SIGNATURE = create_program().signature


def create_traces(examples):
    """Traces that equal the labeled examples."""
    return {
        index: {"self": {"fields": {"number": "number"}, "values": {"answer": example.answer}}}
        for index, example in enumerate(examples)
    }


def add_demo_set(harness, demo_count, retained_demos=(), seed=0):
    return harness.factory.add_demo_set(harness.original, 0, demo_count, retained_demos, np.random.default_rng(seed))


def get_demos(harness, candidate):
    return harness.state.space.predictors[0].demo_sets[candidate.prompt_indices[0].demo_set_index]


def estimate_tokens(harness, candidate):
    prompt = harness.get_prompt(candidate)
    return estimate_prompt_tokens(SIGNATURE, prompt.instruction, prompt.demos)


def create_overflowing_lm(is_too_long):
    def respond(system, turns):
        if is_too_long(turns):
            raise lm15.ContextLengthError("Too long.")
        return answer_wrongly(system, turns)

    return create_scripted_lm(respond)


def test_nested_sets_share_prefix_until_size_repeats():
    bank = DemoBank("self", SIGNATURE, create_examples(100), {})
    sets = list(iter_nested_sets(bank, [8, 2, 32, 8], MAX_DEMO_TOKENS, np.random.default_rng(0)))
    assert list(map(len, sets)) == [8, 2, 32, 8]
    assert sets[:2] == [sets[2][:8], sets[2][:2]]
    assert sets[3] != sets[0]


@pytest.mark.parametrize("seed", range(3))
def test_nested_sets_cover_rare_classes_of_any_output(seed):
    labels = ["common"] * 300 + ["a", "b", "c"]
    examples = [dspy.Example(text=str(n), label=label, reason=f"Reason {n}.") for n, label in enumerate(labels)]
    bank = DemoBank("self", dspy.Signature("text -> label, reason"), examples, {})
    [refs] = iter_nested_sets(bank, [4], MAX_DEMO_TOKENS, np.random.default_rng(seed))
    assert {bank.demos[ref].label for ref in refs} == {"common", "a", "b", "c"}


def test_fixed_pool_has_sizes_from_1_to_32():
    harness = FactoryHarness(grow=False)
    bank = DemoBank("self", SIGNATURE, harness.examples, {})
    sets = sample_first_sets(harness.inputs, "self", bank, MAX_DEMO_TOKENS, False, np.random.default_rng(0))
    assert set(map(len, sets)) == {1, 2, 4, 8, 16, 32}


@pytest.mark.parametrize(("is_format_1", "expected_count"), [(False, 2), (True, 4)])
def test_first_sets_merge_trace_with_equal_label_except_in_format_1(is_format_1, expected_count):
    inputs = FactoryHarness(max_bootstrapped_demos=1, max_labeled_demos=1, grow=False).inputs
    bank = DemoBank("self", SIGNATURE, create_examples(2), create_traces(create_examples(2)))
    sets = sample_first_sets(inputs, "self", bank, MAX_DEMO_TOKENS, is_format_1, np.random.default_rng(0))
    assert len(sets) == expected_count


def test_new_set_starts_with_retained_demos_and_balances_classes():
    harness = FactoryHarness()
    retained_demos = get_demos(harness, add_demo_set(harness, 3))
    child = add_demo_set(harness, 10, [Demo({"number": "1", "answer": "provided"}), *retained_demos])
    demos = get_demos(harness, child)
    assert demos[:3] == retained_demos
    assert sorted(demo.fields["answer"] for demo in demos) == ["even"] * 5 + ["odd"] * 5
    assert harness.state.space.predictors[0].demo_set_origins[2].operator is Operator.RECOMBINED


def test_new_set_is_never_a_known_one():
    harness = FactoryHarness()
    assert add_demo_set(harness, 3, get_demos(harness, add_demo_set(harness, 3))) is None


@pytest.mark.parametrize(("max_traces", "max_labeled"), [(2, 5), (5, 2), (0, 3), (3, 0)])
def test_new_sets_respect_explicit_caps(max_traces, max_labeled):
    traces = create_traces(create_examples(40))
    harness = FactoryHarness(traces=traces, max_bootstrapped_demos=max_traces, max_labeled_demos=max_labeled)
    sets = [get_demos(harness, add_demo_set(harness, 32, seed=seed)) for seed in range(8)]
    assert harness.factory.get_max_demo_count(0) == max(max_traces, max_labeled)
    assert {len(demos) for demos in sets} == {max(max_traces, max_labeled)}
    assert max(sum(demo.is_trace for demo in demos) for demos in sets) == max_traces


def test_new_set_stays_within_demo_token_limit():
    harness = FactoryHarness(trainset=create_text_examples(f"{index} {'word ' * 400}" for index in range(40)))
    assert harness.factory.get_max_demo_count(0) == 7
    assert len(get_demos(harness, add_demo_set(harness, 32))) == 7


def test_new_set_stays_within_known_context_window():
    lm = create_scripted_lm()
    lm.engine.context_window = 800
    harness = FactoryHarness(lm=lm)
    assert 100 < estimate_tokens(harness, add_demo_set(harness, 32)) < 400


def test_longest_instruction_and_largest_set_fit_max_prompt_tokens():
    replies = iter(f"{'Look. ' * count}" for count in range(40, 0, -5))
    lm = create_scripted_lm(lambda system, turns: reply_with(next(replies))(system, turns))
    harness = FactoryHarness(reflection_lm=lm, max_prompt_tokens=120)
    child = next(filter(None, (harness.rewrite() for _ in range(8))))
    pairing = child.replace_demo_set(0, add_demo_set(harness, 32).prompt_indices[0].demo_set_index)
    assert 100 < estimate_tokens(harness, pairing) <= 120


def test_overflow_halves_max_demo_count():
    harness = FactoryHarness(lm=create_overflowing_lm(lambda turns: len(turns) > 20))
    harness.evaluate(add_demo_set(harness, 16), [0, 1])
    assert harness.factory.get_max_demo_count(0) == 8
    assert len(get_demos(harness, add_demo_set(harness, 32, seed=1))) in (7, 8)


def test_overflow_of_one_example_keeps_max_demo_count():
    harness = FactoryHarness(lm=create_overflowing_lm(lambda turns: f"\n{harness.examples[0].number}\n" in turns[-1]))
    harness.evaluate(add_demo_set(harness, 4), [0, 1, 2])
    assert harness.factory.get_max_demo_count(0) == 32


@pytest.mark.parametrize(
    ("signature", "answer", "expected"),
    [
        ("number -> answer", "odd", True),
        ("number -> reasoning, answer", "odd", False),
        ("number, context -> answer", "odd", False),
        ("number -> answer", ["odd", "uneven"], False),
        ("number -> answer", "", False),
    ],
)
def test_has_complete_labels(signature, answer, expected):
    examples = [dspy.Example(number="1", answer=answer)]
    assert has_complete_labels([dspy.Signature(signature)], examples) is expected


def test_context_window_of_known_model():
    assert get_context_window(dspy.LM("openai/gpt-4o-mini")) == 128_000


def test_token_estimate_counts_image_at_fixed_size():
    demo = {"scan": dspy.Image(f"data:image/png;base64,{'A' * 100_000}"), "answer": "odd", "unused": "x" * 4000}
    token_count = estimate_prompt_tokens(dspy.Signature("scan: dspy.Image -> answer"), "", [demo])
    assert MEDIA_TOKENS < token_count < MEDIA_TOKENS + 30


def test_token_estimate_counts_each_cjk_character():
    assert estimate_prompt_tokens(SIGNATURE, "我的包裹" * 10, []) == 40
