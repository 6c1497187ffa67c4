"""Writes rows of metrics as CSV, Markdown or LaTeX. Names are escaped."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dem_jax._internal.text import escape_unprintable
from dem_jax.evaluation.bootstrap import DERIVED_SUFFIXES
from dem_jax.evaluation.latex_table import format_latex
from dem_jax.evaluation.tables import DEFAULT_OPTIONS, Row, TableOptions, create_full_tables


def _list_csv_keys(rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    """Return every key of `rows`, or only the labels and `columns` with their intervals."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if not columns:
        return keys
    label_keys = [key for key, value in rows[0].items() if isinstance(value, str)]
    derived_keys = [f"{key}_{suffix}" for key in columns for suffix in DERIVED_SUFFIXES]
    return [key for key in (*label_keys, *columns, *derived_keys) if key in keys]


def _format_csv(rows: Sequence[Row], options: TableOptions = DEFAULT_OPTIONS) -> str:
    def format_cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would take these for the start of a formula
            return re.sub(r"^(?=\s*[=+\-@])", "'", escape_unprintable(value))
        return "" if value is None or math.isnan(value) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, _list_csv_keys(rows, options.columns), extrasaction="ignore")
    writer.writeheader()
    writer.writerows({key: format_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _format_markdown(rows: Sequence[Row], options: TableOptions = DEFAULT_OPTIONS) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    def format_line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |\n"

    return "\n".join(
        f"### {escape_text(title)}\n\n{format_line(headings)}{'|---' * len(headings)}|\n"
        f"{''.join(map(format_line, cells))}"
        for title, headings, cells, _ in create_full_tables(rows, options)
    )


# By suffix. Each takes the rows, and optionally `TableOptions`.
TABLE_FORMATTERS: dict[str, Callable[..., str]] = {
    ".csv": _format_csv,
    ".md": _format_markdown,
    ".tex": format_latex,
}
