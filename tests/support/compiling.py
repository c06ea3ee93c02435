"""Small compiles of the scripted task, and accessors for what they did."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import dspy

from dspy_hbbops import HbBoPsOptimizer
from tests.support import scripted

COMPILE_ARGUMENTS = ("valset", "teacher", "testset", "instructions", "demo_sets")
QUIET = {"mlflow": False, "progress": False}
# The scripted model's second proposal is the good instruction.
SMALL = {"max_metric_calls": 120, "num_instructions": 3, "num_demo_sets": 4}
# A fixed pool with capped demos. Pass GROWING to get the defaults back.
FIXED = {"grow": False, "retrieval": False, "max_bootstrapped_demos": 4, "max_labeled_demos": 4}
GROWING = {
    "grow": True,
    "max_bootstrapped_demos": None,
    "max_labeled_demos": None,
    "num_instructions": None,
    "num_demo_sets": None,
}


class CompileHarness:
    """Takes the optimizer's and `compile`'s options together. `run()` may be expected to raise."""

    def __init__(self, student=None, trainset=None, metric=scripted.metric, lm=None, **options):
        self.student = scripted.create_program() if student is None else student
        self.trainset = scripted.create_examples(80) if trainset is None else trainset
        self.lm = lm or scripted.create_scripted_lm()
        self.arguments = {name: options.pop(name) for name in COMPILE_ARGUMENTS if name in options}
        self.optimizer = HbBoPsOptimizer(metric, **QUIET | SMALL | FIXED | options)

    def run(self):
        with dspy.context(lm=self.lm):
            self.program = self.optimizer.compile(self.student, self.trainset, **self.arguments)
        return self

    def plan(self):
        with dspy.context(lm=self.lm):
            return self.optimizer.plan(self.student, self.trainset, **self.arguments)

    @property
    def result(self):
        return self.optimizer.result

    @property
    def requests(self):
        return self.lm.engine.requests

    @property
    def scored(self):
        """The requests of the program, without those that propose instructions."""
        return [request for request in self.requests if not is_proposal(request[0])]

    @property
    def outcome(self):
        """Equal for two runs that scored the same evaluations alike and chose the same prompt."""
        evaluations = self.result.report.state.history.evaluations
        scores = {
            (candidate, index): outcome.score
            for candidate, row in evaluations.items()
            for index, outcome in row.items()
        }
        return self.result.winner, [prompt.text for prompt in self.result.prompts.values()], scores

    @property
    def pool_demos(self):
        return [
            demo
            for choices in self.result.report.state.space.predictors
            for demos in choices.demo_values
            for demo in demos
        ]


def encode_lengths(texts):
    """An encoder that needs no model."""
    return [[len(text), sum(map(ord, text)) % 7, 1.0] for text in texts]


def get_input_numbers(request):
    """Return the numbers in a request's demos, then the one that it asks about."""
    return [int(number) for number in re.findall(r"<number>\s*(\d+)", "".join(request[1]))]


def is_proposal(system):
    return "proposed_instruction" in system or "observations" in system


def create_reply_function(answer):
    """A reply function that proposes as usual, and leaves the program's requests to `answer(system, turns)`."""
    return lambda system, turns: (scripted.generate_reply if is_proposal(system) else answer)(system, turns)


def get_first_request(program, lm=None, **inputs):
    """The first request that the program sends."""
    lm = lm or scripted.create_scripted_lm()
    with dspy.context(lm=lm):
        program(**inputs)
    return lm.engine.requests[0]


def read_journal_calls(run_directory):
    """The journal's calls in order, read without the library."""
    with closing(sqlite3.connect(Path(run_directory, "journal.sqlite"))) as database:
        return dict(database.execute("SELECT key, value FROM calls ORDER BY id"))


def run_python_script(script, *arguments, **environment):
    """Run a script in a new process that can import the tests' support, and return what it prints."""
    Path("script.py").write_text(script)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **environment}
    process = subprocess.run([sys.executable, "script.py", *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout
