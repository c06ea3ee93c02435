"""Five tasks with short inputs and outputs, read from a directory. README.md describes its layout."""

import random
import re
from pathlib import Path
from typing import Any, NamedTuple

import dspy
import pandas as pd

INTENT_COUNT = 12
# Run time is proportional to tokens, so longer inputs are left out.
MAX_INPUT_WORDS = 10
INSTRUCTIONS = {
    "banking": "Give the category of the bank customer's query.",
    "antonyms": "Write the opposite of the word.",
    "negation": "Negate the sentence.",
    "second_word_letter": "Write the second letter of the word.",
    "larger_animal": "Write the larger of the two animals.",
}


class SplitSizes(NamedTuple):
    train: int
    validation: int
    test: int


class Task(NamedTuple):
    program: dspy.Predict
    trainset: list[dspy.Example]
    valset: list[dspy.Example]
    testset: list[dspy.Example]


def match_words(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return _split_words(prediction.output) == _split_words(example.output)


def load_task(name: str, data_directory: Path, sizes: SplitSizes, seed: int) -> Task:
    """Draw three disjoint sets from the published training file. `seed` selects the examples, not the intents."""
    signature = dspy.Signature("input -> output", INSTRUCTIONS[name])
    if name == "banking":
        rows = pd.read_csv(data_directory / "banking77/train.csv", names=["input", "output"], header=0)
        intents = sorted(random.Random(0).sample(sorted(set(rows["output"])), INTENT_COUNT))
        rows = rows[rows["output"].isin(intents)]
        signature = signature.with_updated_fields("output", desc=f"One of: {', '.join(intents)}")
    else:
        rows = pd.read_json(data_directory / f"instruction-induction/{name}.train.jsonl", lines=True, dtype=str)
    rows = rows[rows["input"].str.split().str.len() <= MAX_INPUT_WORDS].drop_duplicates("input")
    records = rows.sample(frac=1, random_state=seed).to_dict("records")
    if len(records) < sum(sizes):
        raise ValueError(f"Task {name!r} has {len(records)} usable rows, and {sizes} needs {sum(sizes)}.")
    examples = [dspy.Example(record).with_inputs("input") for record in records]
    validation_end = sizes.train + sizes.validation
    return Task(
        program=dspy.Predict(signature),
        trainset=examples[: sizes.train],
        valset=examples[sizes.train : validation_end],
        testset=examples[validation_end : sum(sizes)],
    )


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
