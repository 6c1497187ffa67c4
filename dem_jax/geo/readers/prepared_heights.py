"""Applies the input rules to a DEM before a network reads it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dem_jax.geo.detection import nodata
from dem_jax.geo.detection.inference_log import InferenceLog
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing.grid import Grid, get_bounding_window
from dem_jax.geo.readers.elevation import Elevation, HeightArray, Heights
from dem_jax.geo.readers.longitude_wrap import LongitudeWrappedReader
from dem_jax.geo.readers.original_resolution import invert_upsampling
from dem_jax.geo.resampling.warp import Positions
from dem_jax.windows import Window, get_full_window

# A DEM with more cells is scanned for upsampling only within _SCAN_MARGIN cells of the target grid.
_MAX_FULL_SCAN_CELLS = 2**25
_SCAN_MARGIN = 2048


@dataclass(frozen=True)
class PreparedHeights:
    """A DEM whose zeros beside a cliff can be masked.

    Such zeros are either sea or a collar. Under both readings it is correct to mask them in the input of a network
    and to restore them in its output.

    Attributes:
        zero_level: The height of a stored zero, or None if zeros are ordinary heights.
    """

    heights: Heights
    zero_level: float | None
    inferences: InferenceLog

    @property
    def grid(self) -> Grid:
        return self.heights.grid

    @property
    def meters_per_unit(self) -> float:
        return self.heights.meters_per_unit

    def _read_with_zero_mask(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 heights of `window` and the mask of the zeros beside a cliff, both of shape [H, W]."""
        heights = self.heights.read(window)
        if self.zero_level is None or not (heights == self.zero_level).any():
            return heights, np.zeros(window.shape, bool)
        outer = window.add_margin(nodata.ZERO_CLIFF_RADIUS)
        heights_m = (self.heights.read(outer) - self.zero_level) * np.float32(self.meters_per_unit)
        zero_mask = nodata.find_zero_cliffs(heights_m)[window.to_slices(outer)]
        if zero_mask.any():
            self.inferences.add_value("sea_or_collar_height", self.zero_level)
        return heights, zero_mask

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN for nodata. Zeros are kept."""
        return self._read_with_zero_mask(window)[0]

    def read_masked(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN for nodata and for the zeros beside a cliff."""
        heights, zero_mask = self._read_with_zero_mask(window)
        heights[zero_mask] = np.nan
        return heights

    def restore_zeros(self, prediction: np.ndarray, positions: Positions, masked_value: float | None = None) -> None:
        """Restore the masked zeros in `prediction` [H, W], in place. `positions` locates its cells on this grid.

        The terrain beside them is extrapolated without them, so it is also clipped to its own side of zero. If the
        prediction is not a height, `masked_value` is written to the masked cells instead, and nothing is clipped.
        """
        window = get_bounding_window(positions.rows, positions.cols, 1 + 1e-6)
        heights, zero_mask = self._read_with_zero_mask(window)
        if self.zero_level is None or not zero_mask.any():
            return
        fill_value = self.zero_level if masked_value is None else masked_value
        np.copyto(prediction, fill_value, where=positions.sample_nearest(zero_mask, window))
        if masked_value is not None:
            return
        shore_mask = ndimage.binary_dilation(zero_mask, np.ones((3, 3), bool))
        for is_on_side, clip in (np.greater, np.maximum), (np.less, np.minimum):
            side_mask = shore_mask & is_on_side(heights, self.zero_level)
            if side_mask.any():
                clip(prediction, self.zero_level, out=prediction, where=positions.sample_nearest(side_mask, window))


def get_source_window(source: Grid, target: Grid, margin: int) -> Window:
    """Return the cells of `source` within `margin` cells of `target`, or all of them if it cannot be located."""
    positions = target.locate_in(source, *target.get_sample_points())
    if not np.isfinite(positions).all():
        return get_full_window(source.shape)
    return get_bounding_window(positions[0], positions[1], margin).intersect_with(get_full_window(source.shape))


def prepare_heights(dem: Heights, target: Grid) -> PreparedHeights:
    """Return the view of `dem` from which the grid `target` is predicted. A prepared DEM is returned unchanged."""
    if isinstance(dem, PreparedHeights):
        return dem
    options = SourceOptions()
    inferences = InferenceLog()
    if isinstance(dem, Elevation | HeightArray):
        options = dem.options
        inferences = dem.inferences
    zero_level = float(np.float32(dem.offset)) if isinstance(dem, Elevation) else 0.0
    area = get_full_window(dem.grid.shape)
    if area.height * area.width > _MAX_FULL_SCAN_CELLS and not dem.grid.wraparound_column_count:
        area = get_source_window(dem.grid, target, _SCAN_MARGIN)
    heights = invert_upsampling(dem, area, options.src_resolution, zero_level, inferences)
    heights = LongitudeWrappedReader.center_on(heights, target)
    return PreparedHeights(heights, zero_level if options.src_nodata is None else None, inferences)
