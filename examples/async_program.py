"""Optimize an async program with an async metric, from inside a running event loop as in a notebook."""

import asyncio

import dspy
from _spelling import trainset

from dspy_hbbops import HbBoPsOptimizer


class Speller(dspy.Module):
    def __init__(self):
        super().__init__()
        self.spell = dspy.Predict("word -> letter")

    async def aforward(self, word):
        return await self.spell.acall(word=word)


async def metric(example, prediction):
    return prediction.letter.lower() == example.letter.lower()


async def main():
    optimizer = HbBoPsOptimizer(metric, max_metric_calls=60)
    optimizer.compile(Speller(), trainset)
    print(optimizer.result)


asyncio.run(main())
