"""The task that several examples share: a word's first letter, on a small local model."""

import calendar

import dspy

from dspy_hbbops import BriefAdapter, local_lm

dspy.configure(lm=local_lm("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=32), adapter=BriefAdapter())

program = dspy.Predict("word -> letter")
words = [*calendar.month_name[1:], *calendar.day_name, "apple", "bread", "cloud", "river", "green", "horse", "violin"]
rows = [{"word": word, "letter": word[0]} for word in words]
trainset = rows[::2]
testset = rows[1::2]


def metric(example, prediction):
    return prediction.letter.lower() == example.letter.lower()
