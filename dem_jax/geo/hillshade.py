"""Computes the hillshade of any window of a DEM, with the light and the encoding of `gdaldem hillshade`."""

import numpy as np

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.resampling import nodata_fill
from dem_jax.geo.resampling.warp import WindowReader
from dem_jax.windows import Window, subdivide_window

HILLSHADE_NODATA = 0

# The (east, north, up) components of the unit vector toward a light at an azimuth of 315° and an altitude of 45°.
_LIGHT_DIRECTION = (-0.5, 0.5, 0.5**0.5)
# The 3×3 gradient reads one ring of cells, which is extrapolated where it is nodata.
_MARGIN = 1 + nodata_fill.get_fill_radius(1)
# Cells that are shaded at a time, so that the intermediate arrays stay in the CPU cache.
_CHUNK_SHAPE = (32, 2048)


class Hillshader:
    """Shades heights on `grid` whose unit is `meters_per_unit` metres, with distances measured on the ground."""

    def __init__(self, grid: Grid, meters_per_unit: float) -> None:
        self._grid = grid
        transform = grid.transform
        # The columns are the (east, north) steps to the next column and to the next row.
        steps = np.array([[transform.a, transform.b], [transform.d, transform.e]])
        if not grid.is_georeferenced:
            steps = np.diag([1.0, -1.0])  # the first row is at the top
        y_resolution, x_resolution = grid.get_ground_resolution()
        steps *= np.array([x_resolution, y_resolution]) / np.linalg.norm(steps, axis=0) / meters_per_unit
        # Converts the differences along the columns and the rows to the slopes toward the east and the north.
        self._to_slopes = np.linalg.inv(steps.T).astype(np.float32)

    def _compute_east_scale(self, window: Window) -> np.ndarray:
        """Return the width of the central cell of the grid divided by that of each row of `window`, as [H, 1]."""
        if not self._grid.is_geographic:
            return np.ones((1, 1), np.float32)
        height, width = self._grid.shape
        rows = np.append(window.row + np.arange(window.height) + 0.5, height / 2)
        latitudes = self._grid.to_map(rows, np.full_like(rows, width / 2))[1]
        cosines = np.abs(np.cos(np.radians(latitudes)))
        return (cosines[-1] / cosines[:-1, None]).astype(np.float32)

    def _compute_illumination(self, heights: np.ndarray, window: Window) -> np.ndarray:
        """Return the cosine of the angle of incidence in `window`, from `heights` with a margin of one cell."""
        # Horn's gradient: central differences, weighted 1, 2, 1 along the other axis.
        x_differences = heights[:, 2:] - heights[:, :-2]
        y_differences = heights[2:] - heights[:-2]
        x_gradient = (x_differences[:-2] + 2 * x_differences[1:-1] + x_differences[2:]) / 8
        y_gradient = (y_differences[:, :-2] + 2 * y_differences[:, 1:-1] + y_differences[:, 2:]) / 8
        east, north = (x_weight * x_gradient + y_weight * y_gradient for x_weight, y_weight in self._to_slopes)
        east *= self._compute_east_scale(window)
        light_east, light_north, light_up = _LIGHT_DIRECTION
        return (light_up - light_east * east - light_north * north) / np.sqrt(1 + east * east + north * north)

    def shade_window(self, read: WindowReader, window: Window) -> np.ndarray:
        """Shade `window` of the heights that `read` returns. The result does not depend on the window.

        Returns:
            Uint8 array [H, W], from 1 for shadow to 255, and `HILLSHADE_NODATA` where the height is nodata.
        """
        padded_window = window.add_margin(_MARGIN)
        heights = read(padded_window)
        extrapolated_heights = nodata_fill.extrapolate_into_nodata(heights, 1)
        shade = np.empty(window.shape, np.uint8)
        for chunk in subdivide_window(window, _CHUNK_SHAPE):
            chunk_heights = extrapolated_heights[chunk.add_margin(1).to_slices(padded_window)]
            illumination = self._compute_illumination(chunk_heights, chunk)
            shade[chunk.to_slices(window)] = 1.5 + 254 * np.fmax(illumination, 0)  # the cast truncates
        shade[np.isnan(heights[window.to_slices(padded_window)])] = HILLSHADE_NODATA
        return shade
