"""A program, a metric and a held-out split, from a signature and a data file."""

import logging
import unicodedata
from pathlib import Path
from typing import Any

import dspy
from dspy.evaluate.metrics import f1_score

from dspy_hbbops.cli.data_file import read_data_file
from dspy_hbbops.cli.options import MetricName
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.examples import compute_input_key

logger = logging.getLogger(__name__)

MIN_TRAINING_INPUTS = 4
DEFAULT_TEST_FRACTION = 0.2
# Each test example costs two calls, so this many cost as much as a `light` search.
MAX_DEFAULT_TEST_SIZE = 200
# An output with fewer rows than this for each distinct value is free text, not a class label.
MIN_ROWS_PER_CLASS = 2


def score_exact_match(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return all(_strip_text(prediction[name]) == label for name, label in example.labels().items())


def score_case_insensitive_match(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return all(_fold_text(prediction[name]) == _fold_text(label) for name, label in example.labels().items())


def score_token_f1(example: dspy.Example, prediction: dspy.Prediction) -> float:
    scores = [f1_score(str(prediction[name]), str(label)) for name, label in example.labels().items()]
    return sum(scores) / len(scores)


METRICS = {
    MetricName.EXACT: score_exact_match,
    MetricName.IGNORE_CASE: score_case_insensitive_match,
    MetricName.F1: score_token_f1,
}


def create_signature_task(
    signature_text: str,
    data_path: Path,
    instruction: str | None = None,
    metric: MetricName = MetricName.EXACT,
    test_size: int | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Return the names that a task file would define."""
    signature = _parse_signature(signature_text, instruction)
    examples = [
        dspy.Example(row).with_inputs(*signature.input_fields) for row in read_data_file(data_path, signature, encoding)
    ]
    if metric is MetricName.EXACT:
        for name in signature.output_fields:
            _warn_about_label_spellings(name, [example[name] for example in examples])
    trainset, testset = split_test_set(examples, test_size)
    return {
        "program": dspy.Predict(signature),
        "metric": METRICS[metric],
        "trainset": trainset,
        "testset": testset or None,
    }


def split_test_set(
    examples: list[dspy.Example], test_size: int | None
) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Hold out the inputs with the lowest digests, so that the split depends neither on row order nor on the seed."""
    keys = list(map(compute_input_key, examples))
    examples_by_key = dict(zip(keys, examples, strict=True))
    input_count = len(examples_by_key)
    if test_size is None:
        test_size = min(max(1, round(DEFAULT_TEST_FRACTION * input_count)), MAX_DEFAULT_TEST_SIZE)
    if input_count < test_size + MIN_TRAINING_INPUTS:
        raise InputError(
            f"The data has {input_count:,} distinct inputs; expected at least {test_size + MIN_TRAINING_INPUTS:,}: "
            f"{test_size:,} for the test (--test-size) and {MIN_TRAINING_INPUTS} to optimize on."
        )
    test_examples = {key: examples_by_key[key] for key in sorted(examples_by_key)[:test_size]}
    trainset = [example for key, example in zip(keys, examples, strict=True) if key not in test_examples]
    return trainset, list(test_examples.values())


def _warn_about_label_spellings(field_name: str, values: list[Any]) -> None:
    """An exact match treats two spellings as two classes, which no prompt can tell apart."""
    labels = dict.fromkeys(value for value in values if isinstance(value, str))
    if MIN_ROWS_PER_CLASS * len(labels) > len(values):
        return
    first_spellings: dict[str, str] = {}
    for label in labels:
        first_spelling = first_spellings.setdefault(_fold_text(unicodedata.normalize("NFKC", label)).rstrip("."), label)
        if first_spelling != label:
            logger.warning(
                "The field %r has the labels %r and %r, which --metric exact treats as different classes.",
                field_name,
                first_spelling,
                label,
            )
            return


def _parse_signature(text: str, instruction: str | None) -> type[dspy.Signature]:
    example = '"text -> category" or "question, context -> answer: int"'
    try:
        signature = dspy.Signature(text, instruction)
    except (SyntaxError, ValueError, TypeError, NameError, AttributeError) as error:
        raise InputError(f"Cannot parse --signature {text!r}: {error}. Expected a form such as {example}.") from error
    if not signature.input_fields or not signature.output_fields:
        raise InputError(f"--signature {text!r} needs an input and an output field, as in {example}.")
    return signature


def _strip_text(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _fold_text(value: Any) -> Any:
    return " ".join(value.casefold().split()) if isinstance(value, str) else value
