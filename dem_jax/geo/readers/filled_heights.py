"""Reads a DEM with its holes filled. The result does not depend on the windows that are read."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Heights
from dem_jax.geo.resampling import inpainting
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

# The holes that intersect one square block of this size are filled together.
_BLOCK_SIZE = 512
_CACHED_BLOCK_COUNT = 64
_BOUNDARY_MARGIN = inpainting.BOUNDARY_WIDTH + 1
# A hole in level ground also has an error that is not zero.
_MIN_ROUGHNESS_M = 0.02


class _HoleCells(NamedTuple):
    """The indices in the raster, the heights and the standard deviations of filled cells. Each has shape [N]."""

    rows: np.ndarray
    cols: np.ndarray
    heights: np.ndarray
    deviations: np.ndarray


def _compute_aspect_ratio(grid: Grid) -> float:
    """Return the width of the central cell divided by its height, on the ground."""
    transform = grid.transform
    if grid.is_geographic:
        y_resolution, x_resolution = grid.get_ground_resolution()
        return x_resolution / y_resolution
    return math.hypot(transform.a, transform.d) / math.hypot(transform.b, transform.e)


def _fill_block(source: Heights, aspect_ratio: float, block: Window) -> _HoleCells | None:
    """Fill the holes that intersect `block`, and return their cells inside it, or None if there is no hole."""
    raster_window = get_full_window(source.grid.shape)
    if max(block.shape) > inpainting.MAX_HOLE_SIZE and np.isnan(source.read(block)).all():
        return None
    context = block.add_margin(inpainting.MAX_HOLE_SIZE + _BOUNDARY_MARGIN)
    context = context.intersect_with(raster_window.add_margin(_BOUNDARY_MARGIN))
    heights = source.read(context)
    raster_mask = crop_array(np.broadcast_to(True, raster_window.shape), context, False)
    labels = inpainting.label_holes(np.isnan(heights), raster_mask)
    labels *= np.isin(labels, labels[block.to_slices(context)])
    if not labels.any():
        return None
    row_slice, column_slice = ndimage.find_objects((labels > 0).view(np.uint8))[0]
    bounding_window = Window(row_slice.start, column_slice.start, *labels[row_slice, column_slice].shape)
    bounding_window = bounding_window.add_margin(_BOUNDARY_MARGIN)
    heights = crop_array(heights, bounding_window)
    labels = crop_array(labels, bounding_window, 0)
    rows, cols = np.nonzero(labels)
    cells = _HoleCells(
        rows + context.row + bounding_window.row,
        cols + context.col + bounding_window.col,
        inpainting.inpaint_holes(heights, labels, aspect_ratio),
        inpainting.estimate_inpainting_error(heights, labels, _MIN_ROUGHNESS_M / source.meters_per_unit),
    )
    return _select_cells(cells, block)


def _select_cells(cells: _HoleCells, window: Window) -> _HoleCells:
    is_inside = (cells.rows >= window.row) & (cells.rows < window.row + window.height)
    is_inside &= (cells.cols >= window.col) & (cells.cols < window.col + window.width)
    return _HoleCells(*(values[is_inside] for values in cells))


class FilledHeights:
    """A view of `source` in which the voids that `inpainting.label_holes` accepts are filled. Threads may share it."""

    def __init__(self, source: Heights) -> None:
        self._source = source
        self.grid = source.grid
        self.meters_per_unit = source.meters_per_unit
        fill_block = functools.partial(_fill_block, source, _compute_aspect_ratio(source.grid))
        self._fill_block = functools.lru_cache(_CACHED_BLOCK_COUNT)(fill_block)

    def _list_hole_cells(self, window: Window, nodata_mask: np.ndarray) -> list[_HoleCells]:
        """Return the filled cells of `window`, for each block that has some. `nodata_mask` is that of the source."""
        aligned_window = window.coarsen_by(_BLOCK_SIZE).scale_by(_BLOCK_SIZE)
        aligned_window = aligned_window.intersect_with(get_full_window(self.grid.shape))
        blocks = subdivide_window(aligned_window, (_BLOCK_SIZE, _BLOCK_SIZE))
        void_blocks = [block for block in blocks if nodata_mask[block.intersect_with(window).to_slices(window)].any()]
        return [_select_cells(cells, window) for cells in map(self._fill_block, void_blocks) if cells]

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN beyond the edge and in voids that are not holes."""
        heights = self._source.read(window)
        for cells in self._list_hole_cells(window, np.isnan(heights)):
            heights[cells.rows - window.row, cells.cols - window.col] = cells.heights
        return heights

    def read_deviation(self, window: Window) -> np.ndarray:
        """Return the standard deviation [H, W] of the error of the fill, in the height unit. It is 0 outside holes."""
        deviations = np.zeros(window.shape, np.float32)
        for cells in self._list_hole_cells(window, np.isnan(self._source.read(window))):
            deviations[cells.rows - window.row, cells.cols - window.col] = cells.deviations
        return deviations
