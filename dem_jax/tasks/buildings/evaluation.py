"""Scores footprints on the grid of each image: the mask, the polygons and the edges.

Only one image is in memory at a time. Each is reduced to additive counts before the next is read.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from skimage import color, feature, filters

from dem_jax._internal import progress
from dem_jax.config.buildings import BuildingData, BuildingsConfig
from dem_jax.data.listing import list_dataset
from dem_jax.errors import InputError
from dem_jax.evaluation import memory
from dem_jax.evaluation.bootstrap import BootstrapAccumulator
from dem_jax.evaluation.comparison import Comparison, MethodKey, decode_means
from dem_jax.evaluation.line_matching import count_line_matches
from dem_jax.evaluation.worst_cases import WorstCaseTracker, find_largest_error_window
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.buildings import image_predictions, metrics
from dem_jax.tasks.buildings.dataset import Example
from dem_jax.tasks.buildings.image_predictions import ImagePrediction
from dem_jax.tasks.buildings.labels.edges import UNLABELLED, compute_edge_labels, is_building
from dem_jax.tasks.buildings.layout import BuildingLayout
from dem_jax.tasks.buildings.layout import matches_dataset_layout as matches_dataset_layout
from dem_jax.windows import crop_array, get_full_window

type Entries = Mapping[str, Model | Path]  # models, and directories of predictions, by name
type RowKey = tuple[str, str, str]  # an output, an entry and a method

OPTION_NAMES = {"building_codes", "unlabelled_codes", "label_filter", "src_nodata", "dsm_nodata", "src_unit", "stretch"}

# The peak memory of scoring one image: for each of its pixels, for each pixel and entry, and for each pixel of the
# grid that a model runs on.
_BYTES_PER_PIXEL = 90
_BYTES_PER_ENTRY_PIXEL = 16
_BYTES_PER_MODEL_PIXEL = 8
# For each output: the number of built-in statistics, which those of the user's metrics follow, and their reader.
_METRIC_FUNCTIONS = {
    "footprints": (metrics.FOOTPRINT_STATISTIC_COUNT, metrics.compute_footprint_metrics),
    "edges": (metrics.EDGE_STATISTIC_COUNT, metrics.compute_edge_metrics),
}
_CANNY = "canny", "canny"
_SOBEL = "sobel", "sobel"


class ReportExample(NamedTuple):
    """A detail of one image, with each model's prediction."""

    title: str
    grid: Grid
    colour: np.ndarray
    label: np.ndarray
    predictions: dict[str, ImagePrediction]


def _read_labels(example: Example, image: Imagery) -> np.ndarray:
    """Return the labels on the image's grid, in the codes of `labels.edges`.

    A mask states which pixels are labelled. Polygons label all that the image's metadata does not mark as nodata. A
    nodata value that is also the value of saturated white does not count, because roofs may have it.
    """
    window = get_full_window(image.grid.shape)
    label = example.labels.create_reader(image.grid, image.grid)(window)
    if example.labels.is_vector:
        values, is_nodata = image.read_raw(window, image.bands)
        if values.dtype.kind == "u" and image.dataset.nodata == np.iinfo(values.dtype).max:
            is_nodata &= (values != image.dataset.nodata).any(-1)
        label[is_nodata] = UNLABELLED
    return label


