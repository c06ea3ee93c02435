"""Compare HbBoPs with MIPROv2 on one pool of candidates, and with two baselines that need no search."""

from _spelling import metric, program, testset, trainset

from dspy_hbbops import compare

# Without fixed_pool each optimizer makes its own candidates, and MIPROv2 spends its whole preset.
comparison = compare(program, metric, trainset, testset=testset, seeds=2, fixed_pool=True, max_metric_calls=60)
print(comparison)
print(comparison.programs["MIPROv2"][0](word="tiger").letter)
