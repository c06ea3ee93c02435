import functools
import itertools
import os
import runpy
import sqlite3
from pathlib import Path

import dspy
import numpy as np
import pytest

from dspy_hbbops.storage.fingerprint import compute_digest, compute_state_digest, get_code_identity
from dspy_hbbops.storage.state_fingerprint import compute_state_fingerprint

SOURCE = """
import functools
LIMIT, WEIGHTS = 0, None
THRESHOLD = 0.5
LABELS = ["a", "b"]
API_KEY = "aaaaaaaaaaaaaaaaaaaaaaaa"
calls = 0

def helper(x):
    return x * 2

@functools.cache
def cached(x):
    return x + 7

def logged(function):
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

class Base:
    def __call__(self, x):
        self.calls += 1
        return x - 11

class Scorer(Base):
    def __init__(self, fields):
        self.fields, self.calls = fields, 0

def make(scale, key, scorer):
    count = 0
    def tick():
        nonlocal count
        count += 1
    @logged
    def metric(x, margin=0.25):
        "Scores."
        global calls
        calls += 1
        tick()
        return helper(x) * cached(x) * scale > THRESHOLD + margin, LABELS, API_KEY, key, count
    return metric

metrics = [make(3, "category", None), Scorer(("p", "q")), Scorer(()).__call__, functools.partial(make(1, "", 0), 13)]
"""
STATEFUL_SOURCE = """
import collections, re, threading
import numpy as np
COMPUTED = int("21")
PATTERN = re.compile("cat")
LOCK = threading.Lock()

class Scorer:
    offset = 22
    def __init__(self):
        self._weights = {"row": np.array([23, 0]), "cycle": self}
    def __call__(self, x):
        with LOCK:
            return x + self.offset + COMPUTED + len(PATTERN.findall(x))

def make(values):
    return lambda x: values[x]

metrics = [Scorer(), make(collections.defaultdict(list, a=[24]))]
"""
source_paths = (Path(f"metric_{index}.py") for index in itertools.count())


def load_metrics(source):
    path = next(source_paths).absolute()
    path.write_text(source)
    return runpy.run_path(str(path))["metrics"]


def get_identities(metrics):
    return [get_code_identity("metric", metric) for metric in metrics]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("> THRESHOLD", ">= THRESHOLD"), ("0.5", "0.6"), ("0.25", "0.3"), ('"b"', '"c"'), ("x * 2", "x * 3"),
        ("x + 7", "x + 8"), ("x - 11", "x - 12"), ("make(3", "make(4"), ("category", "sentiment"), ('"q"', '"r"'),
        ("13", "14"),
    ],
)  # fmt: skip
def test_identity_covers_code_and_configuration(old, new):
    assert get_identities(load_metrics(SOURCE)) != get_identities(load_metrics(SOURCE.replace(old, new)))


@pytest.mark.parametrize(("old", "new"), [("Scores.", "Judges."), ("\ndef", "\n# A note.\n\ndef"), ("aaaa", "bbbb")])
def test_identity_ignores_comments_and_credentials(old, new):
    assert get_identities(load_metrics(SOURCE)) == get_identities(load_metrics(SOURCE.replace(old, new)))


def test_identity_ignores_counters_and_logs():
    *metrics, bound_metric = load_metrics(SOURCE)
    metrics.append(functools.partial(lambda x, log: log.append(x), log=[]))
    expected_identities = get_identities(metrics)
    for metric in metrics:
        metric(1)
    bound_metric()
    assert get_identities(metrics) == expected_identities


def test_digest_ignores_order_and_address():
    assert compute_digest({"a": {1, "x"}, "b": object()}) == compute_digest({"b": object(), "a": {"x", 1}})


def test_digest_covers_every_array_element():
    zeros = np.zeros(5_000)
    assert compute_digest(zeros) != compute_digest(np.where(np.arange(5_000) == 2_500, 1.0, zeros))


def test_digest_covers_reasoning_content():
    assert compute_digest(dspy.Reasoning(content="one")) != compute_digest(dspy.Reasoning(content="two"))


class Document:
    def __init__(self, text):
        self._paragraphs = [text]
        self.parent = self


class SlottedDocument:
    __slots__ = ("text",)

    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return "<document>"


@pytest.mark.parametrize("document_class", [Document, SlottedDocument])
def test_state_digest_covers_whole_state_of_plain_objects(document_class):
    assert compute_state_digest(document_class("one")) == compute_state_digest(document_class("one"))
    assert compute_state_digest(document_class("one")) != compute_state_digest(document_class("two"))


def test_state_digest_equals_digest_for_builtin_data():
    example = dspy.Example(text="one", tags={"a"}, path=Path("a"), weights=np.ones(2))
    assert compute_state_digest(example) == compute_digest(example)


@pytest.mark.parametrize("source", [SOURCE, STATEFUL_SOURCE], ids=["code", "state"])
def test_state_fingerprint_ignores_comments(source):
    fingerprint = compute_state_fingerprint(load_metrics(source))
    assert fingerprint is not None
    assert compute_state_fingerprint(load_metrics(f"# A note.\n{source}")) == fingerprint


@pytest.mark.parametrize("old", ["21", "22", "23", "24", "cat"])
def test_state_fingerprint_covers_what_identity_misses(old):
    metrics = load_metrics(STATEFUL_SOURCE)
    changed_metrics = load_metrics(STATEFUL_SOURCE.replace(old, "99"))
    assert get_identities(metrics) == get_identities(changed_metrics)
    assert compute_state_fingerprint(metrics) != compute_state_fingerprint(changed_metrics)


def test_state_fingerprint_covers_endpoint_but_not_key():
    def compute_lm_fingerprint(api_base, api_key):
        return compute_state_fingerprint([dspy.LM("openai/model", api_base=api_base, api_key=api_key)])

    assert compute_lm_fingerprint("a", "first") == compute_lm_fingerprint("a", "second")
    assert compute_lm_fingerprint("a", "first") != compute_lm_fingerprint("b", "first")


@pytest.mark.parametrize(
    "metric", [lambda: Path("index").read_text(), lambda: os.environ["MODE"], lambda: sqlite3.connect("index")]
)
def test_state_fingerprint_is_none_for_code_that_reads_external_state(metric):
    assert compute_state_fingerprint([metric]) is None
