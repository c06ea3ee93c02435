"""Choose among your own instructions and demo sets, then look at why the winner won."""

from _spelling import metric, program, testset, trainset

from dspy_hbbops import HbBoPsOptimizer

candidates = {
    "instructions": ["Write the first letter of the word.", "Spell the word, but stop after one letter."],
    "demo_sets": [
        [{"word": "tiger", "letter": "t"}],
        [{"word": "lamp", "letter": "l"}, {"word": "Kenya", "letter": "K"}, {"word": "yellow", "letter": "y"}],
    ],
}
optimizer = HbBoPsOptimizer(metric, max_metric_calls=60)
print(optimizer.plan(program, trainset, testset=testset, **candidates))

best = optimizer.compile(program, trainset, testset=testset, **candidates)
best.save("first_letter.json")
print(optimizer.result)
print(optimizer.result.tables()["effects"])
