"""The demo task: name the city that a travel desk files a request under, which is where the trip starts.

The program's own instruction does not say which of a request's two cities is expected, so its wrong answers are the
other city, not malformed replies. The requests are generated from model-written templates.
"""

import re
from itertools import permutations
from typing import Any

import dspy
from _splits import split_generated

from dspy_hbbops import local_lm

CITIES = ["Athens", "Berlin", "Dublin", "Lisbon", "London", "Madrid", "Milan", "Oslo", "Paris", "Prague", "Rome"]
REQUESTS = [
    "I need a flight from {origin} to {destination}.",
    "Get me to {destination} from {origin}.",
    "Leaving {origin} for {destination} on Monday.",
    "I land in {destination} after leaving {origin}.",
    "I'm in {origin} and must reach {destination}.",
    "{origin} to {destination}, one way.",
    "Any trains to {destination} out of {origin}?",
    "I'm visiting {destination}, starting in {origin}.",
    "My meeting is in {destination} but I live in {origin}.",
    "Take me to {destination}. I'm in {origin}.",
    "How do I get to {destination} from {origin}?",
    "Arriving in {destination}, departing {origin}.",
    "I'm moving to {destination} from {origin}.",
    "Stuck in {origin}, need to be in {destination}.",
]


class FindCity(dspy.Signature):
    """Name the city in the travel request."""

    request: str = dspy.InputField()
    city: str = dspy.OutputField()


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    """Any wording counts, as long as the right city is the only one of `CITIES` in it."""
    return set(re.findall(r"\w+", prediction.city.title())).intersection(CITIES) == {example.city}


program = dspy.Predict(FindCity)
trainset, testset = split_generated(
    (
        {"request": request.format(origin=origin, destination=destination), "city": origin}
        for request in REQUESTS
        for origin, destination in permutations(CITIES, 2)
    ),
    ["request"],
)
lm = local_lm(max_tokens=6)
# The same model rewrites the instruction, which takes more tokens than a city's name. On a CPU, a rewrite takes
# seconds, so their number is capped.
options = {"max_metric_calls": 240, "max_reflection_calls": 4, "prompt_model": local_lm(max_tokens=64)}
