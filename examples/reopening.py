"""Reopen a finished run without its program, data or LM, and see what a larger budget would add to its cost."""

from _spelling import metric, program, trainset

from dspy_hbbops import HbBoPsOptimizer, load_result

HbBoPsOptimizer(metric, max_metric_calls=60, run_dir="hbbops_runs/reopening").compile(program, trainset)

# In any later process. `dspy-hbbops show hbbops_runs/reopening` prints the same summary.
result = load_result("hbbops_runs/reopening")
print(result)
print(result.tables()["leaderboard"].head())

print(HbBoPsOptimizer(metric, max_metric_calls=100, run_dir="hbbops_runs/reopening").plan(program, trainset))
