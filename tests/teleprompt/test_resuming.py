import threading
from pathlib import Path

import dspy
import pytest
from dspy import lm15

from dspy_hbbops import ResumeError, ServiceError
from dspy_hbbops.core.events import RungScored
from tests.support.compiling import CompileHarness, get_first_request, read_journal_calls, run_python_script
from tests.support.scripted import GOOD_INSTRUCTION, create_examples, create_program, create_scripted_lm, metric


def create_expiring_lm(valid_call_count):
    def check_key(call_count):
        if call_count > valid_call_count:
            raise lm15.AuthError("expired")

    return create_scripted_lm(before=check_key)


@pytest.mark.slow
def test_outage_in_last_test_calls_gives_no_verdict_until_resumed():
    options = {"testset": create_examples(20, start=500), "max_metric_calls": 60}
    expected_result = CompileHarness(**options).run().result
    outage_start = expected_result.metric_calls + expected_result.test_calls - 2
    judged_examples = []

    def judge_answer(example, prediction):
        judged_examples.append(example)
        if Path("down").exists() and len(judged_examples) > outage_start:
            raise RuntimeError("the judge is down")
        return metric(example, prediction)

    Path("down").touch()
    failed_run = CompileHarness(metric=judge_answer, run_dir="run", num_threads=1, outage_seconds=0.05, **options)
    with pytest.raises(ServiceError, match="the judge is down"):
        failed_run.run()
    assert failed_run.result.test is None
    Path("down").unlink()
    assert CompileHarness(metric=judge_answer, run_dir="run", **options).run().result.test == expected_result.test


def test_interrupted_result_holds_usable_best_program():
    def interrupt_at_new_leader(event):
        if isinstance(event, RungScored) and any(event.leader):
            raise KeyboardInterrupt

    run = CompileHarness(callbacks=[interrupt_at_new_leader])
    with pytest.raises(KeyboardInterrupt, match=r"run_dir='.*hbbops_runs"):
        run.run()
    best_program = run.result.program
    assert not run.result.kept_original
    assert run.result.best.instruction in get_first_request(best_program, number="1")[0]
    assert best_program.candidate_programs
    assert run.result.metric_calls == len(run.scored)
    assert "interrupted by KeyboardInterrupt" in repr(run.result)


def test_one_thread_runs_metric_in_calling_thread():
    threads = set()

    def record_thread(example, prediction):
        threads.add(threading.current_thread())
        return metric(example, prediction)

    CompileHarness(metric=record_thread, num_threads=1, max_metric_calls=30).run()
    assert threads == {threading.current_thread()}


@pytest.mark.slow
def test_resume_continues_same_mlflow_run(client, reference_run, disable_plots):
    failed_run = CompileHarness(lm=create_expiring_lm(70), run_dir="run", mlflow=True)
    with pytest.raises(ServiceError):
        failed_run.run()
    run_id = failed_run.result.mlflow_run_id
    assert client.get_run(run_id).info.status == "FAILED"
    assert CompileHarness(run_dir="run", mlflow=True).run().outcome == reference_run.outcome
    assert [(run.info.run_id, run.info.status) for run in client.search_runs(["0"])] == [(run_id, "FINISHED")]


