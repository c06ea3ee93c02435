"""Keep a rule in the instruction, bound the prompt's length, and leave one predictor unchanged."""

import dspy
from _spelling import metric, trainset

from dspy_hbbops import HbBoPsOptimizer


class Speller(dspy.Module):
    def __init__(self):
        super().__init__()
        self.spell = dspy.Predict("word -> letter")
        self.check = dspy.Predict(dspy.Signature("word, guess -> letter", "Correct the guess of the first letter."))

    def forward(self, word):
        return self.check(word=word, guess=self.spell(word=word).letter)


optimizer = HbBoPsOptimizer(
    metric,
    max_metric_calls=60,
    required_text={"spell": "Answer with one character."},
    max_prompt_tokens=120,
    frozen_predictors=["check"],
)
best = optimizer.compile(Speller(), trainset)
print("spell:", best.spell.signature.instructions, len(best.spell.demos))
print("check:", best.check.signature.instructions, len(best.check.demos))
