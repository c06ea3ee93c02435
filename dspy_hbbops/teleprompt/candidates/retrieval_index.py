"""Choosing the demos that go into a predictor's retrieval index."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import dspy
import numpy as np

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.surrogates.encoders import DEFAULT_ENCODER, EncoderSpec
from dspy_hbbops.teleprompt.demo_index import DemoFields, DemoIndex, compute_duplicate_key, format_input_texts
from dspy_hbbops.teleprompt.demo_retriever import DemoRetriever, set_retriever
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.labeled_demos import create_labeled_demo
from dspy_hbbops.teleprompt.program_template import copy_program
from dspy_hbbops.teleprompt.prompt_tokens import MAX_DEMO_TOKENS

# With retrieval=None the user has not asked for an index, so its embedding time is bounded.
MAX_DEFAULT_INDEX_SIZE = 5_000


class IndexExamples(NamedTuple):
    """Indices into the trainset. `scored` are validation examples, which are retrieved only after the scoring."""

    unscored: list[int]
    scored: list[int]


class PredictorIndex(NamedTuple):
    """`unscored_count` demos at the start of the index may be retrieved while validation examples are scored."""

    demo_index: DemoIndex
    unscored_count: int
    max_demo_count: int


def has_unscored_examples(inputs: CompileInputs) -> bool:
    """Return whether at least two training examples are outside the validation set."""
    data = inputs.data
    training_keys = set(map(data.get_training_key, range(data.training_count)))
    return len(training_keys.difference(data.datasets.validation_keys or ())) >= 2


def select_index_examples(inputs: CompileInputs, n_examples: int) -> IndexExamples:
    """Return the trainset examples for the index, given that `n_examples` validation examples are scored."""
    datasets = inputs.data.datasets
    split = inputs.data.split
    if datasets.validation_keys is None:
        scored = split.validation[:n_examples]
        excluded_keys = {datasets.train_keys[index] for index in scored}
    else:
        scored = []
        excluded_keys = set(datasets.validation_keys)
    # Shuffled, so that a truncated index is a random sample. Training examples come first because they have the traces.
    shuffled = np.random.default_rng(inputs.settings.seed).permutation(len(datasets.trainset)).tolist()
    ordered = dict.fromkeys([*split.demos, *shuffled])
    unscored = [index for index in ordered if datasets.train_keys[index] not in excluded_keys]
    if inputs.settings.retrieval is None:
        unscored = unscored[:MAX_DEFAULT_INDEX_SIZE]
    return IndexExamples(unscored, scored)


def create_predictor_index(
    inputs: CompileInputs, name: str, examples: IndexExamples, traces: Mapping[int, DemoFields]
) -> PredictorIndex | None:
    """Return None if the predictor has no usable demos. `traces` are keyed by index into the trainset."""
    signature = inputs.student.predictors[name].signature
    trainset = inputs.data.datasets.trainset
    demos: dict[int, Any] = {}
    if inputs.max_labeled:
        labeled_demos = {index: create_labeled_demo(signature, trainset[index]) for part in examples for index in part}
        demos = {index: demo for index, demo in labeled_demos.items() if demo is not None}
    max_demo_count = inputs.max_labeled if demos else inputs.max_traces
    # Any neighbor may be a trace, so traces are indexed only if a set of nothing but traces is within their cap.
    if inputs.max_traces >= max_demo_count:
        demos.update(traces)
    unscored_demos, scored_demos = ([demos[index] for index in part if index in demos] for part in examples)
    input_fields = _select_input_fields(signature, unscored_demos)
    distinct_demos = _remove_duplicates(unscored_demos, input_fields)
    if not _has_distinct_texts(distinct_demos.values(), input_fields):
        return None
    unscored_count = len(distinct_demos)
    for key, demo in _remove_duplicates(scored_demos, input_fields).items():
        distinct_demos.setdefault(key, demo)
    index = DemoIndex(list(distinct_demos.values()), input_fields, inputs.settings.encoder)
    return PredictorIndex(index, unscored_count, min(max_demo_count, unscored_count))


def build_nearest_neighbor_program(
    student: dspy.Module, examples: Sequence[dspy.Example], count: int = 4, encoder: EncoderSpec = DEFAULT_ENCODER
) -> dspy.Module:
    """Return a copy of `student` that uses the `count` nearest labeled examples as demos. It makes no LM call.

    Raises:
        InputError: If the encoder cannot be loaded, or the examples fit no predictor.
    """
    program = copy_program(student)
    has_retriever = False
    for predictor in program.predictors():
        demos = [demo for example in examples if (demo := create_labeled_demo(predictor.signature, example))]
        input_fields = _select_input_fields(predictor.signature, demos)
        distinct_demos = list(_remove_duplicates(demos, input_fields).values())
        if _has_distinct_texts(distinct_demos, input_fields):
            index = DemoIndex(distinct_demos, input_fields, encoder)
            index.build_search(show_progress=True)
            predictor.demos = []
            set_retriever(
                predictor, DemoRetriever(index, predictor.signature, count, MAX_DEMO_TOKENS, len(index.demos))
            )
            has_retriever = True
    if not has_retriever:
        raise InputError("No predictor has labeled examples with text inputs to retrieve.")
    return program


def _select_input_fields(signature: type[dspy.Signature], demos: Sequence[DemoFields]) -> list[str]:
    """Return the inputs that most demos have. Labeled examples lack those that the program computes."""
    counts = Counter(name for demo in demos for name in signature.input_fields if name in demo)
    return [name for name in signature.input_fields if 2 * counts[name] > len(demos)]


def _remove_duplicates(demos: Iterable[DemoFields], input_fields: Sequence[str]) -> dict[bytes, DemoFields]:
    distinct_demos: dict[bytes, DemoFields] = {}
    for demo in demos:
        distinct_demos.setdefault(compute_duplicate_key(demo, input_fields), demo)
    return distinct_demos


def _has_distinct_texts(demos: Iterable[DemoFields], input_fields: Sequence[str]) -> bool:
    """Return False if a text encoder cannot tell the demos apart, as when their only input is an image."""
    texts = (format_input_texts(demo, input_fields) for demo in demos)
    first_texts = next(texts, None)
    return any(other_texts != first_texts for other_texts in texts)
