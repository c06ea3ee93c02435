"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class MetricName(StrEnum):
    EXACT = "exact"
    IGNORE_CASE = "ignore-case"
    F1 = "f1"


def create_task_option(description: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=description, rich_help_panel="Task", **settings)


def create_model_option(description: str, **settings: Any) -> Any:
    return Option(help=description, rich_help_panel="Models", **settings)


def create_search_option(description: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=description, rich_help_panel="Search", **settings)


File = Annotated[
    Path | None,
    Argument(help="A Python file that defines program, metric and trainset. Omit it with --signature.", metavar="FILE"),
]
Signature = Annotated[str | None, create_task_option('In place of FILE, a signature such as "text -> category".')]
Data = Annotated[
    str | None,
    create_task_option("With --signature, a CSV, JSON Lines or Parquet file. With FILE, passed to its load function."),
]
Instruction = Annotated[str | None, create_task_option("With --signature, the original instruction.")]
Metric = Annotated[MetricName | None, create_task_option("With --signature, the metric. Default: exact.")]
TestSize = Annotated[
    int | None,
    create_task_option("With --signature, the number of held-out examples. Default: a fifth, at most 200.", min=0),
]
Encoding = Annotated[str | None, create_task_option("With --signature, the data file's encoding. Default: UTF-8.")]
Assignments = Annotated[list[str] | None, create_task_option("NAME=VALUE, passed to FILE's load function.", "--set")]

Model = Annotated[str | None, create_model_option("A DSPy model name, or local/ and a hub id. Default: FILE's.")]
ApiBase = Annotated[str | None, create_model_option("The URL of a chat-completions server for --model.")]
MaxTokens = Annotated[int | None, create_model_option("The maximum number of tokens in a reply of --model.", min=1)]
ReflectionModel = Annotated[str | None, create_model_option("Proposes and rewrites instructions. Default: --model.")]

Auto = Annotated[str | None, create_search_option("The preset budget: light (the default), medium or heavy.")]
MaxMetricCalls = Annotated[int | None, create_search_option("A hard cap on metric calls, in place of the preset's.")]
MaxReflectionCalls = Annotated[int | None, create_search_option("A hard cap on instruction rewrites.")]
Grow = Annotated[
    bool | None, create_search_option("Add candidates during the search, which is the default.", "--grow/--no-grow")
]
Retrieval = Annotated[
    bool | None,
    create_search_option(
        "Let retrieved demos win, or never try them. Default: measure them only.", "--retrieval/--no-retrieval"
    ),
]
NumThreads = Annotated[int | None, create_search_option("The number of calls in flight.")]
Seed = Annotated[int | None, create_search_option("Seeds the split, the candidates and the search.")]

Plan = Annotated[bool, Option("--plan", help="Show the planned calls and cost, and call no model.")]
Mlflow = Annotated[bool | None, Option("--mlflow/--no-mlflow", help="Log to MLflow, which is the default.")]
