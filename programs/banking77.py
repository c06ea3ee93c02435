"""Banking77: name which of 77 intents an online-banking query has.

Data: Casanueva et al., 2020, "Efficient Intent Detection with Dual Sentence Encoders". CC BY 4.0.
It comes from the authors' repository, or from a directory with their train.csv and test.csv (`text`, `category`). Their
hub copy is a loading script, which `datasets` no longer runs.
"""

from typing import Any

import dspy
from _sources import read_file
from _splits import sample_splits

URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return _words(prediction.category) == _words(example.category)


def load(data: str | None = None, train_size: int = 400, test_size: int = 200) -> dict[str, Any]:
    rows = {split: read_file(f"{data or URL}/{split}.csv", ["text", "category"]) for split in ("train", "test")}
    categories = sorted({row["category"] for row in rows["train"]})
    if unknown_categories := sorted({row["category"] for row in rows["test"]}.difference(categories)):
        raise ValueError(f"test.csv has categories that train.csv lacks: {unknown_categories}.")

    class Classify(dspy.Signature):
        """Give the category of the bank customer's query."""

        text: str = dspy.InputField()
        # With a Literal, the adapter would repeat all 77 names after each query, where no prefix cache can hold them.
        category: str = dspy.OutputField(desc=f"One of: {', '.join(categories)}")

    return {"program": dspy.Predict(Classify), **sample_splits(rows.__getitem__, ["text"], train_size, test_size)}


def _words(category: str) -> list[str]:
    return category.lower().replace("_", " ").strip(" .?").split()
