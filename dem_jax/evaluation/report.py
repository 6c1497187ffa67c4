"""The self-contained HTML reports."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from dem_jax.evaluation import plots
from dem_jax.evaluation.tables import HEADLINES, Row, TableOptions, create_full_tables, create_summary_tables
from dem_jax.serialization.model_file import Model
from dem_jax.training.metrics_writer import read_metrics


def encode_figures(figures: plots.CaptionedFigures) -> list[tuple[str, str]]:
    """Return each caption with its figure as a base64 PNG."""
    encoded = []
    for caption, figure in figures:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=90)
        encoded.append((caption, base64.b64encode(buffer.getvalue()).decode()))
    return encoded


def render_template(name: str, **values: Any) -> str:
    """Render a template of this package, with HTML escaping."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("dem_jax", "evaluation"), autoescape=True)
    return environment.get_template(name).render(**values)


def _sort_by_score(rows: Sequence[Row], model: str) -> list[Row]:
    """Return the rows of single regions, with the lowest headline score of `model` first within each table."""

    def get_region_key(row: Row) -> tuple[str, str]:
        return next(iter(row.values())), row["region"]

    scores = {
        get_region_key(row): row[key]
        for row in rows
        for key in HEADLINES
        if row["model"] == model and row["method"] != "told" and not math.isnan(row.get(key, math.nan))
    }
    groups = list(dict.fromkeys(get_region_key(row)[0] for row in rows))
    return sorted(
        rows, key=lambda row: (groups.index(get_region_key(row)[0]), scores.get(get_region_key(row), math.inf))
    )


def _draw_training_curves(models: Mapping[str, Model], model_paths: Mapping[str, Path]) -> plots.CaptionedFigures:
    """Yield the loss curves of each model whose file lies in a run directory."""
    for name, path in model_paths.items():
        stages = {stage.name: read_metrics(path.parent / stage.name) for stage in models[name].config.get_stages()}
        logged_stages = {stage: records for stage, records in stages.items() if records}
        if logged_stages:
            yield f"Loss by step: {name}", plots.draw_loss_curves(logged_stages)


def render_report(
    result: dict[str, Any],
    entries: Mapping[str, Model | Path],
    model_paths: Mapping[str, Path],
    data_directory: Path,
    examples: Sequence[Any],
    draw_example: Callable[..., Any],
    options: TableOptions,
) -> str:
    """Return the page of `eval`. `examples` are the worst cases, as the task's `evaluate` returns them."""
    models = {name: entry for name, entry in entries.items() if isinstance(entry, Model)}
    first_name = next(iter(entries))
    pooled_rows = [row for row in result["rows"] if row["region"] == "pooled"] or result["rows"]
    region_rows = _sort_by_score([row for row in result["rows"] if row["region"] != "pooled"], first_name)
    return render_template(
        "page.html",
        title=f"{', '.join(entries)} on {data_directory.resolve().name}",
        first=first_name,
        pooled=create_summary_tables(pooled_rows, options),
        intervals=create_full_tables(pooled_rows, options),
        regions=create_summary_tables(region_rows, options),
        sections=[(example.title, encode_figures(draw_example(example, models))) for example in examples],
        curves=encode_figures(_draw_training_curves(models, model_paths)),
        cards={name: dict(model.card) for name, model in models.items() if any(dict(model.card).values())},
    )
