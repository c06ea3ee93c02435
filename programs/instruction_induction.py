"""The eight instruction-induction tasks of the HbBoPs paper, chosen with `--set task=antonyms`.

The paper's other two tasks are gsm8k.py and arc.py.

Data: Honovich et al., 2022, "Instruction Induction: From Few Examples to Natural Language Task Descriptions".
Apache-2.0. `object_counting` and `word_unscrambling` are BIG-bench's (Srivastava et al., 2022, Apache-2.0), as recast
by Chen et al., 2023, "InstructZero". It comes from these authors' repositories, or from a directory with
TASK.train.jsonl and TASK.test.jsonl (`input`, `output`).
"""

import json
import re
from pathlib import Path
from typing import Any

import datasets
import dspy
from _sources import Row, read_file, select_columns
from _splits import sample_splits

HONOVICH = "https://raw.githubusercontent.com/orhonovich/instruction-induction/main/data/raw"
INSTRUCT_ZERO = (
    "https://raw.githubusercontent.com/Lichang-Chen/InstructZero/dd942752338496d87a8ec38fe6ece3cee26f8806"
    "/InstructZero/experiments/data/instruction_induction/raw"
)
TASKS = {
    "antonyms": (HONOVICH, "Write the opposite of the word."),
    "larger_animal": (HONOVICH, "Write the larger of the two animals."),
    "negation": (HONOVICH, "Negate the sentence."),
    "object_counting": (INSTRUCT_ZERO, "Count the items. Answer in digits."),
    "orthography_starts_with": (HONOVICH, "Write the words of the sentence that start with the letter in brackets."),
    "second_word_letter": (HONOVICH, "Write the second letter of the word."),
    "sentiment": (HONOVICH, "Say whether the film review is positive or negative."),
    "word_unscrambling": (INSTRUCT_ZERO, "Rearrange the letters into an English word."),
}
PUBLISHED_SPLITS = {"train": "induce", "test": "execute"}
COLUMNS = ["input", "output"]


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return _words(prediction.output) == _words(example.output)


def load(
    data: str | None = None, task: str = "antonyms", train_size: int = 400, test_size: int = 200
) -> dict[str, Any]:
    if task not in TASKS:
        raise ValueError(f"There is no task {task!r}. Choose from: {', '.join(TASKS)}.")
    repository, instruction = TASKS[task]

    def read_rows(split: str) -> list[Row]:
        if data:
            return read_file(Path(data, f"{task}.{split}.jsonl"), COLUMNS)
        return _read_published_file(f"{repository}/{PUBLISHED_SPLITS[split]}/{task}.json")

    program = dspy.Predict(dspy.Signature("input -> output", instruction))
    return {"program": program, **sample_splits(read_rows, ["input"], train_size, test_size)}


def _read_published_file(url: str) -> list[Row]:
    # The examples are the values of one object, which the JSON loader would turn into thousands of columns.
    [document] = datasets.Dataset.from_text(url, sample_by="document")
    return select_columns(json.loads(document["text"])["examples"].values(), COLUMNS, url)


def _words(text: str) -> list[str]:
    """Unlike `dspy.evaluate.normalize_text`, this keeps articles: "a" and "the" are answers here."""
    return re.findall(r"\w+", text.lower())
