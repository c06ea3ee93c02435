"""The candidates that a growing search asks for: rewritten instructions and new demo sets."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Outcome
from dspy_hbbops.core.prompt import Demo, Operator, Origin
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.methods.growth import RewriteRequest
from dspy_hbbops.runtime.job import Job
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank, DemoRef
from dspy_hbbops.teleprompt.candidates.rewriter import Rewriter
from dspy_hbbops.teleprompt.candidates.sampling import TRACE_FRACTIONS, extend_demo_set, get_content_key
from dspy_hbbops.teleprompt.candidates.token_limits import TokenLimits, find_overflowing_candidates
from dspy_hbbops.teleprompt.inputs import CompileInputs

MAX_DRAW_ATTEMPTS = 5
SAMPLED_DEMO_COUNT = 64


class ProgramCandidateFactory:
    """Implements `runtime.pool_growth.CandidateFactory`. `calls` are the journal's."""

    def __init__(
        self,
        inputs: CompileInputs,
        state: SearchState,
        banks: Mapping[str, DemoBank],
        limits: Mapping[str, TokenLimits],
        rewriter: Rewriter,
        calls: Mapping[JobKey, Outcome],
    ) -> None:
        self._inputs = inputs
        self._state = state
        self._banks = list(banks.values())
        self._limits = list(limits.values())
        self._rewriter = rewriter
        self._calls = calls
        self.n_training_examples = inputs.data.training_count if inputs.data.datasets.can_separate else 0
        self.max_rewrites = inputs.max_rewrites

    def get_max_demo_count(self, predictor_index: int) -> int:
        inputs = self._inputs
        bank = self._banks[predictor_index]
        if inputs.predictor_names[predictor_index] not in inputs.demo_predictor_names or not bank.demos:
            return 0
        example_count = len({ref.training_index for ref in bank.demos})
        max_count = max(min(inputs.max_traces, len(bank.trace_refs)), min(inputs.max_labeled, example_count))
        max_tokens = self._get_max_tokens(predictor_index)
        if math.isinf(max_tokens):
            return max_count
        token_counts = [bank.estimate_tokens(ref) for ref in list(bank.demos)[:SAMPLED_DEMO_COUNT]]
        if min(token_counts) > max_tokens:
            return 0
        return min(max_count, max(1, int(max_tokens // statistics.median_low(token_counts))))

    def add_demo_set(
        self,
        parent: Candidate,
        predictor_index: int,
        demo_count: int,
        retained_demos: Sequence[Demo],
        rng: np.random.Generator,
    ) -> Candidate | None:
        inputs = self._inputs
        space = self._state.space
        bank = self._banks[predictor_index]
        if (max_count := self.get_max_demo_count(predictor_index)) == 0:
            return None
        size = min(demo_count, max_count)
        max_tokens = self._get_max_tokens(predictor_index)
        # The user's own demos are not in the bank, and a stored set can only refer to the bank.
        retained_refs = [
            DemoRef(demo.training_index, demo.is_trace) for demo in retained_demos if demo.training_index is not None
        ]
        known_keys = set(map(get_content_key, space.predictors[predictor_index].demo_sets))
        for _ in range(MAX_DRAW_ATTEMPTS):
            max_traces = min(inputs.max_traces, self._draw_trace_count(bank, size, retained_refs, rng))
            refs = extend_demo_set(bank, retained_refs, size, max_traces, inputs.max_labeled, max_tokens, rng)
            demos = list(map(bank.get_demo, refs))
            if get_content_key(demos) not in known_keys:
                origin = Origin(Operator.RECOMBINED if retained_refs else Operator.SAMPLED, parent)
                return parent.replace_demo_set(predictor_index, space.add_demo_set(predictor_index, demos, origin))
        return None

    def get_demo(self, predictor_index: int, training_index: int, is_trace: bool) -> Demo:
        return self._banks[predictor_index].get_demo(DemoRef(training_index, is_trace))

    def create_rewrite_job(self, key: JobKey, request: RewriteRequest) -> Job:
        return self._rewriter.create_job(key, request)

    def add_rewrite(self, request: RewriteRequest, outcome: Outcome) -> Candidate | None:
        return self._rewriter.add_rewrite(request, outcome)

    def get_notes(self) -> list[str]:
        """Return notes for the summary, after the search."""
        return self._rewriter.get_notes(self._calls)

    def _draw_trace_count(
        self, bank: DemoBank, size: int, retained_refs: Sequence[DemoRef], rng: np.random.Generator
    ) -> int:
        """A set that continues another keeps its fraction of traces."""
        if not bank.labeled_refs or size > self._inputs.max_labeled:
            return size
        if retained_refs:
            return math.ceil(size * statistics.fmean(ref.is_trace for ref in retained_refs))
        return math.ceil(size * rng.choice(TRACE_FRACTIONS))

    def _get_max_tokens(self, predictor_index: int) -> float:
        """After an overflow, sets are limited to half its size, or to a smaller set that has not overflowed."""
        overflowing_candidates = find_overflowing_candidates(self._state)
        overflow_sizes = []
        for candidate in overflowing_candidates:
            sizes = [self._estimate_set_tokens(candidate, index) for index in range(len(self._banks))]
            # An outcome does not name the predictor that overflowed.
            if 0 < sizes[predictor_index] == max(sizes):
                overflow_sizes.append(sizes[predictor_index])
        max_tokens = self._limits[predictor_index].demos
        if not overflow_sizes:
            return max_tokens
        fitting_candidates = self._state.history.evaluations.keys() - overflowing_candidates
        fitting_sizes = [self._estimate_set_tokens(candidate, predictor_index) for candidate in fitting_candidates]
        smaller_sizes = [size for size in fitting_sizes if size < min(overflow_sizes)]
        return min(max_tokens, max([min(overflow_sizes) / 2, *smaller_sizes]))

    def _estimate_set_tokens(self, candidate: Candidate, predictor_index: int) -> int:
        demo_set_index = candidate.prompt_indices[predictor_index].demo_set_index
        demos = self._state.space.predictors[predictor_index].demo_sets[demo_set_index]
        refs = [DemoRef(demo.training_index, demo.is_trace) for demo in demos if demo.training_index is not None]
        return sum(map(self._banks[predictor_index].estimate_tokens, refs))
