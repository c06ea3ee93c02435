"""The same search for any function that scores a prompt on an example. This one is synthetic, and calls no model."""

import random

from dspy_hbbops import select_prompt

instructions = ["Translate.", "Translate into French.", "Translate into French. Give one word."]
demo_sets = [[], [{"input": "cat", "output": "chat"}], [{"input": "dog", "output": "chien"}] * 2]


def score_prompt(prompt, example):
    """Yours would send prompt.instruction, prompt.demos and the example to a model, and grade the reply."""
    accuracy = 0.2 + len(prompt.instruction) / 100 + 0.1 * len(prompt.demos)
    return random.Random(example).random() < accuracy


result = select_prompt(instructions, demo_sets, range(200), score_prompt, max_metric_calls=400)
print(result)
print(result.best.instruction_index, result.best.demo_set_index)
