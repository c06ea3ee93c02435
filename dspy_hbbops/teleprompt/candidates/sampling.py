"""Drawing demo sets from a bank."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dspy_hbbops.core.prompt import Demo, format_demo
from dspy_hbbops.methods.pooled.schedule import get_first_demo_counts
from dspy_hbbops.teleprompt.candidates.demo_bank import DemoBank, DemoRef, shuffle_refs
from dspy_hbbops.teleprompt.inputs import CompileInputs

# The sizes of a fixed pool's sets, in turn. Larger sets tend to score higher, so they occur more often.
FIXED_POOL_SIZES = (16, 4, 32, 8, 1, 8, 32, 2, 16, 4, 16, 32, 8)
# Successive sequences may hold this fraction of traces, in turn.
TRACE_FRACTIONS = (1.0, 0.0, 0.5, 1.0)


def get_content_key(demos: Iterable[Demo]) -> tuple[str, ...]:
    """Return a key that is equal for sets that render to the same prompt."""
    return tuple(demo.text for demo in demos)


def sample_first_sets(
    inputs: CompileInputs, name: str, bank: DemoBank, max_tokens: float, is_format_1: bool, rng: np.random.Generator
) -> list[list[DemoRef]]:
    """Return the generated demo sets of the first pool, no two of which render to the same prompt."""
    set_count = inputs.max_choice_counts[name][1] - 1 if name in inputs.demo_predictor_names else 0
    original_demos = inputs.student.predictors[name].demos
    # A student that comes with demos may be better without.
    empty_sets: list[list[DemoRef]] = [[]] if original_demos and set_count > 1 else []
    set_count -= len(empty_sets)
    attempt_count = 4 * set_count + 6
    if inputs.is_demo_count_searched:
        sizes = get_first_demo_counts(inputs.max_calls) if inputs.is_growing else FIXED_POOL_SIZES
        drawn_sets = iter_nested_sets(bank, itertools.islice(itertools.cycle(sizes), attempt_count), max_tokens, rng)
    else:
        drawn_sets = iter_capped_sets(bank, attempt_count, inputs.max_traces, inputs.max_labeled, rng)
    known_keys: set[tuple[object, ...]] = {(), tuple(map(format_demo, original_demos))}
    demo_sets: list[list[DemoRef]] = []
    for drawn_refs in drawn_sets:
        refs = trim_demo_set(bank, drawn_refs, max_tokens)
        # Format 1 told a trace from an equal labeled example.
        key = tuple(refs) if is_format_1 else get_content_key(map(bank.get_demo, refs))
        if key not in known_keys and len(demo_sets) < set_count:
            known_keys.add(key)
            demo_sets.append(refs)
        if len(demo_sets) == set_count:
            break
    return empty_sets + demo_sets


def iter_capped_sets(
    bank: DemoBank, attempt_count: int, max_traces: int, max_labeled: int, rng: np.random.Generator
) -> Iterator[list[DemoRef]]:
    """Yield sets in cycles of six: traces, labeled examples, a mix, that mix reordered, traces, and a short set."""
    answer_field = list(bank.signature.output_fields)[-1]
    all_classes = {bank.get_output(ref, answer_field) for ref in bank.demos}
    trace_classes = {bank.get_output(ref, answer_field) for ref in bank.trace_refs}
    if max_labeled and len(trace_classes) < min(2, len(all_classes)):
        # Traces of a model that always gives one answer would teach only that answer.
        max_traces = min(max_traces, max(1, max_labeled // 2))
    trace_counts = (max_traces, 0, math.ceil(max_traces / 2), None, max_traces, max_traces)
    refs: list[DemoRef] = []
    for attempt in range(attempt_count):
        step = attempt % len(trace_counts)
        if (trace_count := trace_counts[step]) is None:
            refs = shuffle_refs(refs, rng)
        else:
            refs = bank.draw_demos(trace_count, max_labeled, rng) or bank.draw_demos(max_traces, 0, rng)
        if step == len(trace_counts) - 1:
            refs = bank.draw_demos(max_traces // 2, max_labeled // 2, rng)
        yield refs


def iter_nested_sets(
    bank: DemoBank, sizes: Iterable[int], max_tokens: float, rng: np.random.Generator
) -> Iterator[list[DemoRef]]:
    """Yield one set of each size. Until a size repeats, they are prefixes of one sequence, for prompt caches."""
    trace_fractions = itertools.cycle(TRACE_FRACTIONS if bank.labeled_refs else [1.0])
    trace_fraction = next(trace_fractions)
    sequence: list[DemoRef] = []
    used_sizes: set[int] = set()
    for size in sizes:
        if size in used_sizes:
            trace_fraction = next(trace_fractions)
            sequence = []
            used_sizes.clear()
        used_sizes.add(size)
        if size > len(sequence):
            sequence = extend_demo_set(bank, sequence, size, math.ceil(trace_fraction * size), size, max_tokens, rng)
        yield sequence[:size]


def extend_demo_set(
    bank: DemoBank,
    initial_refs: Sequence[DemoRef],
    size: int,
    max_traces: int,
    max_labeled: int,
    max_tokens: float,
    rng: np.random.Generator,
) -> list[DemoRef]:
    """Append demos to `initial_refs`, up to `size` and `max_tokens`. Every prefix is as class-balanced as possible.

    Traces are preferred, up to `max_traces`. A set that holds a labeled example has at most `max_labeled` demos.
    """
    chosen: dict[int, DemoRef] = {}
    class_counts: Counter[str | None] = Counter()
    trace_count = 0
    token_count = 0

    def get_class(ref: DemoRef) -> str | None:
        return bank.label_field and bank.get_output(ref, bank.label_field)

    def is_allowed(ref: DemoRef) -> bool:
        if ref.training_index in chosen or (ref.is_trace and trace_count >= max_traces):
            return False
        has_room = len(chosen) < max_labeled or (ref.is_trace and trace_count == len(chosen))
        return has_room and token_count + bank.estimate_tokens(ref) <= max_tokens

    def iter_options() -> Iterator[DemoRef]:
        yield from initial_refs
        queues: dict[str | None, list[DemoRef]] = {}
        for ref in [*shuffle_refs(bank.trace_refs, rng), *shuffle_refs(bank.labeled_refs, rng)]:
            queues.setdefault(get_class(ref), []).append(ref)
        while queues:
            # Ties are broken at random, so that the order of the classes has no period for a model to copy.
            min_count = min(class_counts[label] for label in queues)
            labels = [label for label in queues if class_counts[label] == min_count]
            label = labels[rng.integers(len(labels))] if min_count else labels[0]
            yield queues[label].pop(0)
            if not queues[label]:
                del queues[label]

    for ref in iter_options():
        if len(chosen) >= size:
            break
        if is_allowed(ref):
            chosen[ref.training_index] = ref
            class_counts[get_class(ref)] += 1
            trace_count += 1 if ref.is_trace else 0
            token_count += bank.estimate_tokens(ref)
    return list(chosen.values())


def trim_demo_set(bank: DemoBank, refs: Sequence[DemoRef], max_tokens: float) -> list[DemoRef]:
    """Drop the demos that would take the set past `max_tokens`."""
    retained_refs = []
    for ref in refs:
        if bank.estimate_tokens(ref) <= max_tokens:
            max_tokens -= bank.estimate_tokens(ref)
            retained_refs.append(ref)
    return retained_refs
