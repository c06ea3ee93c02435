"""After more data arrives, start from an earlier run's best prompts and reuse its scores."""

from _spelling import metric, program, rows

from dspy_hbbops import HbBoPsOptimizer

first = HbBoPsOptimizer(metric, max_metric_calls=80)
first.compile(program, rows[:20])

second = HbBoPsOptimizer(metric, max_metric_calls=40, warm_start=first.result.run_dir)
second.compile(program, rows)
print(second.result)
