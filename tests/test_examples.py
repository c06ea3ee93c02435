"""The examples run with a scripted LM in place of the local model, which has tests of its own."""

import functools
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import dspy
import pytest

import dspy_hbbops
from dspy_hbbops.cli import task_source
from tests.support.command_line import run_command
from tests.support.scripted import create_scripted_lm

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
# A pattern for what each example prints.
EXPECTED_OUTPUTS = {
    "async_program": r"Validation  1\.000",
    "comparison": r"HbBoPs against NearestNeighbors.*\nt\n$",
    "constraints": r"Answer with one character\..*\ncheck: Correct the guess of the first letter\. 0\n",
    "custom_method": r"check the sum",
    "dataset_metric": r"compute_macro_f1",
    "own_candidates": r"held-out examples",
    "quick_start": r"Winner",
    "reopening": r"Winner.*left to pay",
    "resuming": r"stopped by a callback",
    "switching": r"Best validation score: 1\.0.*use_merge",
    "warm_start": r"started from \d+ prompts and \d+ scores",
    "what_changed": r"Fixed:.*February.*Broken:\nEmpty",
    "without_dspy": r"\n2 2\n",
}


def generate_reply(system, turns):
    """The first letter is right only with demos, or from a correct guess."""
    inputs = dict(re.findall(r"^(\w+): (.*)$", turns[-1], re.MULTILINE))
    letter = inputs.get("word", "?")[0] if len(turns) > 1 else inputs.get("guess", "?")
    city = turns[-1].rstrip(".").split()[-1]
    texts = dict.fromkeys(("observations", "proposed_instruction", "new_instruction"), "Copy what is asked for.")
    return json.dumps({"letter": letter, "city": city, "category": "billing", **texts})


def create_local_lm(*_, **__):
    return create_scripted_lm(generate_reply)


def encode_lengths(texts):
    return [[1.0, len(text)] for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_example_prints_expected_output(name, monkeypatch, capsys):
    monkeypatch.setattr(dspy_hbbops, "local_lm", create_local_lm, raising=False)
    # MLflow and the pretrained encoder take seconds to load, and have tests of their own.
    for entry_point in ("HbBoPsOptimizer", "compare"):
        function = functools.partial(getattr(dspy_hbbops, entry_point), mlflow=False, encoder=encode_lengths)
        monkeypatch.setattr(dspy_hbbops, entry_point, function)
    monkeypatch.syspath_prepend(EXAMPLES)
    sys.modules.pop("_spelling", None)
    try:
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
    finally:
        dspy.configure(lm=None, adapter=None)
    output = capsys.readouterr().out
    assert re.search(EXPECTED_OUTPUTS[name], output, re.DOTALL), output


@pytest.mark.slow
def test_data_file_example_saves_program(monkeypatch):
    monkeypatch.setattr(task_source, "local_lm", create_local_lm)
    shutil.copy(EXAMPLES / "tickets.csv", ".")
    command = (EXAMPLES / "data_file.sh").read_text().partition("\ndspy-hbbops ")[2].replace("\\\n", "")
    with dspy.context(adapter=dspy_hbbops.BriefAdapter()):
        output = run_command(f"{command} --no-mlflow --no-retrieval")
    assert "5 held-out examples" in output
    assert len(list(Path("hbbops_runs").glob("*/program.json"))) == 1


def test_examples_are_all_tested():
    assert sorted(path.stem for path in EXAMPLES.glob("[!_]*.py")) == list(EXPECTED_OUTPUTS)


def test_readme_shows_quick_start_example():
    readme_code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert (EXAMPLES / "quick_start.py").read_text().endswith(readme_code)