def _compute_statistics(
    predictions: Mapping[str, ImagePrediction],
    colour: np.ndarray,
    label: np.ndarray,
    instances: np.ndarray,
    comparison: Comparison,
) -> dict[RowKey, np.ndarray]:
    """Every labelled pixel counts, including one that the image reader infers to be nodata."""
    valid = label != UNLABELLED
    statistics = {}
    lines = {}
    for name, prediction in predictions.items():
        for method, predicted in prediction.instances.items():
            polygons = prediction.polygons if method == "polygons" else None
            counts = metrics.compute_footprint_statistics(predicted, instances, valid, polygons)
            user_statistics = comparison.compute_user_statistics(predicted > 0, instances > 0, valid)
            statistics["footprints", name, method] = np.concatenate([counts, user_statistics])
        if prediction.edge_probability is not None:
            lines[name, "stage 1" if prediction.instances else "model"] = prediction.edge_probability > 0.5
    if lines:
        grey = color.rgb2gray(np.nan_to_num(colour))
        lines[_CANNY] = feature.canny(grey, 2, mask=valid & ~np.isnan(colour[..., 0]))
        gradient = filters.sobel(grey)
        lines[_SOBEL] = gradient > filters.threshold_otsu(gradient)
        target_edges = compute_edge_labels(label)
        for (name, method), line in lines.items():
            counts = count_line_matches(line, target_edges, valid)
            user_statistics = comparison.compute_user_statistics(line, target_edges, valid)
            statistics["edges", name, method] = np.concatenate([counts, user_statistics])
    return statistics


def _select_baseline(baseline: str | None, method: str, keys: Sequence[MethodKey]) -> MethodKey:
    """Return the row of `baseline` among those of one output, or else Canny's, or else that of the first model."""
    if _CANNY in keys:
        return next((key for key in keys if key[0] == baseline), _CANNY)
    candidates = [key for key in keys if key[1] == method]
    return next((key for key in candidates if key[0] == baseline), candidates[0])


def _create_rows(
    region: str, unit_statistics: Mapping[RowKey, Sequence[np.ndarray]], comparison: Comparison
) -> list[dict[str, Any]]:
    output_metrics: dict[str, dict[MethodKey, Any]] = collections.defaultdict(dict)
    for (output, name, method), units in unit_statistics.items():
        accumulator = BootstrapAccumulator(len(units))
        for statistics in units:
            accumulator.add_unit(statistics)
        statistic_count, compute_metrics = _METRIC_FUNCTIONS[output]
        counts, user_sums = np.split(accumulator.compute_totals(), [statistic_count], axis=1)
        output_metrics[output][name, method] = compute_metrics(counts) | decode_means(
            comparison.metric_functions, user_sums
        )
    select_baseline = functools.partial(_select_baseline, comparison.baseline)
    rows = []
    for output, entry_metrics in output_metrics.items():
        labels = {"output": output, "region": region}
        rows += comparison.create_rows(labels, entry_metrics, select_baseline, {_CANNY: 0, _SOBEL: 0})
    return rows


def _create_report_example(
    title: str, grid: Grid, colour: np.ndarray, label: np.ndarray, predictions: Mapping[str, ImagePrediction]
) -> ReportExample:
    is_predicted = next(iter(predictions.values())).instances.get("polygons", 0) > 0
    window = find_largest_error_window((is_building(label) ^ is_predicted) & (label != UNLABELLED))
    details = {}
    for name, (instances, polygons, edges) in predictions.items():
        cropped_instances = {method: crop_array(values, window) for method, values in instances.items()}
        details[name] = ImagePrediction(
            cropped_instances, polygons, None if edges is None else crop_array(edges, window)
        )
    return ReportExample(
        title, grid.get_subgrid(window), crop_array(colour, window), crop_array(label, window), details
    )


