"""Formats rows of metrics as tables, for the terminal, the HTML page and the table files."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table

from dem_jax._internal.text import escape_unprintable
from dem_jax.evaluation.bootstrap import DERIVED_SUFFIXES

_HEADINGS = {
    "cut": "RMSE cut %", "rmse": "RMSE m", "psnr": "PSNR dB", "bias": "bias m", "mae": "MAE m", "nmad": "NMAD m",
    "le95": "LE95 m", "slope": "slope °", "aspect": "aspect °", "curvature": "curv.", "new_pits": "pits/km²",
    "coverage": "in 2σ %", "ssim": "SSIM", "stream_f1": "stream F1", "spectrum_error": "spectrum dB",
    "rmse_slope_0_5": "RMSE 0-5°", "rmse_slope_5_15": "RMSE 5-15°", "rmse_slope_15_30": "RMSE 15-30°",
    "rmse_slope_30_90": "RMSE 30-90°", "shift_east": "shift E m", "shift_north": "shift N m",
    "removed_bias": "removed bias m", "seed_count": "seeds", "parameter_count": "parameters",
    "precision": "precision", "recall": "recall", "accuracy": "accuracy", "vertices": "vertices",
    "iou": "IoU", "f1": "F1", "boundary_f1": "boundary F1", "building_f1": "building F1", "edge_f1": "edge F1",
}  # fmt: skip
_SLOPE_CLASS_KEYS = [key for key in _HEADINGS if key.startswith("rmse_slope_")]
_DECIMAL_COUNTS = {
    "ssim": 4,
    **dict.fromkeys(["rmse", "bias", "mae", "nmad", "le95", "removed_bias", *_SLOPE_CLASS_KEYS], 3),
    **dict.fromkeys(["slope", "spectrum_error", "shift_east", "shift_north"], 2),
}
_USER_METRIC_DECIMAL_COUNT = 4

HEADLINES = ("cut", "iou", "edge_f1")

Row = dict[str, Any]


class TableOptions(NamedTuple):
    """The arguments `columns` and `baseline` of `evaluate`."""

    columns: Sequence[str] = ()
    baseline: str | None = None


DEFAULT_OPTIONS = TableOptions()


class RowGroup(NamedTuple):
    """The rows of one table. `headline_key` is the metric whose interval and difference a summary shows."""

    title: str
    rows: list[Row]
    label_keys: list[str]
    metric_keys: list[str]
    headline_key: str | None


class Table(NamedTuple):
    title: str
    headings: list[str]
    cells: list[list[str]]
    label_column_count: int  # the leading columns, which hold text


def format_value(key: str, row: Row, suffix: str = "") -> str:
    """Return `row[key + suffix]` with the decimals of `key`, or "-" if it is missing or NaN."""
    value = row.get(key + suffix)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if key == "parameter_count":
        return f"{value:,}"
    is_user_metric = key not in _HEADINGS and f"{key}_diff" in row
    decimal_count = _DECIMAL_COUNTS.get(key, _USER_METRIC_DECIMAL_COUNT if is_user_metric else 1)
    return f"{value:z.{decimal_count}f}" if isinstance(value, float) else escape_unprintable(value)


def _format_with_deviation(key: str, row: Row) -> str:
    deviation = format_value(key, row, "_std")
    return format_value(key, row) + ("" if deviation == "-" else f" ± {deviation}")


def _format_with_interval(key: str, row: Row, suffix: str = "") -> str:
    value = format_value(key, row, suffix) if suffix else _format_with_deviation(key, row)
    low = format_value(key, row, f"{suffix}_low")
    high = format_value(key, row, f"{suffix}_high")
    return value if low == "-" else f"{value} ({low} to {high})"


def get_heading(key: str) -> str:
    """Return the column heading of a row's key."""
    return escape_unprintable(_HEADINGS.get(key, key))


