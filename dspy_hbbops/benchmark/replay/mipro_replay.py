"""DSPy's own MIPROv2 search, with a score table in place of the model."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import dspy
import numpy as np

from dspy_hbbops.benchmark.mipro import PoolMIPROv2, suppress_peer_logs
from dspy_hbbops.benchmark.replay.table_replay import Answer, Replay
from dspy_hbbops.core.candidate import AxisKind, Candidate


class MiproPreset(NamedTuple):
    instruction_count: int
    demo_set_count: int
    example_count: int
    trial_count: int


# `light` and `medium`, by the metric calls that they make.
MIPRO_PRESETS = {650: MiproPreset(3, 6, 100, 10), 2130: MiproPreset(5, 12, 300, 18)}
# A trial scores 35 examples and repeated evaluations are free, so budget / 20 trials exhaust the budget.
MIN_CALLS_PER_TRIAL = 20


class BudgetExhausted(BaseException):
    """Not an Exception, which MIPROv2 would turn into a score of 0."""


class TableEvaluator:
    """Scores programs from a table and charges for distinct evaluations.

    Attributes:
        results_by_trial_count: What MIPROv2 would return, and at what cost, with num_trials = 0, 1, 2... It ends by
            scoring its best minibatch mean in full, so one long run gives its answer for every budget.
    """

    def __init__(self, replay: Replay, choices: Sequence[Sequence[Any]], max_calls: float) -> None:
        self.results_by_trial_count: list[Answer] = []
        self._replay = replay
        self._choices = choices
        self._max_calls = max_calls
        self._is_evaluated = np.zeros(replay.validation.shape, dtype=bool)
        self._minibatch_scores: dict[Candidate, list[float]] = {}
        self._fully_evaluated: list[Candidate] = []

    @property
    def call_count(self) -> int:
        return int(self._is_evaluated.sum())

    def __call__(self, program: dspy.Module, devset: list[int], callback_metadata: Any) -> dspy.Prediction:
        candidate = self.get_candidate(program)
        self._is_evaluated[self._replay.table.rows[candidate], devset] = True
        if self.call_count > self._max_calls and self.results_by_trial_count:
            raise BudgetExhausted
        score = self._compute_score(candidate, devset)
        if callback_metadata["metric_key"] == "eval_minibatch":
            self._minibatch_scores.setdefault(candidate, []).append(score)
            # MIPROv2 does not count its first full evaluation, of the student, as done.
            means = {
                other: sum(scores) / len(scores)
                for other, scores in self._minibatch_scores.items()
                if other not in self._fully_evaluated[1:]
            }
            self._add_result(max(means, key=means.__getitem__, default=candidate))
        else:
            self._fully_evaluated.append(candidate)
            if not self.results_by_trial_count:
                self._add_result(candidate)
        return dspy.Prediction(score=score)

    def get_candidate(self, program: dspy.Module) -> Candidate:
        """Each instruction and each single demo of the program is an index into `choices`, as text."""
        indices = [
            int(text)
            for predictor in program.predictors()
            for text in (predictor.signature.instructions, *predictor.demos)
        ]
        parts = [choices[index] for choices, index in zip(self._choices, indices, strict=True)]
        return Candidate(np.hstack(parts).tolist())

    def _compute_score(self, candidate: Candidate, examples: Any = slice(None)) -> float:
        """Rounded as `dspy.Evaluate` rounds."""
        return round(100 * float(self._replay.validation[self._replay.table.rows[candidate], examples].mean()), 2)

    def _add_result(self, last_candidate: Candidate) -> None:
        missing_count = int(np.count_nonzero(~self._is_evaluated[self._replay.table.rows[last_candidate]]))
        winner = max([*self._fully_evaluated, last_candidate], key=self._compute_score)
        self.results_by_trial_count.append(Answer(winner, self.call_count + missing_count))


def generate_mipro_answers(replay: Replay, budgets: Sequence[int]) -> Iterator[Answer]:
    """Search the whole pool, with as many trials as each budget pays for."""
    max_calls = max(budgets)
    evaluator, _ = search_table(replay, trial_count=max_calls // MIN_CALLS_PER_TRIAL, max_calls=max_calls)
    results = evaluator.results_by_trial_count
    for budget in budgets:
        yield next((result for result in reversed(results) if result.calls <= budget), results[0])


def run_mipro_preset(replay: Replay, preset_calls: int) -> Answer:
    """Search a random part of a grid, of the size that the preset would generate."""
    preset = MIPRO_PRESETS[preset_calls]
    max_choice_counts = {AxisKind.INSTRUCTION: preset.instruction_count, AxisKind.DEMO_SET: preset.demo_set_count}
    evaluator, _ = search_table(replay, preset.trial_count, max_choice_counts=max_choice_counts)
    return evaluator.results_by_trial_count[-1]


def search_table(
    replay: Replay, trial_count: int, max_calls: float = math.inf, max_choice_counts: dict[AxisKind, int] | None = None
) -> tuple[TableEvaluator, dspy.Module | None]:
    """Run MIPROv2 on the choices in random order, which makes the student's own prompt random too."""
    space = replay.table.space
    rng = np.random.default_rng([replay.seed, 2])
    # MIPROv2 searches a product. A pool that is not one becomes a list of instructions.
    choices: list[Any] = [space.sample(space.size, rng)]
    kinds = [AxisKind.INSTRUCTION]
    if space.allowed is None:
        kinds = [axis.kind for axis in space.axes]
        limits = max_choice_counts or {}
        choices = [rng.permutation(size)[: limits.get(kind)] for kind, size in zip(kinds, space.shape, strict=True)]
    instructions = []
    demo_sets = []
    for kind, axis_choices in zip(kinds, choices, strict=True):
        index_texts = list(map(str, range(len(axis_choices))))
        if kind is AxisKind.INSTRUCTION:
            instructions.append(index_texts)
        else:
            demo_sets.append([[text] for text in index_texts])
    program = dspy.Module()
    program.steps = [dspy.Predict(dspy.Signature("input -> output", "0")) for _ in instructions]
    for predictor, predictor_demo_sets in zip(program.steps, demo_sets, strict=False):
        predictor.demos = predictor_demo_sets[0]
    evaluator = TableEvaluator(replay, choices, max_calls)
    optimizer = PoolMIPROv2(
        instructions,
        demo_sets,
        wrap_evaluate=lambda _: evaluator,
        metric=None,
        prompt_model="unused",
        task_model="unused",
        seed=replay.seed,
    )
    examples = list(range(replay.example_count))
    # MIPROv2 raises ValueError once it has scored every prompt of a small pool in full.
    with suppress_peer_logs(), contextlib.suppress(BudgetExhausted, ValueError):
        return evaluator, optimizer.compile(program, trainset=examples, valset=examples, num_trials=trial_count)
    return evaluator, None
