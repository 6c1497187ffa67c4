"""Writes the pooled rows as booktabs tables that fit one column of a two-column paper."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dem_jax._internal.text import escape_unprintable
from dem_jax.evaluation.tables import DEFAULT_OPTIONS, Row, TableOptions, format_value, get_heading, group_rows

_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_ESCAPES |= {"°": r"$^\circ$", "²": "$^2$", "σ": r"$\sigma$"}
_ESCAPES |= {character: f"\\{character}" for character in "&%$#_{}"}

_DEFAULT_COLUMNS = ("rmse", "psnr", "ssim", "iou", "boundary_f1", "building_f1", "edge_f1")
_HIGHER_IS_BETTER = {"cut", "psnr", "ssim", "stream_f1", "iou", "f1", "precision", "recall", "accuracy"}
_HIGHER_IS_BETTER |= {"boundary_f1", "building_f1", "edge_f1"}
_CLOSER_TO_ZERO_IS_BETTER = {"rmse", "bias", "mae", "nmad", "le95", "slope", "aspect", "curvature", "new_pits"}
_CLOSER_TO_ZERO_IS_BETTER |= {"spectrum_error", "rmse_slope_0_5", "rmse_slope_5_15", "rmse_slope_15_30"}
_CLOSER_TO_ZERO_IS_BETTER |= {"rmse_slope_30_90"}

# A column of 240 pt holds 56 digits of 4.25 pt in \footnotesize, and the gap between two cells takes 1.5.
_MAX_WIDTH_CHARACTERS = 56
_GAP_CHARACTERS = 1.5


class _Column(NamedTuple):
    cells: list[str]  # LaTeX, starting with the heading
    width: int  # in printed characters


def _escape_text(text: str) -> str:
    return escape_unprintable(text).translate(str.maketrans(_ESCAPES))


def _create_label_column(rows: Sequence[Row]) -> _Column:
    labels = [
        row["model"] if row["method"] in ("model", row["model"]) else f"{row['model']} ({row['method']})"
        for row in rows
    ]
    return _Column(["Model", *map(_escape_text, labels)], max(map(len, labels)))


def _find_best_text(key: str, rows: Sequence[Row]) -> str | None:
    """Return the best value as it is printed, or None if `key` has no known direction."""
    scored_rows = [row for row in rows if row.get(key) is not None and math.isfinite(row[key])]
    if not scored_rows or key not in _HIGHER_IS_BETTER | _CLOSER_TO_ZERO_IS_BETTER:
        return None
    best_row = max(scored_rows, key=lambda row: row[key] if key in _HIGHER_IS_BETTER else -abs(row[key]))
    return format_value(key, best_row)


def _create_column(heading: str, rows: Sequence[Row], format_cell: Callable[[Row], tuple[str, int]]) -> _Column:
    cells, widths = zip(*map(format_cell, rows), strict=True)
    return _Column([_escape_text(heading), *cells], max(len(heading), *widths))


def _create_metric_column(key: str, rows: Sequence[Row]) -> _Column:
    best_text = _find_best_text(key, rows)

    def format_cell(row: Row) -> tuple[str, int]:
        mean = format_value(key, row)
        if mean == "-":
            return "--", 1
        markup = rf"\mathbf{{{mean}}}" if mean == best_text else mean.replace(",", "{,}")
        deviation = format_value(key, row, "_std")
        if deviation == "-":
            return f"${markup}$", len(mean)
        return rf"${markup}{{\pm}}{deviation}$", len(mean) + 1 + len(deviation)

    return _create_column(get_heading(key), rows, format_cell)


def _create_difference_column(key: str, rows: Sequence[Row]) -> _Column:
    def format_cell(row: Row) -> tuple[str, int]:
        difference, low, high = (format_value(key, row, suffix) for suffix in ("_diff", "_diff_low", "_diff_high"))
        if difference == "-":
            return "--", 1
        text = difference if low == "-" else f"{difference}~[{low}, {high}]"
        return f"${text}$", len(text)

    heading = f"{get_heading(key)} diff."
    return _create_column(heading, rows, format_cell)


def _format_tabular(title: str, columns: Sequence[_Column]) -> str:
    heading, *lines = (" & ".join(cells) + r" \\" for cells in zip(*(column.cells for column in columns), strict=True))
    alignments = "l" + "r" * (len(columns) - 1)
    start = [
        f"% {title}",
        r"{\footnotesize\setlength{\tabcolsep}{3pt}%",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
    ]
    return "\n".join([*start, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}}", ""])


def format_latex(rows: Sequence[Row], options: TableOptions = DEFAULT_OPTIONS) -> str:
    """Return a `tabular` for each sampling or output, with mean ± standard deviation and the best value in bold.

    With `options.baseline`, the first metric is followed by its difference and that difference's interval. Without
    `options.columns`, metrics are dropped from the right until the table fits.
    """
    tables = []
    for group in group_rows(rows, options.columns or _DEFAULT_COLUMNS):
        if not group.metric_keys:
            continue
        members = [row for row in group.rows if row["region"] == group.rows[0]["region"]]  # pooled rows come first
        columns = [_create_label_column(members), *(_create_metric_column(key, members) for key in group.metric_keys)]
        min_column_count = 2
        if options.baseline and group.headline_key:
            index = 2 + group.metric_keys.index(group.headline_key)
            columns.insert(index, _create_difference_column(group.headline_key, members))
            min_column_count = index + 1
        while not options.columns and len(columns) > min_column_count:
            if sum(column.width + _GAP_CHARACTERS for column in columns) - _GAP_CHARACTERS <= _MAX_WIDTH_CHARACTERS:
                break
            columns.pop()
        tables.append(_format_tabular(f"{group.title}, region: {escape_unprintable(members[0]['region'])}", columns))
    return "% Requires \\usepackage{booktabs}\n" + "\n".join(tables)
