"""Formats the result of `inspect` as tables, for the terminal and the HTML page."""

from collections.abc import Sequence
from typing import Any

from dem_jax._internal.text import escape_unprintable
from dem_jax.evaluation.tables import Table


def _format_range(limits: Sequence[float] | None) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in limits)) if limits else "-"


def _create_table(title: str, records: Sequence[dict[str, str]], label_column_count: int | None = None) -> Table:
    headings = list(dict.fromkeys(key for record in records for key in record))
    cells = [[escape_unprintable(record.get(heading, "-")) for heading in headings] for record in records]
    return Table(escape_unprintable(title), headings, cells, label_column_count or len(headings))


def _format_split(name: str, split: dict[str, Any]) -> dict[str, str]:
    record = {
        "split": f"{name} (held out)" if split["is_held_out"] else name,
        "examples": f"{len(split['examples']):,}",
        "Mpx": f"{split['pixel_count'] / 1e6:,.2f}",
        "cell size m": _format_range(split["cell_size"]),
    }
    if "pair_ratio" in split:
        record["coarse / fine"] = _format_range(split["pair_ratio"])
    return record | {f"{name} %": f"{value:.1f}" for name, value in split.get("class_balance", {}).items()}


def create_overview_tables(result: dict[str, Any]) -> list[Table]:
    """Return, for each set, the sizes and the class balance of its splits, and its label codes."""
    tables = []
    for content in result["sets"].values():
        splits = content["splits"]
        records = [_format_split(name, split) for name, split in splits.items()]
        tables.append(_create_table(f"Splits of {content['directory']}", records, 1))
        codes = [
            {"split": name, "code": code, "class": meaning}
            for name, split in splits.items()
            for code, meaning in split.get("label_codes", {}).items()
        ]
        if codes:
            tables.append(_create_table(f"Label codes of {content['directory']}", codes))
    return tables


def _format_example(example: dict[str, Any]) -> dict[str, str]:
    record = {"name": example["name"], **example["files"], "shape": "{} × {}".format(*example["shape"])}
    record["cell size m"] = _format_range(example["cell_size"])
    if "rows" in example:
        record["part"] = example["rows"]
    return record


def _truncate_records(records: list[dict[str, str]], max_row_count: int | None) -> list[dict[str, str]]:
    if max_row_count is None or len(records) <= max_row_count:
        return records
    summary = dict.fromkeys(records[0], "") | {next(iter(records[0])): f"and {len(records) - max_row_count:,} more"}
    return [*records[:max_row_count], summary]


def create_file_tables(result: dict[str, Any], max_row_count: int | None = None) -> list[Table]:
    """Return the files of each split by role, and the skipped files. `max_row_count` is per split or reason."""
    tables = []
    for content in result["sets"].values():
        for name, split in content["splits"].items():
            records = _truncate_records(list(map(_format_example, split["examples"])), max_row_count)
            tables.append(_create_table(f"Files of {name} in {content['directory']}", records))
        skipped = []
        for reason in dict.fromkeys(content["skipped"].values()):
            records = [{"path": path, "reason": reason} for path, text in content["skipped"].items() if text == reason]
            skipped += _truncate_records(records, max_row_count)
        if skipped:
            tables.append(_create_table(f"Skipped in {content['directory']}", skipped))
    return tables