def group_rows(rows: Sequence[Row], columns: Sequence[str] = ()) -> Iterator[RowGroup]:
    """Yield a group for each value of the rows' first key. Its metrics are those of `columns` that have a value."""
    groups = collections.defaultdict(list)
    for row in rows:
        key, value = next(iter(row.items()))
        groups[escape_unprintable(f"{key}: {value}")].append(row)
    for title, members in groups.items():
        all_keys = dict.fromkeys(key for row in members for key in row)
        derived_keys = {f"{key}_{suffix}" for key in all_keys for suffix in DERIVED_SUFFIXES}
        keys = [key for key in all_keys if key not in derived_keys][1:]
        label_count = next((i for i, key in enumerate(keys) if not isinstance(members[0].get(key), str)), len(keys))
        has_seeds = any(row.get("seed_count", 1) > 1 for row in members)
        candidates = columns or [key for key in keys[label_count:] if has_seeds or key != "seed_count"]
        metric_keys = [key for key in candidates if any(format_value(key, row) != "-" for row in members)]
        headline_keys = [key for key in metric_keys if (f"{key}_diff" in all_keys if columns else key in HEADLINES)]
        yield RowGroup(title, members, keys[:label_count], metric_keys, next(iter(headline_keys), None))


def _create_table(title: str, group: RowGroup, columns: Sequence[tuple[str, list[str]]]) -> Table:
    """Return a table of the labels of `group`, followed by `columns`, which are headings with their cells."""
    labels = [(get_heading(key), [format_value(key, row) for row in group.rows]) for key in group.label_keys]
    headings, cells = zip(*labels, *columns, strict=True)
    return Table(title, list(headings), [list(row) for row in zip(*cells, strict=True)], len(labels))


def create_summary_tables(rows: Sequence[Row], options: TableOptions = DEFAULT_OPTIONS) -> list[Table]:
    """Return tables in which only the headline metric has its interval, and its difference from the baseline's."""
    tables = []
    for group in group_rows(rows, options.columns):
        has_baseline = len({row.get("model") for row in group.rows}) > 1
        columns = []
        for key in group.metric_keys:
            if key in _SLOPE_CLASS_KEYS and not options.columns:
                continue
            format_cell = _format_with_interval if key == group.headline_key else _format_with_deviation
            columns.append((get_heading(key), [format_cell(key, row) for row in group.rows]))
            # "cut" is already a difference from the default baseline.
            if has_baseline and key == group.headline_key and (key != "cut" or options.baseline):
                columns.append(("over the baseline", [_format_with_interval(key, row, "_diff") for row in group.rows]))
        tables.append(_create_table(group.title, group, columns))
    return tables


def create_full_tables(rows: Sequence[Row], options: TableOptions = DEFAULT_OPTIONS) -> list[Table]:
    """Return tables of every metric with its interval, and of every difference from the baseline with its own."""
    tables = []
    for group in group_rows(rows, options.columns):
        for suffix, title in [
            ("", group.title),
            ("_diff", f"{group.title}, less {options.baseline or 'the baseline'}"),
        ]:
            columns = [
                (get_heading(key), [_format_with_interval(key, row, suffix) for row in group.rows])
                for key in group.metric_keys
                if any(key + suffix in row for row in group.rows)
            ]
            tables.append(_create_table(escape_unprintable(title), group, columns))
    return tables


def print_text_tables(tables: Sequence[Table]) -> None:
    """Print tables to standard output, without markup, and without wrapping or truncating a cell."""
    console = rich.console.Console(width=1000, markup=False, emoji=False, highlight=False)
    for title, headings, cells, label_column_count in tables:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(headings):
            table.add_column(heading, justify="left" if index < label_column_count else "right")
        for row in cells:
            table.add_row(*row)
        console.print(title, table)


def print_tables(result: dict[str, Any], columns: Sequence[str] = ()) -> None:
    """Print the summary tables of `result["rows"]`, with only the metrics in `columns` if it has any."""
    print_text_tables(create_summary_tables(result["rows"], TableOptions(columns, result.get("baseline"))))
