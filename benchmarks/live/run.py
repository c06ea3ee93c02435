"""Run the live comparison, and append one JSON line for each task, optimizer and seed that has none yet.

python -m benchmarks.live.run DATA_DIRECTORY --seeds 0 1 2
"""

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dspy

from benchmarks.live.optimizers import NUM_THREADS, OPTIMIZERS
from benchmarks.live.recording import RecordingEngine, ReplyStore
from benchmarks.live.tasks import INSTRUCTIONS, SplitSizes, load_task, match_words
from dspy_hbbops import BriefAdapter
from dspy_hbbops.local_model.engine import DEFAULT_MODEL, LocalEngine

RESULTS_PATH = Path(__file__).with_name("results.jsonl")
MAX_ANSWER_TOKENS = 24
MAX_PROPOSAL_TOKENS = 96


def run_optimizer(arguments: argparse.Namespace, store: ReplyStore, run_id: dict[str, Any]) -> dict[str, Any]:
    seed = run_id["seed"]
    task = load_task(run_id["task"], arguments.data_directory, SplitSizes(*run_id["sizes"]), seed)
    engine = RecordingEngine(LocalEngine(run_id["model"], dtype=run_id["dtype"]), store, seed)
    task_model, prompt_model = (
        dspy.LM(f"local/{run_id['model']}", engine=engine, max_tokens=max_tokens, cache=False)
        for max_tokens in (MAX_ANSWER_TOKENS, MAX_PROPOSAL_TOKENS)
    )
    evaluate = dspy.Evaluate(devset=task.testset, metric=match_words, num_threads=NUM_THREADS, max_errors=10**6)
    with dspy.context(lm=task_model, adapter=BriefAdapter()):
        compiled = OPTIMIZERS[run_id["optimizer"]](task, prompt_model, seed)
        compile_usage = engine.pop_usage()
        scores = [int(score) for _, _, score in evaluate(compiled.program).results]
    return {
        **run_id,
        "test_score": sum(scores) / len(scores),
        "metric_calls": compiled.metric_calls,
        **compile_usage,
        "input_tokens_per_call": engine.pop_usage()["input_tokens"] / len(scores),
        "details": compiled.details,
        "test_scores": "".join(map(str, scores)),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=INSTRUCTIONS, default=list(INSTRUCTIONS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--sizes", nargs=3, type=int, default=[150, 50, 60], metavar=SplitSizes._fields)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH)
    parser.add_argument("--replies", type=Path, default=Path("hbbops_runs/live-replies.jsonl"))
    parser.add_argument("--concurrent-runs", type=int, default=1, help="Concurrent runs share forward passes.")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.replies.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    store = ReplyStore(arguments.replies)
    finished_rows = list(map(json.loads, arguments.results.read_text().splitlines()))
    shared = {"model": arguments.model, "dtype": arguments.dtype, "sizes": arguments.sizes}

    def run_if_missing(combination: tuple[int, str, str]) -> None:
        run_id = dict(zip(("seed", "task", "optimizer"), combination, strict=True)) | shared
        if not any(run_id.items() <= row.items() for row in finished_rows):
            row = run_optimizer(arguments, store, run_id)
            with arguments.results.open("a") as file:
                file.write(json.dumps(row) + "\n")

    with ThreadPoolExecutor(arguments.concurrent_runs) as executor:
        list(executor.map(run_if_missing, itertools.product(arguments.seeds, arguments.tasks, arguments.optimizers)))


if __name__ == "__main__":
    main()