def _list_examples(directory: Path, entries: Entries, data_options: dict[str, Any]) -> list[Example]:
    """Labels are read by their own codes. A model's other codes apply only if its building codes are the given ones."""
    configs = [entry.config for entry in entries.values() if isinstance(entry, Model)]
    model_data = [config.data for config in configs if isinstance(config, BuildingsConfig)]
    data = BuildingData.from_keywords(**data_options)
    for trained in model_data:
        if data.building_codes and data.building_codes == trained.building_codes:
            trained_codes = trained.model_dump(include={"other_codes", "unlabelled_codes"})
            data = BuildingData.from_keywords(**trained_codes | data_options)
            break
    available_bytes = memory.get_available_bytes()
    pixel_sizes = [trained.pixel_size for trained in model_data if trained.pixel_size]

    def check_image(path: Path, grid: Grid) -> None:
        area_ratio = (
            np.prod(grid.get_ground_resolution()) / min(pixel_sizes) ** 2
            if pixel_sizes and grid.is_georeferenced
            else 1
        )
        bytes_per_pixel = _BYTES_PER_PIXEL + _BYTES_PER_ENTRY_PIXEL * len(entries)
        # Larger cells than a model accepts are refused when its scene is opened.
        bytes_per_pixel += _BYTES_PER_MODEL_PIXEL * min(area_ratio, 100)
        memory.check_raster_fits(path, grid.shape, bytes_per_pixel, available_bytes)

    return list_dataset(directory, BuildingLayout(data, check_image), "eval").splits["test"]


def evaluate(
    entries: Entries,
    directory: Path,
    comparison: Comparison,
    output_directories: Mapping[str, Path],
    **data_options: Any,
) -> tuple[list[dict[str, Any]], list[ReportExample]]:
    """Score `entries` on the split in `directory`. `data_options` are keys of `BuildingData`.

    The masks that an entry predicts are saved if it has a key in `output_directories`.

    Returns:
        The rows, first the pooled ones and then those of each image, and the worst images.
    """
    metric_names = [name for count, compute in _METRIC_FUNCTIONS.values() for name in compute(np.zeros((1, count)))]
    comparison.check_names(metric_names, [_CANNY[0], _SOBEL[0]])
    first_model = next(iter(comparison.entry_names))
    examples = _list_examples(directory, entries, data_options)
    predict_functions = {
        name: image_predictions.create_prediction_reader(entry, examples)
        if isinstance(entry, Path)
        else functools.partial(image_predictions.predict_image, entry)
        for name, entry in entries.items()
    }
    rows = []
    region_statistics: dict[RowKey, dict[str, Any]] = collections.defaultdict(lambda: collections.defaultdict(int))
    worst_cases = WorstCaseTracker[ReportExample]()

    def score_image(example: Example) -> bool:
        """Record the rows of one image, and return whether it has a labelled building."""
        image = example.open_rasters()[0]
        grid = image.grid
        predictions = {name: predict(example, grid) for name, predict in predict_functions.items()}
        for name, output_directory in output_directories.items():
            image_predictions.save_prediction(output_directory, example.name, predictions[name], grid)
        colour = image.read(get_full_window(grid.shape))
        label = _read_labels(example, image)
        statistics = _compute_statistics(predictions, colour, label, example.labels.read_instances(grid), comparison)
        for key, counts in statistics.items():
            region_statistics[key][example.region] += counts
        image_rows = _create_rows(example.name, {key: [counts] for key, counts in statistics.items()}, comparison)
        rows.extend(image_rows)
        headline = next(row for row in image_rows if row["model"] == first_model and row["method"] != "mask")
        metric, score = ("an IoU", headline["iou"]) if "iou" in headline else ("an edge F1", headline["edge_f1"])
        title = f"{example.name}: {'no buildings' if np.isnan(score) else f'{metric} of {score:.1f}'}"
        first_predictions = {model: predictions[name] for model, name in comparison.first_entry_names.items()}
        worst_cases.add_case(
            example.name, score, lambda: _create_report_example(title, grid, colour, label, first_predictions)
        )
        return bool(is_building(label).any())

    has_buildings = False
    with progress.show_progress("Scoring", len(examples)) as advance:
        for example in examples:
            has_buildings |= score_image(example)
            advance()
    building_codes = data_options.get("building_codes")
    if building_codes and not has_buildings:
        raise InputError(f"no label in {directory} has the building codes {','.join(map(str, building_codes))}")
    pooled_rows = _create_rows(
        "pooled", {key: list(units.values()) for key, units in region_statistics.items()}, comparison
    )
    return pooled_rows + rows, worst_cases.get_examples()
