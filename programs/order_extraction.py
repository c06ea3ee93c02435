"""Copy out the product that a customer wants, and nothing else. Graded: token F1 against the product's words.

The messages are generated from model-written templates, which also name another product.
"""

import random
from collections.abc import Iterator
from typing import Any

import dspy
from _splits import split_generated
from dspy.evaluate.metrics import f1_score

from dspy_hbbops import local_lm

SIZES = ["", "", "small", "large", "long", "light"]
COLORS = ["red", "green", "black", "white", "grey", "yellow"]
GOODS = ["wool scarf", "rain coat", "desk lamp", "tea pot", "yoga mat", "backpack", "rug", "mirror", "bath towel"]
MESSAGES = [
    "No {other} for me, just a {product}.",
    "I ordered a {other}, but make it a {product}.",
    "Rather than a {other}, send a {product}.",
    "The {other} broke, so I want a {product}.",
    "I have a {other}, so I just need a {product}.",
    "Not the {other}, the {product} please.",
    "I will take the {product} instead of the {other}.",
    "Swap my {other} for a {product}.",
    "A {product} to go with my {other}, thanks.",
    "Forget the {other}. One {product} will do.",
]


class ExtractProduct(dspy.Signature):
    """Extract the product that the customer wants."""

    message: str = dspy.InputField()
    product: str = dspy.OutputField()


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    return f1_score(prediction.product, example.product)


def _generate_rows(rng: random.Random) -> Iterator[dict[str, str]]:
    for _ in range(500):
        item, other_item = rng.sample(GOODS, 2)
        product = f"{rng.choice(SIZES)} {rng.choice(COLORS)} {item}".strip()
        message = rng.choice(MESSAGES).format(product=product, other=f"{rng.choice(COLORS)} {other_item}")
        yield {"message": message, "product": product}


program = dspy.Predict(ExtractProduct)
trainset, testset = split_generated(_generate_rows(random.Random(0)), ["message"])
instructions = [
    "Copy the size, colour and name of the product that the customer asks for. Ignore what they own or reject.",
    "What is being ordered? Answer in a few words.",
    "Help the customer with their shopping.",
]
lm = local_lm("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=16)
