"""Prints the result of a benchmark."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from dem_jax._internal.text import escape_unprintable
from dem_jax.bench.results import Row
from dem_jax.bench.training_loop import LOOP_RUNNER
from dem_jax.bench.workload import get_framework
from dem_jax.evaluation.tables import Table, print_text_tables


def _format_ratio(row: Row) -> str:
    if row["versus_jax"] is None:
        return "-"
    interval = (
        "" if row["versus_jax_low"] is None else f" ({row['versus_jax_low']:.2f} to {row['versus_jax_high']:.2f})"
    )
    return f"{row['versus_jax']:.2f}{interval}"


def _format_round_count(row: Row) -> str:
    uncontended_count = sum(not entry["is_contended"] for entry in row["rounds"])
    return f"{uncontended_count}/{len(row['rounds'])}"


def _create_formatter(key: str, specification: str, scale: float = 1) -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else format(scale * row[key], specification)


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "runner": lambda row: row["runner"],
    "median ms": _create_formatter("seconds", ",.2f", 1e3),
    "spread %": _create_formatter("spread", ".0f"),
    "× jax": _format_ratio,
    "rounds": _format_round_count,
    "samples/s": _create_formatter("samples_per_second", ",.1f"),
    "of matmul %": _create_formatter("matmul_share", ".0f"),
    "compile s": _create_formatter("compile_seconds", ".1f"),
    "pays off after": _create_formatter("break_even_steps", ",.0f"),
    "peak MB": _create_formatter("peak_mb", ",.0f"),
}


def _get_experiment_key(row: Row) -> tuple[str, str, str]:
    return row["case"], row["dtype"], row["input"]


def _create_table(rows: Sequence[Row]) -> Table:
    """Return the table of one experiment, without the columns that have no value."""
    columns = {heading: [format_cell(row) for row in rows] for heading, format_cell in _COLUMNS.items()}
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}
    cost = f"{rows[0]['parameter_count']:,} parameters, {rows[0]['flop_count'] / 1e9:,.2f} GFLOP a step"
    title = escape_unprintable(", ".join([*_get_experiment_key(rows[0]), cost]))
    return Table(title, list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)], 1)


def _list_conclusions(rows: Sequence[Row], omitted: Sequence[Row]) -> list[str]:
    """Return the lines below a table: why ratios or runners are missing, and the headline ratio."""
    reasons = dict.fromkeys(row["no_ratio_reason"] for row in rows if row["no_ratio_reason"])
    lines = [f"No ratio, because {reason}." for reason in reasons]
    lines += [f"Omitted: {entry['reason']}" for entry in omitted]
    torch_rows = [row for row in rows if get_framework(row["runner"]) == "torch"]
    if torch_rows and all(row["versus_jax"] for row in torch_rows):
        best = min(torch_rows, key=lambda row: row["seconds"])
        lines.append(
            f"jax is {_format_ratio(best)} times as fast as {best['runner']}, the fastest PyTorch in this table."
        )
    for row in rows:
        if row["runner"] == LOOP_RUNNER:
            step_count = row["rounds"][0]["step_count"]
            lines.append(f"jax is the bare step, and {LOOP_RUNNER} wrote a checkpoint every {step_count:,} steps.")
    return lines


def print_benchmark(result: dict[str, Any]) -> None:
    """Print the machine, and a table for each experiment in `result`, which `benchmark` returned."""
    thread_counts = sorted({row["thread_count"] for row in result["rows"]})
    print("device:", result["device"])
    print("threads:", ", ".join(map(str, thread_counts)))
    print("versions:", ", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    for key, group in itertools.groupby(result["rows"], _get_experiment_key):
        rows = list(group)
        print()
        print_text_tables([_create_table(rows)])
        for line in _list_conclusions(rows, [row for row in result["omitted"] if _get_experiment_key(row) == key]):
            print(escape_unprintable(line))
