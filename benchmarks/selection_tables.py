"""The published tables on fixed pools. Each builder takes the directory of the raw results, like those of `build`."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from benchmarks.published_tables import Column, read_replay_results, read_rows, summarize_rows
from benchmarks.small_budgets import BETTER_INSTRUCTION, BETTER_ORIGINAL
from dspy_hbbops.benchmark.replay.report import format_mean_and_error
from dspy_hbbops.methods.registry import DEFAULT_METHOD

PEER = "triple-sh"
# The calls of the default method and of the peer.
COMPARED_BUDGETS = ((750, 750), (1562, 1562), (3125, 3125), (750, 1562), (1562, 3125))


def build_small_budget_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "tables/small-budgets.jsonl").sort_values("budget", kind="stable")
    percentages = 100.0 * rows["is_best"]
    rows["method"] = rows["method"].map("`{}`".format)
    rows["found"] = percentages.where(rows["case"] == BETTER_INSTRUCTION)
    rows["replaced"] = (100 - percentages).where(rows["case"] == BETTER_ORIGINAL)
    pools = rows["pool"].unique()
    for pool in pools:
        rows[pool] = rows["found"].where(rows["pool"] == pool)
    columns = [
        Column("found", "Instruction found, %", has_error=True),
        *(Column(pool, pool) for pool in pools),
        Column("replaced", "Original replaced, %", has_error=True),
        Column("calls", "Calls spent"),
    ]
    return summarize_rows(rows, {"budget": "Calls", "method": "Method"}, columns)


def build_lead_table(directory: Path) -> pd.DataFrame:
    """The peer's shortfall minus the default method's. The error is over seeds, which share their validation sets."""
    rows = read_replay_results(directory)
    shortfalls = rows.groupby(["method", "budget", "group", "seed"])["shortfall"].mean()
    columns = {}
    for calls, peer_calls in COMPARED_BUDGETS:
        leads = (shortfalls[PEER, peer_calls] - shortfalls[DEFAULT_METHOD, calls]).groupby("group")
        heading = f"{calls:,}" if calls == peer_calls else f"{calls:,} against {peer_calls:,}"
        columns[heading] = leads.apply(lambda values: format_mean_and_error(values.mean(), values.sem(), digits=2))
    return pd.DataFrame(columns).rename_axis(index="Tables")


def build_fabolas_grid_table(directory: Path) -> pd.DataFrame:
    rows = read_rows(directory / "baselines/fabolas_grids.jsonl")
    seed_means = rows.groupby(["method", "seed"], sort=False)["shortfall"].mean().reset_index()
    table = summarize_rows(seed_means, {"method": "Method"}, [Column("shortfall", "Shortfall", ".1f", has_error=True)])
    return table.rename(index="`{}`".format)


SELECTION_TABLE_BUILDERS: dict[str, Callable[[Path], pd.DataFrame]] = {
    "small-budgets": build_small_budget_table,
    "leads": build_lead_table,
    "fabolas-grids": build_fabolas_grid_table,
}
