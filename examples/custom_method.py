"""Compose a method from the public parts, and run it on a synthetic score. It needs no LM and no download."""

import random

from sklearn.feature_extraction.text import HashingVectorizer

from dspy_hbbops import Prompt, select_prompt
from dspy_hbbops.parts import UCB, GaussianProcess, Hyperband, ModelProposer, rbf, separate

# Hyperband with eta=3, with proposals from UCB on an RBF GP over instruction and demo embeddings.
method = Hyperband(ModelProposer(GaussianProcess(separate, kernel=rbf), UCB(kappa=1.0)), b_min=10, eta=3)

instructions = ["Answer.", "Answer briefly.", "Add the numbers.", "Add the numbers, and check the sum."]
demo_sets = [[{"question": f"{term} + {term}", "answer": 2 * term} for term in range(size)] for size in range(5)]


def score_prompt(prompt: Prompt, example: int) -> bool:
    """Stands in for a model and a metric: asking for a check helps, and so does each demo."""
    accuracy = 0.3 + 0.3 * ("check" in prompt.instruction) + 0.08 * len(prompt.demos)
    return random.Random(example).random() < accuracy


def encode_word_counts(texts: list[str]) -> list[list[float]]:
    return HashingVectorizer(n_features=16, token_pattern=r"\w+").transform(texts).toarray().tolist()


result = select_prompt(instructions, demo_sets, range(90), score_prompt, 900, method, encoder=encode_word_counts)
print(result)
