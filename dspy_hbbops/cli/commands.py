"""The commands. Each imports what it needs when it runs, so that --help loads neither DSPy nor NumPy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dspy_hbbops.benchmark.output_directory import create_output_directory
from dspy_hbbops.cli import options
from dspy_hbbops.cli.options import create_search_option
from dspy_hbbops.cli.terminal import escape_unencodable_output, print_text, translate_errors
from dspy_hbbops.core.errors import InputError

if TYPE_CHECKING:
    from dspy_hbbops.benchmark.task import Task

# Rich's tracebacks can show local variables, and with them API keys.
app = typer.Typer(
    help="Optimize a DSPy program's instructions and demos in few LM calls.",
    callback=escape_unencodable_output,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("run")
def run_optimizer(
    file: options.File = None,
    plan: options.Plan = False,
    run_dir: Annotated[Path | None, Option(help="The journal's directory. An earlier run's resumes it.")] = None,
    output: Annotated[Path | None, Option(help="A .json file for the program. Default: in --run-dir.")] = None,
    mlflow: options.Mlflow = None,
    signature: options.Signature = None,
    data: options.Data = None,
    instruction: options.Instruction = None,
    metric: options.Metric = None,
    test_size: options.TestSize = None,
    encoding: options.Encoding = None,
    assignments: options.Assignments = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    max_tokens: options.MaxTokens = None,
    reflection_model: options.ReflectionModel = None,
    auto: options.Auto = None,
    max_metric_calls: options.MaxMetricCalls = None,
    max_reflection_calls: options.MaxReflectionCalls = None,
    max_cost: Annotated[float | None, create_search_option("Dollars after which no new call starts.")] = None,
    max_seconds: Annotated[float | None, create_search_option("Seconds after which no new call starts.")] = None,
    max_prompt_tokens: Annotated[int | None, create_search_option("A cap on an instruction plus its demos.")] = None,
    required_text: Annotated[str | None, create_search_option("Text that every instruction must contain.")] = None,
    grow: options.Grow = None,
    retrieval: options.Retrieval = None,
    warm_start: Annotated[Path | None, create_search_option("An earlier run's directory to start from.")] = None,
    method: Annotated[str | None, create_search_option("A named method. Default: pooled.")] = None,
    seed: options.Seed = None,
    num_threads: options.NumThreads = None,
) -> None:
    """Optimize the program in FILE, or a --signature on a --data file."""
    arguments = dict(locals())
    with translate_errors():
        from dspy_hbbops.cli.task_source import open_task
        from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer

        with open_task(arguments) as task:
            if plan:
                print_text(HbBoPsOptimizer(task.metric, **task.options).plan(task.program, **task.arguments))
            else:
                _compile_and_save(task, output)


@app.command("show")
def show_run(
    run_dir: Annotated[Path, Argument(help="The directory of an earlier run.", metavar="RUN_DIR")],
    table: Annotated[str | None, Option(help="Print only the table of this name, and write no file.")] = None,
    output: Annotated[Path | None, Option(help="A directory for the files. Default: RUN_DIR/report.")] = None,
) -> None:
    """Print a run's summary, and write its tables, plots and report. It needs no program, data or model."""
    with translate_errors():
        from dspy_hbbops.cli.run_files import write_run_files
        from dspy_hbbops.reporting.summary import format_rows
        from dspy_hbbops.result import load_result

        result = load_result(run_dir)
        if table is not None:
            tables = result.tables()
            if table not in tables:
                raise InputError(f"--table must be one of {', '.join(tables)}, got {table!r}.")
            print_text(tables[table].to_string(index=False))
            return
        print_text(result)
        print_text(format_rows(write_run_files(result, output or run_dir.expanduser() / "report")))


@app.command("compare")
def compare_optimizers(
    file: options.File = None,
    plan: options.Plan = False,
    seeds: Annotated[int, Option(help="The number of seeds.")] = 3,
    fixed_pool: Annotated[bool, Option("--fixed-pool", help="Search one pool at an equal budget.")] = False,
    gepa: Annotated[bool, Option("--gepa", help="Run GEPA too.")] = False,
    gepa_parallel: Annotated[bool, Option("--gepa-parallel", help="Run GEPA with parallel proposals too.")] = False,
    baselines: Annotated[
        bool | None, Option(help="Score LabeledFewShot and nearest-neighbor demos, which is the default.")
    ] = None,
    output: Annotated[Path | None, Option(help="A directory for the results. An earlier one resumes.")] = None,
    mlflow: options.Mlflow = None,
    signature: options.Signature = None,
    data: options.Data = None,
    instruction: options.Instruction = None,
    metric: options.Metric = None,
    test_size: options.TestSize = None,
    encoding: options.Encoding = None,
    assignments: options.Assignments = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    max_tokens: options.MaxTokens = None,
    reflection_model: options.ReflectionModel = None,
    auto: options.Auto = None,
    max_metric_calls: options.MaxMetricCalls = None,
    max_reflection_calls: options.MaxReflectionCalls = None,
    grow: options.Grow = None,
    retrieval: options.Retrieval = None,
    num_threads: options.NumThreads = None,
) -> None:
    """Compare HbBoPs with MIPROv2, GEPA and baselines on a held-out test set."""
    arguments = dict(locals())
    with translate_errors():
        from dspy_hbbops.benchmark.comparison.comparison import compare
        from dspy_hbbops.cli.task_source import open_task

        with open_task(arguments) as task:
            comparison = compare(
                task.program,
                task.metric,
                **task.arguments,
                seeds=seeds,
                fixed_pool=fixed_pool,
                gepa=gepa,
                gepa_parallel=gepa_parallel,
                baselines=baselines,
                plan=plan,
                output=output,
                **task.options,
            )
        print_text(comparison)


