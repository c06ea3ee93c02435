"""A script for dspy.GEPA in which only the class name has changed."""

import dspy
from _spelling import program, testset, trainset

from dspy_hbbops import HbBoPsOptimizer


def metric(gold, pred, trace=None, pred_name=None, pred_trace=None):
    score = float(pred.letter.lower() == gold.letter.lower())
    return dspy.Prediction(score=score, feedback=f"The first letter of {gold.word} is {gold.letter}.")


optimizer = HbBoPsOptimizer(metric, max_full_evals=3, reflection_lm=dspy.settings.lm, track_stats=True, use_merge=False)
best = optimizer.compile(program, trainset=trainset, valset=testset)
results = best.detailed_results
print("Best validation score:", results.val_aggregate_scores[results.best_idx])
print(*optimizer.result.notes, sep="\n")
