"""ARC: multiple-choice science questions. `--set subset=ARC-Easy` selects the easier ones on the hub.

Data: Clark et al., 2018, "Think you have Solved Question Answering? Try ARC, the AI2 Reasoning Challenge".
CC BY-SA 4.0. It comes from `allenai/ai2_arc` on the hub, or from a directory with train.jsonl and test.jsonl that have
the hub's columns (`question`, `choices`, `answerKey`).
"""

from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

import datasets
import dspy
from _sources import Row, read_file, select_columns
from _splits import sample_splits

HUB_ID = "allenai/ai2_arc"
COLUMNS = ["question", "choices", "answerKey"]


class Choose(dspy.Signature):
    """Answer the science question with the letter of the right choice."""

    question: str = dspy.InputField()
    choices: str = dspy.InputField()
    answer: Literal["A", "B", "C", "D", "E"] = dspy.OutputField()


program = dspy.Predict(Choose)


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return prediction.answer == example.answer


def load(
    data: str | None = None, subset: str = "ARC-Challenge", train_size: int = 400, test_size: int = 200
) -> dict[str, Any]:
    def read_rows(split: str) -> list[Row]:
        if data:
            questions = read_file(Path(data, f"{split}.jsonl"), COLUMNS)
        else:
            questions = select_columns(datasets.load_dataset(HUB_ID, subset, split=split), COLUMNS, HUB_ID)
        return [_label_choices_with_letters(question) for question in questions]

    return sample_splits(read_rows, ["question", "choices"], train_size, test_size)


def _label_choices_with_letters(row: Row) -> Row:
    """Some questions number their choices."""
    labels = [str(label) for label in row["choices"]["label"]]
    if row["answerKey"] not in labels:
        raise ValueError(f"The answer to {row['question']!r} is {row['answerKey']!r}, which is not among {labels}.")
    choices = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, row["choices"]["text"], strict=False)]
    answer = ascii_uppercase[labels.index(row["answerKey"])]
    return {"question": row["question"], "choices": "\n".join(choices), "answer": answer}
