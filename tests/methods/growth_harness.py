"""Drives `GrowingSearch` on a synthetic task, without DSPy or the runtime."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.budget import get_baseline_size, get_final_sample_size
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.history import History, Trial
from dspy_hbbops.core.outcome import Failure, Outcome
from dspy_hbbops.core.prompt import Demo, Operator, Origin, Prompt
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.growth import AwaitRewrite, RewriteRequest
from dspy_hbbops.methods.pooled.method import Pooled
from dspy_hbbops.methods.pooled.schedule import get_default_max_rewrites, get_first_demo_counts

ORIGINAL_INSTRUCTION = "Answer."
REWRITE_MARKER = " Rule"


def count_rewrites(prompt: Prompt) -> int:
    return prompt.instruction.count(REWRITE_MARKER)


def draw_normal(*key: object) -> float:
    return random.Random(repr(key)).gauss()


def create_probit_task(get_quality: Callable[..., float], seed: int = 0) -> Callable[[list[Prompt], int], float]:
    """Returns a binary metric with noise from the example, the instructions and the demos. A point is about 0.025."""

    def score_prompts(prompts: list[Prompt], example: int) -> float:
        noise = 0.8 * draw_normal(seed, example)
        noise += 0.45 * draw_normal(seed, example, [prompt.instruction for prompt in prompts])
        noise += 0.4 * draw_normal(seed, example, [prompt.demo_set_index for prompt in prompts], "demos")
        return float(get_quality(*prompts) + noise > 0)

    return score_prompts


@dataclass
class GrowthHarness:
    """It is the search's `PoolGrower` too. Training example i has the id i, and validation examples follow them."""

    score_prompts: Callable[[list[Prompt], int], float | Failure]
    seed: int = 0
    predictor_count: int = 1
    n_examples: int = 100
    n_training_examples: int = 80
    max_demo_count: int = 32
    has_original: bool = True

    def __post_init__(self) -> None:
        predictors = [
            PredictorChoices(f"p{index}", [ORIGINAL_INSTRUCTION], [[]]) for index in range(self.predictor_count)
        ]
        self.root = Candidate([0, 0] * self.predictor_count)
        self.space = SearchSpace(predictors, original=self.root if self.has_original else None)
        self.history = History()
        self.training_history = History()
        self.trials: list[Trial] = []
        self.requests: list[RewriteRequest] = []
        self.call_count = 0
        self.max_calls = 0
        self.max_rewrites = 0
        self._demos = [
            Demo({"question": f"question {index}", "answer": "answer"}, training_index=index)
            for index in range(self.n_training_examples)
        ]

    @property
    def remaining_rewrites(self) -> int:
        return self.max_rewrites - len(self.requests)

    @property
    def winner_prompts(self) -> list[Prompt]:
        return list(self.space.get_prompts(self.choice.candidate).values())

    def get_max_demo_count(self, predictor_index: int) -> int:
        return self.max_demo_count

    def add_demo_set(self, parent, predictor_index, demo_count, retained_demos, rng) -> Candidate:
        shuffled = [self._demos[index] for index in rng.permutation(len(self._demos))[: 2 * demo_count]]
        demos = list(dict.fromkeys([*retained_demos, *shuffled]))[:demo_count]
        index = self.space.add_demo_set(predictor_index, demos, Origin(Operator.RECOMBINED, parent))
        return parent.replace_demo_set(predictor_index, index)

    def rewrite_instruction(self, request: RewriteRequest) -> Candidate | None:
        """Appends a rule to the instruction. The predictors take turns."""
        predictor_index = sum(len(choices.instructions) - 1 for choices in self.space.predictors) % self.predictor_count
        choices = self.space.predictors[predictor_index]
        instruction = self.space.get_prompts(request.parent)[choices.name].instruction
        instruction += f"{REWRITE_MARKER} {len(choices.instructions)}."
        origin = Origin(Operator.REWRITTEN, request.parent, request.training_indices)
        index = self.space.add_instruction(predictor_index, instruction, origin)
        return request.parent.replace_instruction(predictor_index, index)

    def run_search(
        self, max_calls: int, max_rewrites: int | None = None, initial_candidates: Sequence[Candidate] = (), **settings
    ) -> "GrowthHarness":
        """Runs as the search loop does. A second call resumes with the larger `max_calls`."""
        self.max_calls = max_calls
        self.max_rewrites = get_default_max_rewrites(max_calls) if max_rewrites is None else max_rewrites
        rng = np.random.default_rng(self.seed)
        if not self.history.evaluations:
            for predictor_index in range(self.predictor_count if self.max_demo_count else 0):
                for demo_count in get_first_demo_counts(max_calls):
                    self.add_demo_set(self.root, predictor_index, min(demo_count, self.max_demo_count), [], rng)
            if self.has_original:
                baseline = Trial(self.root, range(get_baseline_size(self.n_examples, max_calls)))
                self.call_count += len(baseline.examples)
                self._evaluate_trial(baseline)
        problem = Problem(
            space=self.space,
            history=self.history,
            n_examples=self.n_examples,
            max_calls=max_calls,
            calls_left=lambda: max(0, self.max_calls - self.call_count),
            rng=rng,
            encoder=None,
            grower=self,
            training_history=self.training_history,
            initial_candidates=initial_candidates,
            final_sample_size=get_final_sample_size(self.n_examples, max_calls),
        )
        search = Pooled(**settings).start(problem)
        self._run_actions(search)
        self.choice = search.choice()
        self.stop_reason = search.stop_reason
        return self

    def _run_actions(self, search) -> None:
        batches = deque()
        rewrites = deque()
        while (action := search.ask()) or batches:
            if isinstance(action, RewriteRequest):
                assert self.remaining_rewrites > 0
                self.requests.append(action)
                rewrites.append(action)
            elif isinstance(action, AwaitRewrite):
                search.tell_rewrite(self.rewrite_instruction(rewrites.popleft()))
            elif action:
                self.call_count += sum(len(trial.examples) for trial in action)
                assert self.call_count <= self.max_calls
                batches.append(action)
            else:
                batch = batches.popleft()
                for trial in batch:
                    self._evaluate_trial(trial)
                search.tell(batch)
        assert not rewrites

    def _evaluate_trial(self, trial: Trial) -> None:
        self.trials.append(trial)
        history = self.training_history if trial.is_training else self.history
        if trial.is_training:
            assert self.space.get_shown_examples(trial.candidate).isdisjoint(trial.examples)
        prompts = list(self.space.get_prompts(trial.candidate).values())
        for example in trial.examples:
            assert example not in history.evaluations.get(trial.candidate, ())
            value = self.score_prompts(prompts, example if trial.is_training else example + self.n_training_examples)
            outcome = Outcome(failure=value) if isinstance(value, Failure) else Outcome(value)
            history.add_outcome(trial.candidate, example, outcome)
