"""Small searches and constructed results for the tests of reporting and tracking."""

import dataclasses

import numpy as np

from dspy_hbbops import select_prompt
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.events import RungScored, Step
from dspy_hbbops.core.outcome import Outcome, Usage
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.search_state import Choice, SearchState
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.core.statistics import PairedComparison
from dspy_hbbops.reporting.run_report import HeldOutExample, RetrievalMeasurement, RunReport
from dspy_hbbops.result import Result

INSTRUCTIONS = ["Answer.", "Answer with care.", "Guess."]
DEMO_SETS = [[{"question": f"q{index}", "answer": f"a{index}"}] for index in range(4)]
THRESHOLDS = np.random.default_rng(0).random((3, 4, 60))
# Each row has the expected label, the original's prediction and the winner's.
TEST_LABELS = [("a", "a", "a"), ("a", "b", "a"), ("b", "a", "b"), ("b", "b", "c"), ("b", "a", "a")]


def score_planted_prompt(prompt, example):
    accuracy = 0.2
    if prompt.instruction_index == 1:
        accuracy += 0.35
    if prompt.demo_set_index == 2:
        accuracy += 0.35
    return THRESHOLDS[prompt.instruction_index, prompt.demo_set_index, example] < accuracy


def run_search(score=score_planted_prompt, max_calls=300, instructions=INSTRUCTIONS, **options):
    """Search 12 prompts, of which i1-d2 is the best."""
    return select_prompt(instructions, DEMO_SETS, range(60), score, max_calls, **{"original": (0, 0), **options})


def create_choices(name, instruction_count, demo_set_count):
    instructions = [f"Do {index}." for index in range(instruction_count)]
    return PredictorChoices.from_values(name, instructions, [[{"q": index}] for index in range(demo_set_count)])


def build_result(space, candidates, example_count, score, get_tokens=lambda candidate: 0, **fields):
    """Return the result of scoring each of `candidates` on every example. The first is the winner."""
    candidates = list(map(Candidate, candidates))
    state = SearchState(space, example_count, choice=Choice(candidates[0]))
    for number, candidate in enumerate(candidates, start=1):
        usage = Usage(lm_calls=1, input_tokens=get_tokens(candidate))
        for index in range(example_count):
            outcome = Outcome(float(score(candidate, index)), usage=usage, detail=f"answer {index}")
            state.history.add_outcome(candidate, index, outcome)
        mean = state.history.get_prefix_mean(candidate).mean
        state.steps.append(Step(candidate, example_count, mean, metric_calls=number * example_count))
    metric_calls = state.steps[-1].metric_calls
    measured = state.history.get_prefix_mean(candidates[0])
    state.rungs.append(RungScored(tuple(state.steps), metric_calls, candidates[0], measured, estimate=None))
    return Result(RunReport(state, "constructed", metric_calls, **fields))


def replace_fields(result, **fields):
    return Result(dataclasses.replace(result.report, **fields))


def create_test_examples(rows=TEST_LABELS):
    def create_outcome(expected, predicted):
        detail = {"answer": f"long {predicted}", "prediction": {"reasoning": "Hm.", "label": predicted}}
        return Outcome(float(expected == predicted), detail=detail)

    return [
        HeldOutExample(
            f"text {index}", {"label": label}, create_outcome(label, original), create_outcome(label, winner)
        )
        for index, (label, original, winner) in enumerate(rows)
    ]


def build_grown_result(text="Be brief."):
    """The winner i2-d2 pairs a twice rewritten instruction with a recombined demo set.

    i3-d1 was scored only on training examples, and i2-d3 retrieves its demos. `text` is in every kind of text.
    """
    demos = [Demo({"q": f"demo {index} {text}"}, training_index=index) for index in range(3)]
    choices = PredictorChoices(
        "p", [f"Classify. {text}"], [[], demos[:2]], demo_set_origins={1: Origin(Operator.SAMPLED)}
    )
    space = SearchSpace([choices], original=(0, 0))
    space.add_instruction(0, "Classify. Refunds are billing.", Origin(Operator.REWRITTEN, Candidate((0, 1)), (5, 6)))
    space.add_instruction(
        0, f"Classify. Refunds are billing. {text}", Origin(Operator.REWRITTEN, Candidate((1, 1)), (7,))
    )
    space.add_demo_set(0, demos[1:], Origin(Operator.RECOMBINED, Candidate((0, 1))))
    space.add_instruction(0, "Guess.", Origin(Operator.REWRITTEN, Candidate((0, 1)), (5,)))
    space.add_demo_set(0, [], Origin(Operator.RETRIEVED, Candidate((2, 2))), retrieval_count=4)
    correct_counts = {(2, 2): 18, (0, 0): 6, (0, 1): 8, (1, 1): 13, (2, 1): 16, (0, 2): 10, (2, 3): 17}
    result = build_result(
        space,
        correct_counts,
        example_count=20,
        score=lambda candidate, index: index < correct_counts[candidate],
        get_tokens=lambda candidate: 50 + 100 * candidate.prompt_indices[0].demo_set_index,
        training_descriptions={index: f"ticket {index} {text}" for index in (5, 6, 7)},
        reflection_calls=3,
        test=PairedComparison.from_scores([1, 1, 1, 0, 0], [1, 0, 0, 1, 0]),
        test_examples=create_test_examples([*TEST_LABELS[:-1], ("b", text, text)]),
        retrieval=RetrievalMeasurement(4, PairedComparison.from_scores([1, 0], [1, 1]), False, input_tokens=350),
        notes=[text],
    )
    training_history = result.report.state.training_history
    for candidate, index in [((0, 1), 5), ((0, 1), 6), ((1, 2), 7), ((3, 1), 6)]:
        detail = {"answer": f"wrong {index} {text}", "feedback": f"feedback {index} {text}", "steps": {}}
        training_history.add_outcome(Candidate(candidate), index, Outcome(0.0, usage=Usage(1, 150), detail=detail))
    return result