@app.command("record")
def record_scores(
    file: Annotated[Path, Argument(help="A Python file that defines program, metric and trainset.", metavar="FILE")],
    output: Annotated[Path | None, Option(help="The table. Default: FILE's name with .json, here.")] = None,
    examples: Annotated[int, Option(help="The maximum number of examples to score.")] = 250,
    prompts: Annotated[int, Option(help="The maximum number of prompts to score. A larger pool is sampled.")] = 250,
    num_instructions: Annotated[int, Option(help="For each predictor, unless FILE lists its own.")] = 5,
    num_demo_sets: Annotated[int, Option(help="For each predictor, unless FILE lists its own.")] = 50,
    data: options.Data = None,
    assignments: options.Assignments = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    max_tokens: options.MaxTokens = None,
    seed: options.Seed = None,
    num_threads: options.NumThreads = None,
) -> None:
    """Score every prompt on every example, into a table for bench. Repeating the command resumes it."""
    arguments = dict(locals())
    with translate_errors(has_directory_option=False):
        from dspy_hbbops.benchmark.replay.recording import record_table
        from dspy_hbbops.cli.task_source import open_task

        with open_task(arguments) as task:
            table_path = output or Path(f"{file.stem}.json")
            _prepare_output_file(table_path)
            result = record_table(task, table_path, max_examples=examples, max_prompts=prompts)
        print_text(f"Wrote {table_path} from {result.metric_calls:,} metric calls.")


@app.command("bench")
def replay_tables(
    directory: Annotated[Path, Argument(help="A directory of recorded tables.", metavar="DIRECTORY")],
    methods: Annotated[str | None, Option(help="Comma-separated names. Default: pooled and five peers.")] = None,
    seeds: Annotated[int, Option(help="The number of seeds for each table.", min=1)] = 40,
    budgets: Annotated[str, Option(help="Comma-separated numbers of metric calls.")] = "750,1562,3125,6250",
    processes: Annotated[int, Option(help="Default: one for each core.", show_default=False)] = os.cpu_count() or 1,
    output: Annotated[Path, Option(help="The results' directory. An earlier one resumes.")] = Path("bench_results"),
) -> None:
    """Replay methods on recorded tables, at no cost."""
    with translate_errors():
        from dspy_hbbops.benchmark.replay.bench import DEFAULT_METHODS, plan_runs, run_benchmark
        from dspy_hbbops.benchmark.replay.report import write_report
        from dspy_hbbops.benchmark.replay.score_tables import read_tables

        budget_texts = budgets.replace(",", " ").split()
        if not budget_texts or not all(map(str.isdecimal, budget_texts)):
            raise InputError(f"--budgets takes comma-separated whole numbers, got {budgets!r}.")
        method_names = (methods or "").replace(",", " ").split() or DEFAULT_METHODS
        runs = plan_runs(read_tables(directory), method_names, range(seeds), list(map(int, budget_texts)))
        print_text(write_report(run_benchmark(runs, output, processes), output))


def _compile_and_save(task: "Task", program_path: Path | None) -> None:
    from dspy_hbbops.reporting.summary import format_rows
    from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer
    from dspy_hbbops.teleprompt.saving import save_program

    optimizer = HbBoPsOptimizer(task.metric, **task.options)
    if program_path is not None:
        _prepare_output_file(program_path)
    try:
        program = optimizer.compile(task.program, **task.arguments)
        result = optimizer.result
        assert result is not None
        assert result.run_dir is not None
        program_path = program_path or result.run_dir / "program.json"
        save_program(program, program_path)
        saved_paths = [("Program", str(program_path))]
        if result.retrieval_program is not None and not task.options.get("retrieval"):
            retrieval_path = program_path.with_suffix(".retrieval.json")
            save_program(result.retrieval_program, retrieval_path)
            saved_paths.append(("Retrieval", str(retrieval_path)))
    finally:
        # After saving, so that an error in printing cannot lose the program.
        if optimizer.result is not None and optimizer.result.metric_calls:
            print_text(optimizer.result)
    print_text(format_rows(saved_paths))


def _prepare_output_file(path: Path) -> None:
    """Raises InputError or OSError, before any call is paid for, if `path` cannot be written."""
    if path.suffix != ".json" or path.is_dir():
        raise InputError(f"--output must name a .json file, got {str(path)!r}.")
    create_output_directory(path.parent)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--output {str(path)!r} is not writable.")
