"""See which test examples the winner fixed, and which it broke."""

from _spelling import metric, program, testset, trainset

from dspy_hbbops import HbBoPsOptimizer

optimizer = HbBoPsOptimizer(metric, max_metric_calls=60)
optimizer.compile(program, trainset, testset=testset)
print(optimizer.result.diff())

examples = optimizer.result.tables()["test_examples"]
print("Fixed:", examples.query("winner_score > original_score").to_string(), sep="\n")
print("Broken:", examples.query("winner_score < original_score").to_string(), sep="\n")
