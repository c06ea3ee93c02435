import json
import runpy
import stat
import subprocess
import sys
from pathlib import Path

import dspy
import pytest

from dspy_hbbops import load_program
from dspy_hbbops.benchmark.replay.score_tables import read_table
from dspy_hbbops.cli import commands, task_source
from tests.support import scripted
from tests.support.chat_server import API_KEY, start_chat_server
from tests.support.command_line import run_command

TASK_FILE = """
from tests.support import scripted

program = scripted.create_program()
metric = scripted.metric
options = {"max_metric_calls": 80, "mlflow": False, "retrieval": False, "num_threads": 2}


def load(size=60, instruction=scripted.GOOD_INSTRUCTION):
    trainset = scripted.create_rows(int(size))
    testset = scripted.create_rows(10, 500)
    return {"trainset": trainset, "testset": testset, "instructions": [instruction], "demo_sets": [[]]}
"""
# The LM copies the last demo's answer, which is always right only if the demos are retrieved by parity.
RETRIEVAL_TASK_FILE = """
import re

from tests.support import scripted


def encode_parity(texts):
    return [[1.0, int(re.findall("[0-9]+", f"0 {text}")[-1]) % 2] for text in texts]


lm = scripted.create_scripted_lm(lambda system, turns: turns[-2] if len(turns) > 1 else "<answer>?</answer>")
program = scripted.create_program()
metric = scripted.metric
trainset = scripted.create_rows(200)
instructions = ["Answer."]
options = {"max_metric_calls": 400, "mlflow": False, "grow": False, "num_demo_sets": 3, "encoder": encode_parity}
"""
SIGNATURE_OPTIONS = "--signature 'number -> answer' --data numbers.csv"


@pytest.fixture
def requests():
    """Writes the input files, and yields the requests of DSPy's LM."""
    Path("task.py").write_text(TASK_FILE)
    lines = [f"{number:03d};{scripted.get_parity(number)}" for number in range(60)]
    Path("numbers.csv").write_text("\n".join(["Number;Answer", *lines]))
    lm = scripted.create_scripted_lm()
    with dspy.context(lm=lm):
        yield lm.engine.requests


def read_instruction(path):
    program = scripted.create_program()
    program.load(path)
    return program.signature.instructions


@pytest.mark.slow
def test_commands_import_no_heavy_package():
    script = "import sys, dspy_hbbops.cli.commands; print({'torch', 'mlflow', 'dspy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.slow
def test_run_saves_program_in_private_directory(requests):
    assert "held-out" in run_command("run task.py --output out/best.json")
    assert read_instruction("out/best.json") == scripted.GOOD_INSTRUCTION
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o700


@pytest.mark.slow
def test_run_escapes_characters_that_encoding_lacks(requests):
    instruction = f"{scripted.GOOD_INSTRUCTION} 请"
    output = run_command(f"run task.py --output best.json --set 'instruction={instruction}'", charset="cp1252")
    assert "\\u8bf7" in output
    assert read_instruction("best.json") == instruction


@pytest.mark.slow
def test_run_saves_before_printing(requests, monkeypatch):
    def fail_to_print(value):
        raise BrokenPipeError

    monkeypatch.setattr(commands, "print_text", fail_to_print)
    run_command("run task.py --output best.json", expected_status=1)
    assert read_instruction("best.json") == scripted.GOOD_INSTRUCTION


@pytest.mark.slow
def test_run_words_resume_hint_as_option(requests):
    def interrupt(request_count):
        if request_count == 20:
            raise KeyboardInterrupt

    dspy.settings.lm.engine.before = interrupt
    output = run_command("run task.py --run-dir first --num-threads 1", expected_status=130)
    assert f"repeat the command with --run-dir {str(Path('first').absolute())!r}" in output


def test_run_plan_calls_no_model(requests):
    assert "at most 80 metric calls" in run_command("run task.py --plan")
    assert requests == []


def test_open_task_passes_options_to_optimizer(requests):
    options = {"grow": False, "retrieval": True, "max_reflection_calls": 3, "max_prompt_tokens": 500, "auto": "medium"}
    arguments = {"file": Path("task.py"), "reflection_model": "openai/large", "seed": None, **options}
    with task_source.open_task(arguments) as task:
        assert task.options.pop("reflection_lm").model == "openai/large"
        assert task.options.pop("prompt_model").model == "openai/large"
        # The preset replaces the file's max_metric_calls.
        assert task.options == {"mlflow": False, "num_threads": 2, **options}


@pytest.mark.slow
def test_run_optimizes_signature_on_data_file(requests):
    options = "--instruction Answer. --max-metric-calls 120 --no-mlflow --no-retrieval --no-grow --run-dir run"
    assert "12 held-out" in run_command(f"run {SIGNATURE_OPTIONS} {options}")
    assert Path("run/program.json").is_file()
    assert any("<number>\n00" in turns[-1] for _, turns in requests)


