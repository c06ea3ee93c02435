import math
import random
import sys
from pathlib import Path
from types import ModuleType

import pytest

from dspy_hbbops import ResumeError, ServiceError, select_prompt
from dspy_hbbops.runtime.stale_scores import PROBES_PER_ROUND, compute_change_p_value
from tests.support.scripted import hash_to_unit_interval


def run_selection(score, run_directory="run", **options):
    return select_prompt(["a", "b"], [], range(30), score, 60, "random", run_dir=run_directory, **options)


class FileScore:
    """Scores 1 with the probability in a file. With `rng`, the same evaluation can score differently."""

    def __init__(self, rng=None):
        self.examples = []
        self._rng = rng

    def __call__(self, prompt, example):
        self.examples.append(example)
        draw = self._rng.random() if self._rng else hash_to_unit_interval(prompt.instruction, example)
        return draw < float(Path("accuracy").read_text())


def test_unchanged_state_reopens_without_probes():
    examples = []

    def score(prompt, example):
        examples.append(example)
        return example

    run_selection(score)
    run_selection(score)
    assert len(examples) == 60


def test_changed_helper_module_is_refused(monkeypatch):
    grading = ModuleType("grading")
    monkeypatch.setitem(sys.modules, "grading", grading)

    def score(prompt, example):
        return grading.grade(example)

    grading.grade = lambda example: example
    run_selection(score)
    grading.grade = lambda example: example + 1
    with pytest.raises(ResumeError, match="8 of 8 stored evaluations"):
        run_selection(score)


def test_unchanged_file_reopens_after_one_round_of_probes():
    Path("accuracy").write_text("0.8")
    expected_result = run_selection(FileScore())
    score = FileScore()
    result = run_selection(score)
    assert len(score.examples) == PROBES_PER_ROUND
    assert result.score == expected_result.score
    assert result.metric_calls == expected_result.metric_calls


@pytest.mark.parametrize("rng", [None, random.Random(0)], ids=["deterministic", "noisy"])
def test_changed_file_is_refused(rng):
    Path("accuracy").write_text("0.85")
    run_selection(FileScore(rng))
    Path("accuracy").write_text("0.15")
    with pytest.raises(ResumeError, match="stale"):
        run_selection(FileScore(rng))


@pytest.mark.parametrize("seed", range(10))
def test_noisy_scores_are_not_refused(seed):
    Path("accuracy").write_text("0.5")
    score = FileScore(random.Random(seed))
    assert run_selection(score).score == run_selection(score).score


def test_outage_during_probes_is_not_taken_for_a_change():
    Path("accuracy").write_text("0.8")
    run_selection(FileScore())
    Path("accuracy").unlink()
    with pytest.raises(ServiceError, match="FileNotFoundError"):
        run_selection(FileScore(), outage_seconds=0.01)


@pytest.mark.parametrize(
    ("triples", "expected_p_value"),
    [
        ([(1, 1, 1)], 1),
        (3 * [(1, 0, 0)], 1 / 27),
        ([(1, 0, 0), (1, 0, 1)], 5 / 9),
        ([(0.9, 0.2, 0.3)], 1 / 3),
        ([(1, -math.inf, -math.inf)], 1 / 3),
    ],
)
def test_change_p_value_is_binomial_tail(triples, expected_p_value):
    assert compute_change_p_value(triples) == pytest.approx(expected_p_value)
