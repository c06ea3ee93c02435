"""Stop a compile halfway, then finish it without paying for any call again. Ctrl-C or a crash works the same way."""

from _spelling import metric, program, trainset

from dspy_hbbops import HbBoPsOptimizer, RungScored


def is_half_done(event):
    return isinstance(event, RungScored) and event.metric_calls >= 20


for callbacks in ([is_half_done], []):
    optimizer = HbBoPsOptimizer(metric, max_metric_calls=60, run_dir="hbbops_runs/letters", callbacks=callbacks)
    optimizer.compile(program, trainset)
    print(f"{optimizer.result.metric_calls} calls in all; {optimizer.result.stop_reason}")
print(optimizer.result)
