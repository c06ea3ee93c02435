"""A program with two predictors for the scripted task."""

import dspy

from tests.support.compiling import create_reply_function, get_input_numbers
from tests.support.scripted import GOOD_INSTRUCTION, format_xml_reply, get_parity, hash_to_unit_interval


class Pipeline(dspy.Module):
    def __init__(self):
        self.first = dspy.Predict("number -> hint")
        self.second = dspy.ChainOfThought("number, hint -> answer")

    def forward(self, number):
        return self.second(number=number, hint=self.first(number=number).hint)


@create_reply_function
def generate_pipeline_reply(system, turns):
    """Each step adds to the accuracy if it has its own good instruction."""
    if "<answer>" not in system:
        return format_xml_reply(hint="sharp" if "Hint well." in system else "vague")
    number = get_input_numbers((system, turns))[-1]
    accuracy = 0.15 + 0.4 * ("sharp" in turns[-1]) + 0.4 * (GOOD_INSTRUCTION in system)
    is_correct = hash_to_unit_interval(system, turns) < accuracy
    return format_xml_reply(plan="Hm.", answer=get_parity(number if is_correct else number + 1))
