"""Plots the result of a benchmark."""

import collections
import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_RUNNER_COLORS = {
    "jax": "#2166ac", "jax-plain": "#92c5de", "jax-loop": "#4393c3",
    "torch-eager": "#b2182b", "torch-tuned": "#ef8a62", "torch-graph": "#f4c06b",
    "torch-compile": "#777777", "torch-autotune": "#333333",
}  # fmt: skip


def _plot_bars(axes: Axes, rows: list[dict[str, Any]]) -> None:
    names = [row["runner"] for row in rows]
    bars = axes.barh(names, [row["seconds"] for row in rows], color=[_RUNNER_COLORS[name] for name in names])
    axes.bar_label(bars, fmt="%.3g", padding=2)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(f"seconds for {rows[0]['input']}")


def _plot_size_sweep(axes: Axes, rows: list[dict[str, Any]]) -> None:
    """Plot the step time against the input size, with one line for each runner."""
    sizes = [row["input"].partition("×")[2] for row in rows]
    pixel_counts = {size: math.prod(map(int, size.split("×"))) for size in sizes}
    for name in dict.fromkeys(row["runner"] for row in rows):
        points = sorted(
            (pixel_counts[size], row["seconds"]) for size, row in zip(sizes, rows, strict=True) if row["runner"] == name
        )
        axes.loglog(*zip(*points, strict=True), "o-", color=_RUNNER_COLORS[name], label=name, markersize=4)
    axes.set_xticks(list(pixel_counts.values()), list(pixel_counts))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="size", ylabel="seconds")
    axes.legend(fontsize=8)


def draw_chart(result: dict[str, Any]) -> Figure:
    """Return a figure with a panel for each case, dtype and batch size: lines for a size sweep, and otherwise bars."""
    panels = collections.defaultdict(list)
    for row in result["rows"]:
        panels[f"{row['case']}, {row['dtype']}, batch {row['input'].partition('×')[0]}"].append(row)
    column_count = min(2, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((5.5 * column_count, 0.4 + 2.8 * row_count), layout="constrained")
    figure.suptitle(f"A step on {result['device']}", parse_math=False)
    for index, (title, rows) in enumerate(panels.items(), 1):
        warning = "\n(not comparable)" if any(row["no_ratio_reason"] for row in rows) else ""
        axes = figure.add_subplot(row_count, column_count, index, title=title + warning)
        if len({row["input"] for row in rows}) > 1:
            _plot_size_sweep(axes, rows)
        else:
            _plot_bars(axes, rows)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
