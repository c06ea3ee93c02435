"""The demos that one predictor's sets are drawn from: labeled examples, and passing traces of the teacher."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import dspy
import numpy as np

from dspy_hbbops.core.prompt import Demo
from dspy_hbbops.teleprompt.labeled_demos import create_labeled_demo
from dspy_hbbops.teleprompt.prompt_tokens import estimate_demo_tokens
from dspy_hbbops.teleprompt.traces import decode_demo

# Looking this far into a shuffled list is enough to find a class that a small set lacks.
CLASS_LOOKAHEAD = 64
MAX_LABEL_CHARACTERS = 80
# An output field holds class labels if at least this fraction of its values occur more than once.
MIN_REPEATED_FRACTION = 0.3


class DemoRef(NamedTuple):
    """A training example, and whether the demo is its trace or its label."""

    training_index: int
    is_trace: bool


class DemoBank:
    """One predictor's demos.

    Args:
        name: The predictor's name.
        signature: The predictor's signature.
        examples: The training examples.
        traces: By training index, the encoded trace of each predictor.
        get_source_key: Returns the input key of a training example.
    """

    def __init__(
        self,
        name: str,
        signature: type[dspy.Signature],
        examples: Sequence[dspy.Example],
        traces: Mapping[int, Any],
        get_source_key: Callable[[int], str | None] = lambda training_index: None,
    ) -> None:
        self.signature = signature
        self.demos: dict[DemoRef, dspy.Example] = {}
        for index, example in enumerate(examples):
            if (labeled_demo := create_labeled_demo(signature, example)) is not None:
                self.demos[DemoRef(index, is_trace=False)] = labeled_demo
            if name in traces.get(index, ()):
                self.demos[DemoRef(index, is_trace=True)] = decode_demo(traces[index][name], signature, example)
        self.trace_refs = [ref for ref in self.demos if ref.is_trace]
        self.labeled_refs = [ref for ref in self.demos if not ref.is_trace]
        self._wrapped_demos = {
            ref: Demo(fields, get_source_key(ref.training_index), ref.training_index, ref.is_trace)
            for ref, fields in self.demos.items()
        }
        self._token_counts: dict[DemoRef, int] = {}

    def get_demo(self, ref: DemoRef) -> Demo:
        return self._wrapped_demos[ref]

    def get_output(self, ref: DemoRef, field_name: str) -> str:
        """Return an output in a form that is equal for demos of one class."""
        return str(self.demos[ref].get(field_name)).strip().casefold()

    def estimate_tokens(self, ref: DemoRef) -> int:
        if ref not in self._token_counts:
            self._token_counts[ref] = estimate_demo_tokens(self.signature, self.demos[ref])
        return self._token_counts[ref]

    def draw_demos(self, max_traces: int, max_labeled: int, rng: np.random.Generator) -> list[DemoRef]:
        """Draw up to `max_traces` traces, and fill up to `max_labeled` demos with labeled examples, mixing the answers.

        Format 1 runs that were interrupted before the search rely on this exact use of `rng`.
        """
        answer_field = list(self.signature.output_fields)[-1]
        chosen: dict[int, DemoRef] = {}
        class_counts: Counter[str] = Counter()
        for refs, size in ((self.trace_refs, max_traces), (self.labeled_refs, max_labeled)):
            shuffled_refs = shuffle_refs(refs, rng)[: size + CLASS_LOOKAHEAD]
            classes = {
                ref: self.get_output(ref, answer_field) for ref in shuffled_refs if ref.training_index not in chosen
            }
            while classes and len(chosen) < size:
                ref = min(classes, key=lambda option: class_counts[classes[option]])
                chosen[ref.training_index] = ref
                class_counts[classes.pop(ref)] += 1
        return shuffle_refs(list(chosen.values()), rng)

    @functools.cached_property
    def label_field(self) -> str | None:
        """The output field with the most classes, or None if no output is a label."""
        class_counts = {}
        for name in self.signature.output_fields:
            # A trace and the label of one example are not two occurrences.
            outputs = {ref.training_index: self.get_output(ref, name) for ref in self.demos if name in self.demos[ref]}
            counts = Counter(outputs.values())
            repeated_count = sum(count for count in counts.values() if count > 1)
            is_short = all(len(output) <= MAX_LABEL_CHARACTERS for output in counts)
            if len(counts) > 1 and is_short and repeated_count >= MIN_REPEATED_FRACTION * len(outputs):
                class_counts[name] = len(counts)
        return max(class_counts, key=class_counts.__getitem__, default=None)


def shuffle_refs(refs: Sequence[DemoRef], rng: np.random.Generator) -> list[DemoRef]:
    return [refs[index] for index in rng.permutation(len(refs))]
