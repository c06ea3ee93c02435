"""A candidate factory over real inputs and evaluators, without a search or a journal."""

import dspy

from dspy_hbbops import HbBoPsOptimizer
from dspy_hbbops.core.job_key import JobKey, JobKind
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank
from dspy_hbbops.teleprompt.candidates.factory import ProgramCandidateFactory
from dspy_hbbops.teleprompt.candidates.pool_builder import create_instruction_filter, create_original_space
from dspy_hbbops.teleprompt.candidates.rewriter import Rewriter
from dspy_hbbops.teleprompt.candidates.token_limits import compute_token_limits
from dspy_hbbops.teleprompt.evaluation_jobs import create_evaluator
from dspy_hbbops.teleprompt.inputs import validate_inputs
from tests.support.scripted import create_examples, create_program, create_scripted_lm, format_xml_reply, metric

REWRITE = "Check whether the last digit is divisible by two."


def reply_with(instruction):
    return lambda system, turns: format_xml_reply(proposed_instruction=instruction)


def answer_wrongly(system, turns):
    return format_xml_reply(**{name: "unsure" for name in ("digit", "answer") if f"<{name}>" in system}) or "?"


class FactoryHarness:
    """`options` are the optimizer's. The default task LM fails on every example."""

    def __init__(self, program=None, trainset=None, valset=None, metric=metric, lm=None, traces=None, **options):
        self.lm = lm or create_scripted_lm(answer_wrongly)
        options.setdefault("reflection_lm", create_scripted_lm(reply_with(REWRITE)))
        settings = HbBoPsOptimizer(metric, task_model=self.lm, **options).settings
        trainset = trainset or create_examples(40)
        valset = valset or create_examples(20, start=1000)
        self.inputs = inputs = validate_inputs(settings, program or create_program(), trainset, valset=valset)
        self.state = SearchState(create_original_space(inputs), inputs.n_examples)
        self.original = self.state.winner
        self.examples = list(map(inputs.data.get_training_example, range(inputs.data.training_count)))
        self.calls = {}
        predictors = inputs.student.predictors
        banks = {name: DemoBank(name, predictors[name].signature, self.examples, traces or {}) for name in predictors}
        limits = {name: compute_token_limits(inputs, name) for name in predictors}
        filters = {name: create_instruction_filter(inputs, name) for name in predictors}
        self._evaluator = create_evaluator(inputs, inputs.student, lm=self.lm)
        reflector = create_evaluator(inputs, inputs.student, lm=inputs.models.reflection_lm)
        rewriter = Rewriter(inputs, self.state, reflector, banks, filters)
        self.factory = ProgramCandidateFactory(inputs, self.state, banks, limits, rewriter, self.calls)

    @property
    def reflection_texts(self):
        """The user message of each reflection request."""
        return [turns[-1] for _, turns in self.inputs.models.reflection_lm.engine.requests]

    def evaluate(self, candidate, training_indices):
        binding = [(prompt.instruction, prompt.demos) for prompt in self.state.space.get_prompts(candidate).values()]
        for index in training_indices:
            outcome = self._evaluator.evaluate_with_feedback(binding, self.examples[index])
            self.state.training_history.add_outcome(candidate, index, outcome)

    def rewrite(self, training_indices=(0, 1, 2), parent=None):
        request = RewriteRequest(parent or self.original, tuple(training_indices))
        self.evaluate(request.parent, training_indices)
        key = JobKey.for_candidate(JobKind.REWRITE, request.parent, f"{len(self.calls)}-")
        job = self.factory.create_rewrite_job(key, request)
        self.calls[key] = job.function(*job.arguments)
        return self.factory.add_rewrite(request, self.calls[key])

    def get_prompt(self, candidate):
        [prompt] = self.state.space.get_prompts(candidate).values()
        return prompt


def create_text_examples(texts):
    return [dspy.Example(number=text, answer="odd").with_inputs("number") for text in texts]
