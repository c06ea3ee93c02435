import re
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import dspy
import pytest

from dspy_hbbops import InputError, PhaseStarted, load_program
from dspy_hbbops.teleprompt.candidates import retrieval_embedding
from dspy_hbbops.teleprompt.demo_retriever import get_retriever
from tests.retrieval.topic_task import (
    create_topic_examples,
    create_topic_lm,
    create_topic_program,
    encode_topics,
    get_requested_items,
    list_item_numbers,
)
from tests.support.compiling import GROWING, CompileHarness, read_journal_calls, run_python_script
from tests.support.scripted import format_xml_reply

pytestmark = pytest.mark.slow
MAX_CALLS = 160


def create_harness(student=None, **options):
    defaults = {
        "trainset": create_topic_examples(64),
        "valset": create_topic_examples(30, start=100),
        "lm": create_topic_lm(),
        "encoder": encode_topics,
        "retrieval": None,
        "max_metric_calls": MAX_CALLS,
        "num_instructions": 1,
        "num_threads": 2,
        "run_dir": "run",
    }
    return CompileHarness(create_topic_program() if student is None else student, **defaults | options)


def count_retrieval_calls(run_directory="run"):
    return sum(key.startswith("retrieval:") for key in read_journal_calls(run_directory))


def raise_encoder_error(texts):
    raise OSError("no weights")


def test_default_returns_plain_program_and_offers_retrieval():
    run = create_harness().run()
    assert type(run.program) is dspy.Predict
    assert all(type(finalist["program"]) is dspy.Predict for finalist in run.program.candidate_programs)
    assert run.result.report.retrieval.comparison.winner == 1
    assert get_requested_items(run.result.retrieval_program, "topic 3 item 99") == [3, 19, 35, 51, 99]
    assert count_retrieval_calls() == MAX_CALLS // 10
    assert run.result.metric_calls <= MAX_CALLS


def test_default_offers_nothing_when_retrieval_does_not_help():
    lm = create_topic_lm(lambda system, turns: format_xml_reply(answer="label1"))
    run = create_harness(lm=lm, max_metric_calls=290).run()
    assert run.result.retrieval_program is None
    assert count_retrieval_calls() == 14


def test_retrieval_wins_and_is_tested():
    run = create_harness(retrieval=True, testset=create_topic_examples(16, start=200)).run()
    assert run.result.prompts["self"].retrieval_count == 4
    assert run.program.score == 100
    assert run.result.test.winner == 1
    assert run.result.metric_calls <= MAX_CALLS


def test_retrieval_excludes_scored_examples_until_scoring_ends():
    run = create_harness(retrieval=True, trainset=create_topic_examples(200), valset=None, **GROWING).run()
    items = [list_item_numbers(turns) for _, turns in run.scored]
    retrieval_items = items[-count_retrieval_calls() :]
    assert not {row[-1] for row in retrieval_items} & {item for row in retrieval_items for item in row[:-1]}


def test_returned_index_has_whole_trainset_but_no_valset():
    trainset = create_topic_examples(200)
    run = create_harness(retrieval=True, trainset=trainset, valset=None).run()
    assert get_retriever(run.program).row_count == 200
    run = create_harness(retrieval=True, trainset=trainset, valset=trainset[:30], run_dir="second").run()
    assert {demo["text"] for demo in get_retriever(run.program).index.demos} == {row.text for row in trainset[30:]}


def test_retrieval_uses_traces_for_unlabeled_predictor():
    class Pipeline(dspy.Module):
        def __init__(self):
            self.classify = dspy.Predict("request -> answer")

        def forward(self, text):
            return self.classify(request=text)

    def answer_first_items(system, turns):
        """Training examples are solved without demos, and give traces."""
        topic, item = re.search(r"topic (\d+) item (\d+)", turns[-1]).groups()
        is_solved = int(item) < 100 or any(f"topic {topic} " in turn for turn in turns[:-1])
        return format_xml_reply(answer=f"label{topic}" if is_solved else "unknown")

    lm = create_topic_lm(answer_first_items)
    run = create_harness(Pipeline(), retrieval=True, lm=lm, max_metric_calls=300, max_bootstrapped_demos=2).run()
    retriever = get_retriever(run.program.classify)
    assert retriever.index.input_fields == ["request"]
    assert retriever.demo_count == 2


