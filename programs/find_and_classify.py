"""A pipeline of two predictors: find what was drawn in a sentence, then say what kind of thing it is. Exact match.

The sentences are generated from model-written templates. Each example also names the thing, so it can serve as a
labeled demo for either predictor; only the category is scored.
"""

from typing import Any

import dspy
from _splits import split_generated
from dspy.evaluate import EM

from dspy_hbbops import local_lm

THINGS = {
    "animal": [
        "horse",
        "rabbit",
        "tiger",
        "goat",
        "frog",
        "whale",
        "sparrow",
        "fox",
        "camel",
        "spider",
        "wolf",
        "seal",
    ],
    "food": ["pizza", "carrot", "banana", "cake", "sandwich", "lemon", "sausage", "pie", "pear", "waffle", "bun"],
    "vehicle": ["bus", "truck", "train", "bicycle", "tractor", "ferry", "taxi", "jeep", "scooter", "tram", "van"],
    "tool": ["hammer", "wrench", "drill", "shovel", "chisel", "rake", "screwdriver", "spade", "knife", "clamp"],
}
SENTENCES = [
    "The teacher drew a {} on the board.",
    "After school, a boy drew a {} with chalk.",
    "A {} is what my aunt drew in the garden.",
    "While it rained, the twins drew a {}.",
    "On the back of a letter she drew a {}.",
    "We drew a big {} for the poster.",
    "The nurse sat by the window and drew a {}.",
    "He drew a {} and gave it to his uncle.",
    "In the library, a student drew a tiny {}.",
]


class Find(dspy.Signature):
    """Name the thing that was drawn."""

    sentence: str = dspy.InputField()
    thing: str = dspy.OutputField()


class Classify(dspy.Signature):
    """Is the thing an animal, food, vehicle or tool?"""

    thing: str = dspy.InputField()
    category: str = dspy.OutputField()


class FindAndClassify(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.find = dspy.Predict(Find)
        self.classify = dspy.Predict(Classify)

    def forward(self, sentence: str) -> dspy.Prediction:
        return self.classify(thing=self.find(sentence=sentence).thing)


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return EM(prediction.category, [example.category])


program = FindAndClassify()
trainset, testset = split_generated(
    (
        {"sentence": sentence.format(thing), "thing": thing, "category": category}
        for category, things in THINGS.items()
        for thing in things
        for sentence in SENTENCES
    ),
    ["sentence"],
)
instructions = {
    "find": [
        "Copy the one noun that says what was drawn. Leave out who drew it and where.",
        "What is in the picture?",
        "Pick a word from the sentence.",
    ],
    "classify": [
        "An animal is alive, food is eaten, a vehicle carries people and a tool is held. Which is this thing?",
        "What kind of thing is this?",
        "Choose one: tool, vehicle, food, animal.",
    ],
}
lm = local_lm("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=12)
