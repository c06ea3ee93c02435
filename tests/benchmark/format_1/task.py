"""The task file with which commit 7af4480 wrote the journals in this directory. It must not change.

`comparison*.sql` are from `compare task.py --fixed-pool --seeds 1`, and `record.sql` from `record task.py
--examples 8 --prompts 4 --num-instructions 2 --num-demo-sets 3`. `expected.json` holds the results of both.
"""

import dspy

from tests.storage.format_1.scenarios import ParityEngine, create_examples, match_answer

lm = dspy.LM("scripted", engine=ParityEngine(), cache=False, num_retries=0)
program = dspy.Predict(dspy.Signature("number -> answer", "Answer."))
metric = match_answer
trainset = create_examples(0, 20)
testset = create_examples(100, 110)
options = {"max_metric_calls": 80, "num_instructions": 3, "num_demo_sets": 3, "num_threads": 1, "mlflow": False}
