"""Vectorizes one window, on any machine, into a result that can be stored."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import shapely

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.inference import streaming
from dem_jax.tasks.buildings.prediction import WINDOW_MARGIN, WindowPrediction
from dem_jax.tasks.buildings.vectorization.outlines import Outline, trace_outlines
from dem_jax.tasks.buildings.vectorization.regularization import regularize_polygon
from dem_jax.windows import Window

type PredictWindow = Callable[[Window], WindowPrediction | None]

# The simplification tolerance is the image's pixel size, clipped to this range.
_TOLERANCE_RANGE_M = 0.55, 0.8


class Building(NamedTuple):
    """A regularized polygon in pixels of the network's grid, its mean probability, and its median height or NaN."""

    polygon: shapely.Polygon
    confidence: float
    height_m: float


def _encode_polygons(polygons: Sequence[shapely.Polygon]) -> np.ndarray:
    return np.frombuffer(shapely.GeometryCollection(polygons).wkb, np.uint8)


def _decode_polygons(wkb: np.ndarray) -> np.ndarray:
    return shapely.get_parts(shapely.from_wkb(wkb.tobytes()))


class TileResult(NamedTuple):
    """The vectorized result of one window.

    Attributes:
        buildings: Those that lie entirely inside the window.
        partial_outlines: The outlines that touch its border.
        probabilities: [H, W], of a building, or an empty array if they were not requested.
    """

    buildings: list[Building]
    partial_outlines: list[Outline]
    probabilities: np.ndarray

    def write_npz(self, file: BinaryIO) -> None:
        """Write the result as an `.npz` archive. Its keys are a stored format, from which a run resumes."""
        outlines = self.partial_outlines
        pixel_values = [[outline.probabilities, outline.heights] for outline in outlines]
        np.savez(
            file,
            whole=_encode_polygons([building.polygon for building in self.buildings]),
            figures=np.array([building[1:] for building in self.buildings], float),
            cut=_encode_polygons([outline.polygon for outline in outlines]),
            ends=np.cumsum([len(outline.probabilities) for outline in outlines], dtype=int),
            pixels=np.hstack([np.empty((2, 0), np.float32), *pixel_values]),
            chances=self.probabilities,
        )

    @classmethod
    def read_npz(cls, file: BinaryIO) -> "TileResult":
        """Read a result from an `.npz` archive."""
        with np.load(file) as archive:
            building_rows = zip(_decode_polygons(archive["whole"]), archive["figures"], strict=True)
            pixel_values = np.split(archive["pixels"], archive["ends"], 1)[:-1]
            outline_rows = zip(_decode_polygons(archive["cut"]), pixel_values, strict=True)
            buildings = [Building(polygon, *attributes) for polygon, attributes in building_rows]
            outlines = [Outline(polygon, *values) for polygon, values in outline_rows]
            return cls(buildings, outlines, archive["chances"])


def _clip_polygon(polygon: shapely.Polygon, extent: shapely.Polygon) -> shapely.Polygon:
    """Remove the corners that regularization moved beyond `extent`."""
    if extent.covers(polygon):
        return polygon
    return max(shapely.get_parts(shapely.intersection(polygon, extent)), key=shapely.area)


def _compute_median_height(heights: np.ndarray) -> float:
    """Return NaN unless more than half of `heights` are known."""
    known_heights = heights[~np.isnan(heights)]
    return float(np.median(known_heights)) if 2 * len(known_heights) > len(heights) else np.nan


@dataclass(frozen=True)
class WindowVectorizer:
    """A callable that predicts and vectorizes one window of `grid`.

    Attributes:
        image_pixel_size_m: The pixel size of the image before it was resampled to `grid`.
        threshold: The probability above which a pixel is a building.
        min_area_m2: Smaller outlines are dropped before regularization.
        returns_probabilities: Whether a result includes the probabilities of its window.
    """

    predict_window: PredictWindow
    grid: Grid
    image_pixel_size_m: float
    threshold: float
    min_area_m2: float
    returns_probabilities: bool = False

    @property
    def threads(self) -> int:
        return streaming.get_thread_count(self.predict_window)

    def regularize_outlines(self, outlines: Iterable[Outline]) -> list[Building]:
        """Return a building for each of the complete `outlines` that has at least `min_area_m2`."""
        pixel_area_m2 = math.prod(self.grid.get_ground_resolution())
        extent = shapely.box(0, 0, *self.grid.shape[::-1])
        tolerance = max(1, np.clip(self.image_pixel_size_m, *_TOLERANCE_RANGE_M) / math.sqrt(pixel_area_m2))
        buildings = []
        for outline in outlines:
            if outline.polygon.area * pixel_area_m2 >= self.min_area_m2:
                polygon = _clip_polygon(regularize_polygon(outline.polygon, tolerance), extent)
                confidence = min(1, float(outline.probabilities.mean()))
                buildings.append(Building(polygon, confidence, _compute_median_height(outline.heights)))
        return buildings

    def __call__(self, window: Window) -> TileResult:
        prediction = self.predict_window(window)
        if not prediction:
            return TileResult([], [], np.empty(0))
        complete_outlines, partial_outlines = trace_outlines(prediction, window, self.threshold)
        probabilities = (
            prediction.building[WINDOW_MARGIN:-WINDOW_MARGIN, WINDOW_MARGIN:-WINDOW_MARGIN]
            if self.returns_probabilities
            else np.empty(0)
        )
        return TileResult(self.regularize_outlines(complete_outlines), partial_outlines, probabilities)
