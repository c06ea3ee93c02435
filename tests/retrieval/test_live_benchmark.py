import json
from pathlib import Path

import dspy
from dspy import lm15

from benchmarks.live.recording import RecordingEngine, ReplyStore
from benchmarks.live.tasks import SplitSizes, load_task
from tests.support.scripted import Engine


class NamedEngine(Engine):
    context_window = None

    def __repr__(self):
        return "scripted"


def send_prompts(prompts, **settings):
    """Return the recorded usage, and the number of requests that reached the model."""
    inner_engine = NamedEngine(lambda system, turns: "word")
    engine = RecordingEngine(inner_engine, ReplyStore(Path("replies.jsonl")), seed=0)
    lm = dspy.LM("scripted", engine=engine, cache=False)
    for prompt in prompts:
        config = lm15.Config(**settings)
        lm(lm15.Request(model=lm.model, system="Task", messages=(lm15.Message.user(prompt),), config=config))
    return engine.pop_usage(), len(inner_engine.requests)


def test_recording_counts_repeated_greedy_request_once():
    usage, request_count = send_prompts(["four", "five", "four"])
    assert usage == {"lm_calls": 2, "input_tokens": 4, "output_tokens": 2}
    assert request_count == 2


def test_recording_counts_every_sampled_request():
    usage, _ = send_prompts(["four", "four"], temperature=1.0)
    assert usage["lm_calls"] == 2


def test_recording_resumes_with_same_usage_and_no_request():
    expected_usage, _ = send_prompts(["four", "five"])
    assert send_prompts(["four", "five"]) == (expected_usage, 0)


def test_task_splits_share_no_input(tmp_path):
    path = tmp_path / "instruction-induction/antonyms.train.jsonl"
    path.parent.mkdir()
    path.write_text("\n".join(json.dumps({"input": f"word{index % 9}", "output": "x"}) for index in range(18)))
    task = load_task("antonyms", tmp_path, SplitSizes(train=4, validation=3, test=2), seed=0)
    assert len({example.input for example in [*task.trainset, *task.valset, *task.testset]}) == 9
