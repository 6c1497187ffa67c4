"""Resamples values from one grid to a window of another. The result does not depend on the window."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dem_jax.geo.georeferencing.grid import Grid, get_bounding_window
from dem_jax.geo.resampling import kernels, nodata_fill
from dem_jax.windows import Shape, Window, crop_array, get_full_window, subdivide_window

# Returns float32 values [H, W] or [H, W, bands], with NaN for nodata and beyond the edge.
WindowReader = Callable[[Window], np.ndarray]

# Target cells between the control points, which are projected exactly. Other positions are interpolated.
_CONTROL_POINT_SPACING = 16
# The maximum side in source cells of one read.
_MAX_READ_SIZE = 2048
# Scattered positions that are processed at a time, so that they stay in the CPU cache.
_CHUNK_POSITION_COUNT = 2**15
# Intermediate samples along a target cell that is rotated and much larger than a source cell.
_SAMPLES_PER_CELL = 4


@dataclass(frozen=True)
class Positions:
    """The cell centers of a target window [H, W], in fractional cells of a source grid.

    Attributes:
        rows: Shape [H] if the grids are parallel, and else [H, W].
        cols: Shape [W] if the grids are parallel, and else [H, W].
        cell_size: The height and width of a target cell, in source cells.
    """

    rows: np.ndarray
    cols: np.ndarray
    cell_size: tuple[float, float]

    @property
    def is_parallel(self) -> bool:
        return self.rows.ndim == 1

    def scale_by(self, factor: int) -> "Positions":
        """Return the same positions on a source grid that is `factor` times finer."""
        return Positions(
            self.rows * factor, self.cols * factor, (self.cell_size[0] * factor, self.cell_size[1] * factor)
        )

    def find_indices_inside(self, source_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the target rows and columns that have a center inside the source."""
        row_mask = (self.rows > -1e-6) & (self.rows < source_shape[0])
        column_mask = (self.cols > -1e-6) & (self.cols < source_shape[1])
        if self.is_parallel:
            return np.flatnonzero(row_mask), np.flatnonzero(column_mask)
        inside_mask = row_mask & column_mask
        return np.flatnonzero(inside_mask.any(1)), np.flatnonzero(inside_mask.any(0))

    def select_window(self, window: Window) -> "Positions":
        """Return the positions of `window`, which is relative to the target window."""
        rows, cols = window.to_slices(get_full_window(window.shape))
        if self.is_parallel:
            return Positions(self.rows[rows], self.cols[cols], self.cell_size)
        return Positions(self.rows[rows, cols], self.cols[rows, cols], self.cell_size)

    @property
    def kernel_radius(self) -> int:
        """The radius of the cubic kernel in source cells, which is also the depth to which voids must be filled."""
        return math.ceil(kernels.get_cubic_radius(max(self.cell_size)))

    def get_source_window(self, extra_ring_count: int = 0) -> Window:
        """Return the source window that cubic interpolation reads, including the support of the void fill."""
        radius = self.kernel_radius
        return get_bounding_window(
            self.rows, self.cols, radius + nodata_fill.get_fill_radius(radius + extra_ring_count)
        )

    def _map_chunks(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `function(rows, cols)` to chunks of scattered positions, and concatenate the results."""
        count = max(1, self.rows.size // _CHUNK_POSITION_COUNT)
        return np.concatenate(list(map(function, np.array_split(self.rows, count), np.array_split(self.cols, count))))

    def sample_nearest(self, values: np.ndarray, array_window: Window) -> np.ndarray:
        """Sample `values`, which covers the source cells `array_window`, by nearest neighbor.

        Returns:
            Array of shape [H, W, ...], with the dtype and the trailing axes of `values`.
        """
        top, left, _, width = array_window

        def to_indices(positions: np.ndarray, start: int) -> np.ndarray:
            return np.floor(positions + 1e-7).astype(int) - start

        if self.is_parallel:
            return values.take(to_indices(self.cols, left), 1).take(to_indices(self.rows, top), 0)
        flat_values = values.reshape(-1, *values.shape[2:])
        return self._map_chunks(
            lambda rows, cols: flat_values.take(to_indices(rows, top) * width + to_indices(cols, left), 0)
        )

    def interpolate_cubic(self, values: np.ndarray, array_window: Window, extra_ring_count: int = 0) -> np.ndarray:
        """Interpolate the 2-D `values`, which covers the source cells `array_window`, with the cubic kernel.

        Voids are first filled to a depth of `kernel_radius + extra_ring_count` cells.

        Returns:
            Float32 array of shape [H, W]. Positions in a void have the fill, or NaN beyond its depth.
        """
        values = nodata_fill.extrapolate_into_nodata(values, self.kernel_radius + extra_ring_count)
        if self.is_parallel:
            row_weights = kernels.build_cubic_matrix(
                self.rows - array_window.row, array_window.height, self.cell_size[0]
            )
            column_weights = kernels.build_cubic_matrix(
                self.cols - array_window.col, array_window.width, self.cell_size[1]
            )
            return kernels.resample_separable(values, row_weights, column_weights)
        # Scattered positions: cubic interpolation to a parallel grid that is at least as fine, then bilinear.
        cell_size = min(self.cell_size)
        step = 0.5 if cell_size < 1 else max(1, int(cell_size / _SAMPLES_PER_CELL))
        # The samples are aligned to the source grid, so that they do not depend on `array_window`.
        row_offset = -array_window.row % step + min(step, 1) / 2
        column_offset = -array_window.col % step + min(step, 1) / 2
        height, width = array_window.shape
        row_weights = kernels.build_cubic_matrix(np.arange(row_offset, height, step), height, cell_size)
        column_weights = kernels.build_cubic_matrix(np.arange(column_offset, width, step), width, cell_size)
        samples = kernels.resample_separable(values, row_weights, column_weights)
        top = array_window.row + row_offset
        left = array_window.col + column_offset
        return self._map_chunks(
            lambda rows, cols: kernels.interpolate_bilinear(samples, (rows - top) / step, (cols - left) / step)
        )


def _build_control_point_weights(centers: np.ndarray, first_index: int, interval_count: int) -> kernels.WeightMatrix:
    """Return the linear interpolation weights from the control points of one axis to the target `centers`."""
    positions = centers / _CONTROL_POINT_SPACING - first_index + 0.5
    return kernels.build_weight_matrix(positions, interval_count + 1, lambda distance: 1 - np.abs(distance), 1)


@dataclass(frozen=True)
class Regridder:
    """Resamples from the grid `source` to the grid `target`, which may have another CRS."""

    source: Grid
    target: Grid

    @functools.cached_property
    def is_parallel(self) -> bool:
        return self.target.is_parallel_to(self.source)

    @functools.cached_property
    def cell_size(self) -> tuple[float, float]:
        """The height and width of a target cell, in source cells."""
        return self.target.get_cell_size_in(self.source)

    def compute_positions(self, window: Window) -> Positions:
        """Return the cell centers of the target `window` on the source grid."""
        rows = window.row + np.arange(window.height) + 0.5
        cols = window.col + np.arange(window.width) + 0.5
        if self.is_parallel:
            relative = ~self.source.transform @ self.target.transform
            cols = relative.a * cols + relative.c
            if self.source.is_geographic:
                x = self.source.to_map(np.zeros_like(cols), cols)[0]
                cols = cols + (self.source.wrap_longitudes(x) - x) * (~self.source.transform).a
            return Positions((relative.e * rows + relative.f).round(7), cols.round(7), self.cell_size)
        top, left, height, width = window.coarsen_by(_CONTROL_POINT_SPACING)
        control_points = np.mgrid[top : top + height + 1, left : left + width + 1] * _CONTROL_POINT_SPACING
        projected = self.target.locate_in(self.source, *control_points)
        # Longitudes are discontinuous at the antimeridian and around a pole, so every center is projected there.
        if self.source.is_geographic and np.ptp(self.source.to_map(*projected)[0]) > 45:
            projected = self.target.locate_in(self.source, *np.meshgrid(rows, cols, indexing="ij"))
            return Positions(projected[0], projected[1], self.cell_size)
        row_weights = _build_control_point_weights(rows, top, height)
        column_weights = _build_control_point_weights(cols, left, width)
        source_rows, source_cols = (row_weights @ (column_weights @ coordinate.T).T for coordinate in projected)
        return Positions(source_rows, source_cols, self.cell_size)

    def resample_window(self, read: WindowReader, window: Window) -> np.ndarray:
        """Resample the source values that `read` returns to the target `window`, with the cubic kernel.

        Returns:
            Float32 array of shape [H, W] or [H, W, bands], with NaN where a cell's center is in a void. All bands
            must have the same voids.
        """
        tile_size = max(8, int(_MAX_READ_SIZE / max(1, *self.cell_size)))
        first_tile, *other_tiles = subdivide_window(window, (tile_size, tile_size))
        first_values = self._resample_tile(read, first_tile)
        if not other_tiles:
            return first_values
        result = np.empty(window.shape + first_values.shape[2:], first_values.dtype)
        result[first_tile.to_slices(window)] = first_values
        for tile in other_tiles:
            result[tile.to_slices(window)] = self._resample_tile(read, tile)
        return result

    def _resample_tile(self, read: WindowReader, tile: Window) -> np.ndarray:
        """Resample only the rows and columns of `tile` that intersect the source, and pad the others with NaN."""
        positions = self.compute_positions(tile)
        rows, cols = positions.find_indices_inside(self.source.shape)
        if not (rows.size and cols.size):
            return np.full(tile.shape + read(Window(-1, -1, 1, 1)).shape[2:], np.nan, np.float32)
        inside = Window(int(rows[0]), int(cols[0]), int(np.ptp(rows)) + 1, int(np.ptp(cols)) + 1)
        if inside.shape == tile.shape:
            return self._resample_positions(read, positions)
        values = self._resample_positions(read, positions.select_window(inside))
        return crop_array(values, get_full_window(tile.shape), np.nan, inside)

    def _resample_positions(self, read: WindowReader, positions: Positions) -> np.ndarray:
        source_window = positions.get_source_window()
        values = read(source_window)
        if self.is_parallel and self.cell_size == (1, 1) and positions.rows[0] % 1 == positions.cols[0] % 1 == 0.5:
            return positions.sample_nearest(values, source_window)
        bands = np.moveaxis(np.atleast_3d(values), 2, 0)
        result = np.stack([positions.interpolate_cubic(band, source_window) for band in bands], -1)
        result[positions.sample_nearest(np.isnan(bands[0]), source_window)] = np.nan
        return result.reshape(result.shape[:2] + values.shape[2:])
