"""Assembles the results of a scene's windows into building polygons with attributes."""

import contextlib
import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.geotiff import WindowWriter
from dem_jax.inference import streaming
from dem_jax.tasks.buildings.vectorization.outlines import Outline, merge_outlines
from dem_jax.tasks.buildings.vectorization.regularization import repair_polygon
from dem_jax.tasks.buildings.vectorization.tile_results import Building, PredictWindow, WindowVectorizer
from dem_jax.windows import Window

_MAX_CORNER_SHIFT_PIXELS = 24  # an upper bound on how far regularization moves a corner


@dataclass(frozen=True)
class BuildingCriteria:
    """The limits that a building must meet: a probability, an area in square metres, and a height in metres."""

    threshold: float = 0.5
    min_area: float = 8
    min_height: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.threshold < 1:
            raise InputError(f"`threshold=` must lie between 0 and 1, not {self.threshold:g}")
        for option, value in ("`min_area=`", self.min_area), ("`min_height=`", self.min_height or 0):
            if not 0 <= value < math.inf:
                raise InputError(f"{option} must be 0 or more, not {value:g}")

    def select_buildings(self, areas_m2: np.ndarray, heights_m: np.ndarray) -> np.ndarray:
        """Return the mask [N] of the buildings that meet the limits. A NaN height meets `min_height`."""
        return (areas_m2 >= self.min_area) & ~(heights_m < (self.min_height or -math.inf))


class Buildings(NamedTuple):
    """N polygons in the image's CRS, and the columns [N] "area_m2", "confidence" and "height_m"."""

    polygons: np.ndarray
    fields: dict[str, np.ndarray]

    @classmethod
    def from_batches(cls, batches: Iterable["Buildings"]) -> "Buildings":
        """Concatenate one or more batches."""
        polygons, batch_fields = zip(*batches, strict=True)
        columns = {name: np.concatenate([fields[name] for fields in batch_fields]) for name in batch_fields[0]}
        return cls(np.concatenate(polygons), columns)


def _remove_overlaps(buildings: list[Building]) -> list[Building]:
    """Subtract the smaller from the larger of each pair of polygons that regularization made overlap."""
    polygons = np.array([building.polygon for building in buildings], object)
    overlapping_pairs = shapely.STRtree(polygons).query(polygons, "overlaps")
    areas = shapely.area(polygons)
    for index, other_index in overlapping_pairs.T:
        if (areas[index], index) > (areas[other_index], other_index):
            parts = shapely.get_parts(shapely.difference(polygons[index], polygons[other_index]))
            polygons[index] = max(parts, key=shapely.area, default=polygons[index])
    return [building._replace(polygon=polygon) for building, polygon in zip(buildings, polygons, strict=True)]


def _transform_to_crs(polygons: np.ndarray, grid: Grid) -> np.ndarray:
    polygons = shapely.transform(polygons, lambda xy: grid.to_map(xy[:, 1], xy[:, 0]).T)
    for index in np.flatnonzero(~shapely.is_valid(polygons)):
        polygons[index] = repair_polygon(polygons[index])
    return shapely.orient_polygons(polygons)


def _create_batch(buildings: list[Building], grid: Grid, criteria: BuildingCriteria) -> Buildings:
    polygons = np.array([building.polygon for building in buildings], object)
    columns = {
        "area_m2": shapely.area(polygons) * math.prod(grid.get_ground_resolution()),
        "confidence": [building.confidence for building in buildings],
        "height_m": [building.height_m for building in buildings],
    }
    fields = {name: np.array(values, float).round(2) for name, values in columns.items()}
    is_selected = criteria.select_buildings(fields["area_m2"], fields["height_m"])
    selected_fields = {name: values[is_selected] for name, values in fields.items()}
    return Buildings(_transform_to_crs(polygons[is_selected], grid), selected_fields)


def stream_buildings(
    predict_window: PredictWindow,
    windows: Sequence[Window],
    grid: Grid,
    image_pixel_size_m: float,
    criteria: BuildingCriteria = BuildingCriteria(),
    write_probabilities: WindowWriter | None = None,
    map_windows: streaming.WindowMapper = streaming.map_windows,
) -> Generator[Buildings, None, None]:
    """Vectorize a scene, with only about one row of windows in memory.

    Args:
        predict_window: Returns the prediction for a window and its margin, or None if it has no imagery.
        windows: They cover `grid` in row-major order.
        grid: The grid that the networks run on.
        image_pixel_size_m: The pixel size of the image before it was resampled to `grid`.
        criteria: The limits that a building must meet.
        write_probabilities: Receives each window and its building probabilities [H, W].
        map_windows: Applies a function to the windows, and must preserve their order.

    Yields:
        After each row of windows, the buildings that no later row can change.
    """
    min_area_m2 = min(criteria.min_area, BuildingCriteria.min_area)
    vectorizer = WindowVectorizer(
        predict_window, grid, image_pixel_size_m, criteria.threshold, min_area_m2, bool(write_probabilities)
    )
    pending_buildings: list[Building] = []
    partial_outlines: list[Outline] = []
    with contextlib.closing(map_windows(vectorizer, windows, "Finding buildings")) as results:
        for window, result in results:
            if write_probabilities and result.probabilities.size:
                write_probabilities(window, result.probabilities)
            pending_buildings += result.buildings
            partial_outlines += result.partial_outlines
            if window.col + window.width < grid.shape[1]:
                continue

            # Polygons are in pixels, so `bounds[1]` is the top row and `bounds[3]` is the bottom row.
            bottom_row = math.inf if window == windows[-1] else window.row + window.height
            outlines = merge_outlines(partial_outlines) if partial_outlines else []
            partial_outlines = [outline for outline in outlines if outline.polygon.bounds[3] == bottom_row]
            complete_outlines = [outline for outline in outlines if outline.polygon.bounds[3] < bottom_row]
            buildings = _remove_overlaps(pending_buildings + vectorizer.regularize_outlines(complete_outlines))
            first_open_row = min([bottom_row, *(outline.polygon.bounds[1] for outline in partial_outlines)])
            cutoff_row = first_open_row - _MAX_CORNER_SHIFT_PIXELS
            final_buildings = [building for building in buildings if building.polygon.bounds[3] < cutoff_row]
            pending_buildings = [building for building in buildings if building.polygon.bounds[3] >= cutoff_row]
            yield _create_batch(final_buildings, grid, criteria)


def find_buildings(
    predict_window: PredictWindow, windows: Sequence[Window], grid: Grid, image_pixel_size_m: float = 1
) -> Buildings:
    """Return all the buildings of `stream_buildings`, with the default criteria, as one batch."""
    return Buildings.from_batches(stream_buildings(predict_window, windows, grid, image_pixel_size_m))