@pytest.mark.slow
def test_unreachable_mlflow_warns_once_and_changes_nothing(track_to, reference_run, caplog):
    track_to("nowhere://store")
    assert CompileHarness(mlflow=True).run().outcome == reference_run.outcome
    assert len([record for record in caplog.records if record.name.startswith("dspy_hbbops")]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pooled", "hyperband"])
def test_larger_budget_continues_finished_run_and_smaller_one_keeps_it(method):
    def create_run(max_metric_calls, **options):
        options |= {"num_demo_sets": 12, "method": method, "run_dir": "run"}
        return CompileHarness(trainset=create_examples(200), max_metric_calls=max_metric_calls, **options)

    first_run = create_run(120).run()
    failed_run = create_run(560, lm=create_expiring_lm(0))
    with pytest.raises(ServiceError):
        failed_run.run()
    assert failed_run.result.winner == first_run.result.winner
    larger_run = create_run(560).run()
    assert larger_run.requests
    assert not set(larger_run.requests) & set(first_run.requests)
    assert len(first_run.scored) + len(larger_run.scored) == larger_run.result.metric_calls <= 560
    assert larger_run.program.signature.instructions == GOOD_INSTRUCTION
    smaller_run = create_run(100).run()
    assert not smaller_run.requests
    assert smaller_run.program.signature.instructions == GOOD_INSTRUCTION


@pytest.mark.slow
def test_finished_run_scores_only_new_test_examples(reference_run):
    CompileHarness(run_dir="run", testset=create_examples(10, 500)).run()
    run = CompileHarness(run_dir="run", testset=create_examples(15, 500)).run()
    assert len(run.requests) == 2 * 5
    assert run.result.test.examples == 15
    assert run.outcome == reference_run.outcome


def create_program_with_demo():
    student = create_program()
    student.demos = create_examples(1, 500)
    return student


@pytest.mark.parametrize(
    ("change", "expected_name"),
    [
        ({"student": create_program_with_demo()}, "program prompts"),
        ({"student": dspy.ChainOfThought("number -> answer")}, "program code"),
        ({"trainset": create_examples(80, 1)}, "trainset"),
        ({"valset": create_examples(20, 500)}, "valset"),
        ({"metric": lambda example, prediction: 0}, "metric"),
        ({"lm": create_scripted_lm(name="other")}, r"task model \(was \['scripted'\], now \['other'\]\)"),
        ({"lm": create_scripted_lm(temperature=0.5)}, "task model settings"),
        ({"instructions": [GOOD_INSTRUCTION]}, "instructions"),
        ({"method": "hyperband"}, "method"),
        ({"seed": 1}, r"seed \(was 0, now 1\)"),
    ],
)
def test_changed_identity_is_refused_by_name(reference_run, change, expected_name):
    expected_calls = read_journal_calls(reference_run.result.run_dir)
    run = CompileHarness(run_dir=reference_run.result.run_dir, **change)
    with pytest.raises(ResumeError, match=f"differ: .*{expected_name}"):
        run.run()
    assert not run.requests
    assert read_journal_calls(reference_run.result.run_dir) == expected_calls


class LookupProgram(dspy.Module):
    def __init__(self, offset):
        self.index = {str(number): str(number + offset) for number in range(80)}
        self.step = create_program()

    def forward(self, number):
        return self.step(number=self.index[number])


@pytest.mark.slow
def test_changed_program_data_is_refused_and_unchanged_data_reopens_without_calls():
    options = {"run_dir": "run", "instructions": [GOOD_INSTRUCTION], "demo_sets": []}
    CompileHarness(LookupProgram(0), **options).run()
    with pytest.raises(ResumeError, match="stale"):
        CompileHarness(LookupProgram(1), **options).run()
    assert not CompileHarness(LookupProgram(0), **options).run().requests


class Judge(dspy.Module):
    def __init__(self, instruction="Judge.", model="judge"):
        self.check = dspy.Predict(dspy.Signature("number -> answer", instruction))
        self.check.lm = create_scripted_lm(name=model)
        self.call_count = 0
        self.lock = threading.Lock()

    def forward(self, example, prediction, trace=None):
        with self.lock:
            self.call_count += 1
        return metric(self.check(number=example.number), prediction)


def wrap_in_closure(judge):
    return lambda example, prediction: judge(example, prediction)


@pytest.mark.parametrize("create_metric", [lambda judge: judge, wrap_in_closure], ids=["module", "closure"])
def test_judge_is_identified_by_prompt_and_model(create_metric):
    def run_compile(judge):
        return CompileHarness(metric=create_metric(judge), run_dir="run", max_metric_calls=30).run()

    used_judge = Judge()
    run_compile(used_judge)
    assert not run_compile(used_judge).requests
    for other_judge in (Judge(instruction="Be lenient."), Judge(model="another")):
        with pytest.raises(ResumeError, match="metric code"):
            run_compile(other_judge)


RESUMING_SCRIPT = """
import functools, os, time
from typing import Annotated, Literal
import dspy, pydantic
from tests.support.compiling import CompileHarness
from tests.support.scripted import metric, create_rows

call_count, log, ANSWERS, START_TIME = 0, [], {"odd", "even"}, time.time()

def count_calls(example, prediction):
    global call_count
    call_count += 1
    log.append(os.getpid())
    return prediction.answer in ANSWERS and prediction.answer in {"odd", "even", "x"} and metric(example, prediction)

def create_closure(weight):
    count = 0
    def score(example, prediction):
        nonlocal count
        count += 1
        return weight * metric(example, prediction)
    return score

class Judge(dspy.Module):
    def __init__(self):
        self.check, self.call_count = dspy.ChainOfThought("number -> answer"), 0
    def forward(self, example, prediction):
        self.call_count += 1
        return metric(example, prediction)

class Checked(dspy.Signature):
    number: Annotated[str, pydantic.AfterValidator(lambda text: text)] = dspy.InputField()
    answer: Literal["odd", "even"] = dspy.OutputField()

rows = [{**row, "tags": {"a", "b", "c"}, "source": object()} for row in create_rows(30)]
metrics = [count_calls, create_closure(2), Judge(), functools.partial(metric, trace=None)]
for index, score in enumerate([*metrics, lambda e, p: START_TIME > 0 and metric(e, p)]):
    run = CompileHarness(dspy.Predict(Checked), rows, score, run_dir=f"run-{index}", max_metric_calls=40).run()
    print(run.result.winner, run.result.score, "|", len(run.requests))
"""


@pytest.mark.slow
def test_new_process_reopens_runs_and_probes_only_a_metric_with_changed_state():
    first_lines = run_python_script(RESUMING_SCRIPT, PYTHONHASHSEED="1").splitlines()
    second_lines = run_python_script(f"# A new comment.\n{RESUMING_SCRIPT}", PYTHONHASHSEED="2").splitlines()
    assert [line.split("|")[0] for line in second_lines] == [line.split("|")[0] for line in first_lines]
    assert [int(line.split("|")[1]) for line in second_lines] == [0, 0, 0, 0, 8]