def test_retrieval_respects_max_prompt_tokens():
    run = create_harness(retrieval=True, max_prompt_tokens=70, instructions=["Answer."]).run()
    assert len(get_requested_items(run.program, "topic 3 item 99")) == 3


def test_resume_replays_retrieval_without_calls_or_encoder():
    first_run = create_harness().run()
    encoded_texts = []
    second_run = create_harness(encoder=lambda texts: encoded_texts.extend(texts) or encode_topics(texts)).run()
    assert not second_run.requests
    assert not encoded_texts
    assert second_run.result.report.retrieval == first_run.result.report.retrieval


def test_stopped_retrieval_is_a_note_and_resumes():
    run = create_harness(retrieval=True, callbacks=[lambda event: event == PhaseStarted("retrieval")]).run()
    assert "retrieval was not measured: stopped by a callback" in run.result.report.notes
    assert get_retriever(run.program) is None
    assert get_retriever(create_harness(retrieval=True).run().program) is not None


@pytest.mark.parametrize(
    "options",
    [
        {"retrieval": False},
        {"max_bootstrapped_demos": 0, "max_labeled_demos": 0, "instructions": ["Answer."]},
        {"demo_sets": [create_topic_examples(2)]},
        {"valset": create_topic_examples(64)},
    ],
)
def test_retrieval_is_skipped_when_it_cannot_apply(options):
    run = create_harness(encoder=raise_encoder_error, **options).run()
    assert count_retrieval_calls() == 0
    assert not any("retrieval" in note for note in run.result.report.notes)


def test_default_notes_encoder_failure():
    run = create_harness(encoder=raise_encoder_error).run()
    assert any("no weights" in note for note in run.result.report.notes)
    assert run.result.retrieval_program is None


def test_default_does_not_wait_for_stalled_encoder(monkeypatch):
    monkeypatch.setattr(retrieval_embedding, "ENCODER_TIMEOUT_SECONDS", 0)
    released = threading.Event()
    try:
        run = create_harness(encoder=lambda texts: released.wait() and encode_topics(texts)).run()
    finally:
        released.set()
    assert any("took over 0 s to load" in note for note in run.result.report.notes)


def test_required_retrieval_rejects_encoder_before_any_call():
    harness = create_harness(retrieval=True, encoder=lambda texts: [1.0])
    with pytest.raises(InputError, match="encoder must"):
        harness.run()
    assert not harness.requests


def test_retrieval_runs_on_process_pool():
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        run = create_harness(retrieval=True, executor=executor, max_metric_calls=60).run()
    assert run.result.report.retrieval.comparison.winner == 1


def test_retrieving_program_can_be_compiled_again():
    student = create_harness(retrieval=True).run().program
    run = create_harness(student, retrieval=False, run_dir="second").run()
    assert run.program.score == 100


@pytest.mark.model
def test_documented_example_restores_predictions_in_new_process():
    [example] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/retrieval.md").read_text(), re.S)
    namespace = {
        "student": create_topic_program(),
        "trainset": create_topic_examples(200),
        "metric": lambda example, prediction: example.answer == prediction.answer,
    }
    with dspy.context(lm=create_topic_lm()):
        exec(example.replace("retrieval=True", "retrieval=True, mlflow=False, max_labeled_demos=4"), namespace)
    expected_items = get_requested_items(namespace["program"], "topic 3 item 999")
    assert get_retriever(load_program("program.json", create_topic_program())) is not None
    script = """
from dspy_hbbops import load_program
from tests.retrieval.topic_task import create_topic_program, get_requested_items
print(get_requested_items(load_program("program.json", create_topic_program()), "topic 3 item 999"))
"""
    assert run_python_script(script).strip() == str(expected_items)
