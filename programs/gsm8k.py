"""GSM8K: grade-school word problems, solved step by step.

Data: Cobbe et al., 2021, "Training Verifiers to Solve Math Word Problems". MIT license.
It comes from `openai/gsm8k` on the hub, or from a directory with train.jsonl and test.jsonl (`question`, `answer`).
"""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import datasets
import dspy
from _sources import Row, read_file, select_columns
from _splits import sample_splits

HUB_ID = "openai/gsm8k"
COLUMNS = ["question", "answer"]


class Solve(dspy.Signature):
    """Solve the problem. The answer is a number."""

    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


program = dspy.ChainOfThought(Solve)


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return _last_number(prediction.answer) == _last_number(example.answer)


def load(data: str | None = None, train_size: int = 400, test_size: int = 200) -> dict[str, Any]:
    def read_rows(split: str) -> list[Row]:
        if data:
            problems = read_file(Path(data, f"{split}.jsonl"), COLUMNS)
        else:
            problems = select_columns(datasets.load_dataset(HUB_ID, "main", split=split), COLUMNS, HUB_ID)
        return [_separate_answer(problem) for problem in problems]

    return sample_splits(read_rows, ["question"], train_size, test_size)


def _separate_answer(problem: Row) -> Row:
    reasoning, marker, answer = problem["answer"].rpartition("####")
    if not marker or _last_number(answer) is None:
        raise ValueError(f"The answer to {problem['question']!r} does not end in '#### <number>'.")
    plain_reasoning = re.sub(r"<<.*?>>", "", reasoning)
    return {**problem, "reasoning": plain_reasoning.strip(), "answer": answer.strip()}


def _last_number(text: str) -> Decimal | None:
    numbers = re.findall(r"(?:(?<!\d)-)?\d*\.?\d+", text.replace(",", "").replace("$", ""))
    return Decimal(numbers[-1]) if numbers else None
