"""`inspect`: what the listing of a data set found, before any training."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import shapely

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.api.config_loading import ConfigSource, load_config
from dem_jax.config import Config
from dem_jax.data import cache
from dem_jax.data.listing import Example, Layout, Listing, list_dataset
from dem_jax.data.overlap import compute_geographic_outline
from dem_jax.data.sources import DatasetSpec, get_cell_size
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.tasks import registry
from dem_jax.windows import Window, get_full_window

type SplitParts = dict[str, list[tuple[Example, Window]]]  # each example with the window of its grid that is used

_SAMPLE_COUNT = 16
_SHEET_COLUMN_COUNT = 8


def _resolve_splits(listing: Listing[Any], spec: DatasetSpec, prefix: str) -> SplitParts:
    """Return the splits as training uses them, with a held-out "val" where the set has none."""
    parts: SplitParts = {}
    if "train" in listing.splits:
        for split, sources in spec.split_examples(prefix, listing.splits).items():
            named_examples = {example.name: example for example in listing.splits.get(split, listing.splits["train"])}
            parts[split] = []
            for source in sources:
                example = named_examples[source.name]
                height, width = example.grid.shape
                factor = height / source.grid.shape[0]
                window = Window(round(source.area.row * factor), 0, round(source.area.height * factor), width)
                parts[split].append((example, window))
    if "test" in listing.splits:
        parts["test"] = [(example, get_full_window(example.grid.shape)) for example in listing.splits["test"]]
    return parts


def _describe_example(example: Example, window: Window, directory: Path) -> dict[str, Any]:
    grid = example.grid
    cell_size = get_cell_size(grid)
    description = {
        "name": example.name,
        "files": {role: os.path.relpath(path, directory) for role, path in example.paths.items()},
        "shape": list(window.shape),
        "cell_size": list(cell_size) if cell_size else None,
    }
    if window.shape != grid.shape:
        description["rows"] = f"rows {window.row} to {window.row + window.height - 1}"
    return description


def _describe_set(listing: Listing[Any], parts: SplitParts, layout: Layout[Any]) -> dict[str, Any]:
    splits = {}
    for split, members in parts.items():
        examples = [_describe_example(example, window, listing.directory) for example, window in members]
        cell_sizes = [size for example in examples for size in example["cell_size"] or ()]
        splits[split] = {
            "examples": examples,
            "is_held_out": split not in listing.splits,
            "pixel_count": sum(math.prod(example["shape"]) for example in examples),
            "cell_size": [min(cell_sizes), max(cell_sizes)] if cell_sizes else None,
            **layout.summarize_examples([example for example, _ in members]),
        }
    skipped = dict(listing.skipped)
    used_paths = {path for members in parts.values() for example, _ in members for path in example.paths.values()}
    for split, reason in ("train", "adjacent to a held-out raster"), ("val", "no labels to validate with"):
        for example in listing.splits.get(split, ()):
            skipped |= {path: reason for path in example.paths.values() if path not in used_paths}
    return {
        "directory": str(listing.directory),
        "splits": splits,
        "skipped": {os.path.relpath(path, listing.directory): reason for path, reason in skipped.items()},
    }


def _compute_outline(grid: Grid, is_geographic: bool) -> shapely.Polygon | None:
    if is_geographic:
        return compute_geographic_outline(grid)
    return shapely.box(*grid.bounds) if grid.is_georeferenced else None


def _draw_maps(set_parts: Mapping[Path, SplitParts]) -> Iterator[tuple[str, Any]]:
    """Yield a map of each set: in degrees if any raster has a CRS, and otherwise in the rasters' own coordinates."""
    from dem_jax.evaluation.plots import draw_split_map

    for directory, parts in set_parts.items():
        grids = {
            split: [example.grid.get_subgrid(window) for example, window in members] for split, members in parts.items()
        }
        all_grids = [grid for members in grids.values() for grid in members]
        is_geographic = any(map(compute_geographic_outline, all_grids))
        outlines = {}
        for split, members in grids.items():
            polygons = list(filter(None, (_compute_outline(grid, is_geographic) for grid in members)))
            if polygons:
                outlines[split] = polygons
        omitted_count = len(all_grids) - sum(map(len, outlines.values()))
        note = f" ({omitted_count} rasters have no position on it)" if omitted_count else ""
        if outlines:
            yield f"{directory}{note}", draw_split_map(outlines, is_geographic)


