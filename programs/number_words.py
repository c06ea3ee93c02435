"""Write a spelled-out number from 100 to 999 in digits. Exact match, on generated data."""

from typing import Any

import dspy
from _splits import split_generated

from dspy_hbbops import local_lm

UNITS = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class WriteDigits(dspy.Signature):
    """Write the number in digits."""

    words: str = dspy.InputField()
    digits: str = dspy.OutputField()


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return prediction.digits.strip() == example.digits


def _spell_number(number: int) -> str:
    hundreds, tens, units = map(int, str(number))
    remainder = TEENS[units] if tens == 1 else f"{TENS[tens]}-{UNITS[units]}".strip("-")
    return f"{UNITS[hundreds]} hundred" + (f" and {remainder}" if remainder else "")


program = dspy.Predict(WriteDigits)
trainset, testset = split_generated(
    ({"words": _spell_number(number), "digits": str(number)} for number in range(100, 1000)), ["words"]
)
instructions = [
    "Convert the English number to exactly three digits: hundreds, tens, units. Use 0 for an empty place.",
    "Which number is this?",
    "Rewrite the text more briefly.",
]
lm = local_lm("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=8)