@pytest.mark.slow
def test_run_calls_named_server_and_stores_no_key(requests, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with start_chat_server() as server:
        model = f"--model openai/gpt-4o-mini --api-base http://127.0.0.1:{server.server_port}/v1"
        options = "--max-metric-calls 40 --no-mlflow --no-retrieval --run-dir run"
        output = run_command(f"run {SIGNATURE_OPTIONS} {model} {options}")
    assert f"{len(server.billed)} paid LM calls" in output
    assert requests == []
    assert Path("run/program.json").is_file()
    assert not any(API_KEY.encode() in path.read_bytes() for path in Path("run").iterdir())


@pytest.mark.slow
def test_run_saves_better_retrieval_program_beside_plain_one():
    Path("task.py").write_text(RETRIEVAL_TASK_FILE)
    assert "best.retrieval.json" in run_command("run task.py --output best.json")
    task = runpy.run_path("task.py")
    program = load_program("best.retrieval.json", task["program"], encoder=task["encode_parity"])
    with dspy.context(lm=task["lm"]):
        assert [program(number=number).answer for number in ("1001", "1002")] == ["odd", "even"]
    task["program"].load("best.json")


@pytest.mark.slow
def test_show_reopens_run_without_task(requests):
    run_command("run task.py --run-dir run")
    Path("task.py").unlink()
    requests.clear()
    assert scripted.GOOD_INSTRUCTION in run_command("show run")
    assert requests == []
    assert scripted.GOOD_INSTRUCTION in Path("run/report/report.html").read_text(encoding="utf-8")
    assert len(Path("run/report/test_examples.jsonl").read_text().splitlines()) == 10
    assert Path("run/report/progress.png").read_bytes().startswith(b"\x89PNG")
    assert len(run_command("show run --table test_examples").splitlines()) == 11
    assert "leaderboard" in run_command("show run --table scores", expected_status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.py", "no file missing.py"),
        ("run numbers.csv", "--signature and --data"),
        ("run", "either a Python FILE"),
        ("run --signature 'number -> answer'", "with --data"),
        ("run task.py --set color=red", "It takes size"),
        ("run task.py --set size", "NAME=VALUE"),
        ("run task.py --method best", "Unknown method"),
        ("run task.py --output best.pkl", ".json"),
        ("run task.py --max-metric-calls 1", "at least"),
        ("run task.py --test-size 5", "--test-size applies to --signature only"),
        ("run task.py --api-base http://127.0.0.1/v1", "needs a --model"),
        ("run --signature 'number answer' --data numbers.csv", "Cannot parse --signature"),
        ("run --signature 'number -> label' --data numbers.csv", "no column for the field 'label'"),
        (f"run {SIGNATURE_OPTIONS} --test-size 58", "expected at least 62"),
        ("show missing", "missing"),
        ("bench .", "no .json tables"),
        ("bench . --budgets many", "whole numbers"),
    ],
)
def test_command_names_invalid_input_before_any_call(requests, command, message):
    assert message in run_command(command, expected_status=1)
    assert requests == []


def test_run_names_what_task_file_lacks():
    Path("empty.py").write_text("program = trainset = None")
    assert "It lacks metric" in run_command("run empty.py", expected_status=1)


@pytest.mark.slow
def test_record_extends_table_that_bench_reads(requests):
    Path("task.py").write_text(TASK_FILE.replace(', "demo_sets": [[]]', ""))
    command = "record task.py --output tables/parity.json --examples 10 --num-demo-sets 4"
    path = Path("tables/parity.json")
    run_command(f"{command} --prompts 6")
    assert read_table(path).scores.shape == (6, 10)
    run_command(command)
    table = read_table(path)
    assert table.scores.shape == (8, 10)
    assert len(set(requests)) == len(requests)
    assert json.loads(path.read_text())["format_version"] == 1
    best_prompts = table.space.get_prompts(table.candidates[table.scores.mean(axis=1).argmax()])
    assert best_prompts["prompt"].instruction == scripted.GOOD_INSTRUCTION

    report = run_command("bench tables --methods 'hyperband, random' --seeds 1 --budgets 500,750 --processes 2")
    assert "| hyperband" in report
    assert Path("bench_results/curves.png").exists()


def test_record_keeps_unrelated_file(requests):
    Path("task.json").write_text('{"mine": 1}')
    assert "already exists" in run_command("record task.py", expected_status=1)
    assert requests == []
    assert Path("task.json").read_text() == '{"mine": 1}'


def test_compare_plan_lists_every_optimizer(requests):
    output = run_command(f"compare {SIGNATURE_OPTIONS} --plan --gepa-parallel")
    names = [line.split()[0] for line in output.splitlines()[-7:]]
    assert names == ["original", "HbBoPs", "MIPROv2", "GEPA-parallel", "LabeledFewShot", "NearestNeighbors", "total"]
    assert requests == []