def _draw_samples(config: Config, directory: Path) -> Iterator[tuple[str, Any]]:
    from dem_jax.api.datasets import dataset
    from dem_jax.evaluation.plots import draw_sample_sheet

    samples = []
    for batch in dataset(config, directory, "train"):
        arrays = {key: np.asarray(batch[key]) for key in ("input", "target", "valid")}
        samples += [{key: array[index] for key, array in arrays.items()} for index in range(len(arrays["input"]))]
        if len(samples) >= _SAMPLE_COUNT:
            break
    render_samples = registry.get_task_evaluation(config.task).render_samples
    for start in range(0, min(len(samples), _SAMPLE_COUNT), _SHEET_COLUMN_COUNT):
        rows = render_samples(samples[start : start + _SHEET_COLUMN_COUNT], config)
        yield "Augmented samples, as the network gets them. Magenta is nodata or unlabelled.", draw_sample_sheet(rows)


def _render_page(result: dict[str, Any], set_parts: Mapping[Path, SplitParts], config: Config, directory: Path) -> str:
    from dem_jax.evaluation.inspection_tables import create_file_tables, create_overview_tables
    from dem_jax.evaluation.report import encode_figures, render_template

    is_trainable = not result["errors"] and all("train" in parts for parts in set_parts.values())
    return render_template(
        "inspection.html",
        title=f"The data set {directory.resolve().name}",
        errors=result["errors"],
        summaries=create_overview_tables(result),
        maps=encode_figures(_draw_maps(set_parts)),
        samples=encode_figures(_draw_samples(config, directory)) if is_trainable else [],
        files=create_file_tables(result),
    )


def inspect(
    config: ConfigSource,
    data: StrPath,
    *,
    report: StrPath | None = None,
    model: nn.Module | None = None,
    settings: Sequence[str] = (),
) -> dict[str, Any]:
    """List a data set as `train` and `eval` do, and describe it.

    Args:
        config: The name of a shipped config, a YAML file, a dict, or a loaded config.
        data: A data set, or a directory of the sets that the config names.
        report: Also write a self-contained HTML page here, with a map of the splits and augmented samples.
        model: A network to use in place of the config's `model`.
        settings: Changes to the config, such as `"data.label_filter=class=building"`.

    Returns:
        "task"; "sets", which has each set's "directory", "splits" and "skipped" files with their reasons; and
        "errors", the overlaps between splits for which `train` refuses the data.
    """
    loaded_config = load_config(config, settings, model=model)
    directory = expand_path(data)
    if (directory / cache.CACHE_INDEX_NAME).exists():
        raise InputError(f"{directory} is a prepared cache; inspect the data set that it was made from")
    spec = registry.get_task(loaded_config.task).get_dataset_spec(loaded_config)
    result: dict[str, Any] = {"task": loaded_config.task, "sets": {}, "errors": []}
    set_parts = {}
    with open_output_transaction() as transaction:
        page_path = transaction.reserve_summary(report, ".html")
        for prefix, set_directory in spec.locate_sets(directory).items():
            layout = spec.create_set_layout(prefix)
            listing = list_dataset(set_directory, layout, "inspect", spec.allow_split_overlap)
            set_parts[set_directory] = _resolve_splits(listing, spec, prefix)
            result["sets"][spec.sets[prefix]] = _describe_set(listing, set_parts[set_directory], layout)
            result["errors"] += listing.errors
        if page_path:
            page_path.write_text(_render_page(result, set_parts, loaded_config, directory), "utf-8", "backslashreplace")
    return result
