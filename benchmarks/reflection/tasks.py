"""Three tasks with model-written data, whose rules only the labels and the metric's feedback reveal."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dspy

TRAIN_COUNT = 60
VALIDATION_COUNT = 60
TEST_COUNT = 60
FIRST_NAMES = ["Amara", "Bruno", "Chloe", "Dmitri", "Elena", "Farid", "Greta", "Hiro", "Ines", "Jonas", "Kavya", "Liam"]
LAST_NAMES = [
    "Okafor",
    "Silva",
    "Martin",
    "Volkov",
    "Rossi",
    "Haddad",
    "Lind",
    "Sato",
    "Costa",
    "Weber",
    "Rao",
    "Byrne",
]
CITIES = ["Athens", "Berlin", "Dublin", "Lisbon", "Madrid", "Oslo", "Paris", "Prague"]
GREETINGS = [
    "Hi, this is {first} {last} from {city}.",
    "{first} {last} here, just arrived from {city}.",
    "I came from {city}; my name is {first} {last}.",
]
PRODUCTS = ["lamp", "kettle", "router", "backpack", "monitor", "blender", "headset", "chair", "camera", "printer"]
MESSAGES_BY_DESK = {
    "amber": [
        "I was charged twice for the {}.",
        "Where is my refund for the {}?",
        "The invoice for my {} shows the wrong price.",
        "My card was declined when I paid for the {}.",
    ],
    "cobalt": [
        "My {} has not arrived yet.",
        "The courier left my {} at the wrong house.",
        "Can you ship the {} to my office instead?",
        "The tracking link for my {} shows nothing.",
    ],
    "jade": [
        "The {} stopped working after a day.",
        "There is a crack in my new {}.",
        "A part of the {} snapped off.",
        "My {} makes a strange noise and smells burnt.",
    ],
    "slate": [
        "Do you sell the {} in black?",
        "When will the {} be back in stock?",
        "How heavy is the {} in your catalog?",
        "Which {} would you recommend for a student?",
    ],
}
OPENINGS = ["", "Hello. ", "Quick question. "]
# By verdict: the policy, and the expenses that it applies to.
POLICIES = {
    "approve": ("Ground transport and books are approved", ["a taxi", "a train ticket", "a bus pass", "a textbook"]),
    "review": ("Flights and hotels go to review", ["a flight", "a hotel room", "a plane ticket", "a night at a motel"]),
    "reject": ("Food and drink are rejected", ["lunch", "a team dinner", "coffee", "a bottle of wine"]),
}


class Task(NamedTuple):
    program: dspy.Module
    trainset: list[dspy.Example]
    valset: list[dspy.Example]
    testset: list[dspy.Example]


def score_with_feedback(
    gold: dspy.Example, pred: dspy.Prediction, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
) -> Any:
    """Exact match. Only a call for a predictor's feedback gets the rule, because MIPROv2 expects a number."""
    score = float(pred.answer.strip().rstrip(".") == gold.answer)
    if pred_name is None:
        return score
    feedback = "Correct." if score else f"The answer is {gold.answer}."
    if not score and gold.answer in POLICIES:
        policy, _ = POLICIES[gold.answer]
        feedback += f" {policy}, whatever the amount."
    return dspy.Prediction(score=score, feedback=feedback)


def iter_badges() -> Iterator[tuple[str, str]]:
    """A format that has to be inferred from the labels: the feedback gives no hint."""
    for greeting, first, last, city in itertools.product(GREETINGS, FIRST_NAMES, LAST_NAMES, CITIES):
        yield greeting.format(first=first, last=last, city=city), f"{last.upper()}, {first} ({city})"


def iter_tickets() -> Iterator[tuple[str, str]]:
    """Labels whose meaning has to be inferred from the examples."""
    for desk, messages in MESSAGES_BY_DESK.items():
        for opening, message, product in itertools.product(OPENINGS, messages, PRODUCTS):
            yield opening + message.format(product), desk


def iter_expenses() -> Iterator[tuple[str, str]]:
    """A policy that the feedback states, one rule at a time."""
    for verdict, (_, items) in POLICIES.items():
        for item, name, amount in itertools.product(items, FIRST_NAMES, (12, 35, 60, 140, 310)):
            yield f"{name} claims ${amount} for {item}.", verdict


TASKS: dict[str, tuple[str, Callable[[], Iterator[tuple[str, str]]]]] = {
    "badges": ("Write the visitor's name badge.", iter_badges),
    "tickets": ("Route the message to a desk: amber, cobalt, jade or slate.", iter_tickets),
    "expenses": ("Decide on the expense claim: approve, review or reject.", iter_expenses),
}


def create_task(name: str) -> Task:
    instruction, iter_rows = TASKS[name]
    rows = random.Random(0).sample(list(iter_rows()), TRAIN_COUNT + VALIDATION_COUNT + TEST_COUNT)
    examples = [dspy.Example(text=text, answer=answer).with_inputs("text") for text, answer in rows]
    return Task(
        program=dspy.Predict(dspy.Signature("text -> answer", instruction)),
        trainset=examples[:TRAIN_COUNT],
        valset=examples[TRAIN_COUNT:-TEST_COUNT],
        testset=examples[-TEST_COUNT:],
    )
