"""Choose the winner by macro-F1, which is not a mean over examples. Accuracy still guides the search."""

from collections import Counter
from statistics import fmean

from _spelling import metric, program, testset, trainset

from dspy_hbbops import HbBoPsOptimizer


def compute_macro_f1(examples, predictions):
    labels = [example.letter.lower() for example in examples]
    answers = [str(prediction.letter).lower() for prediction in predictions]
    true_positives = Counter(label for label, answer in zip(labels, answers, strict=True) if label == answer)
    occurrences = Counter(labels + answers)
    return fmean(2 * true_positives[label] / occurrences[label] for label in set(labels))


optimizer = HbBoPsOptimizer(metric, dataset_metric=compute_macro_f1, max_metric_calls=60)
optimizer.compile(program, trainset, testset=testset)
print(optimizer.result)
