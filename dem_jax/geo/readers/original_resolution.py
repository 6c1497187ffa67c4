"""Reads a DEM without the steps that nearest-neighbour upsampling left in it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from rasterio.transform import Affine

from dem_jax.errors import InputError
from dem_jax.geo.detection import upsampling
from dem_jax.geo.detection.inference_log import InferenceLog
from dem_jax.geo.detection.options import SourceResolution
from dem_jax.geo.detection.upsampling import AxisLattice
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Heights
from dem_jax.geo.resampling.warp import Positions, Regridder
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

type Factors = tuple[float, float]

_PATCH_SIZE = 128
_SCAN_SHAPE = (1024, 2048)
# The upsampling factors are estimated separately for each square block of this size.
_BLOCK_SIZE = 256
# Relative difference within which src_resolution equals a cell size.
_RESOLUTION_TOLERANCE = 0.05


@dataclass(frozen=True)
class _HeightsView:
    """Base of the views of an upsampled DEM."""

    upsampled: Heights

    @property
    def meters_per_unit(self) -> float:
        return self.upsampled.meters_per_unit


@dataclass(frozen=True)
class _DecimatedHeights(_HeightsView):
    """Has one cell for each rectangle of equal cells."""

    y_lattice: AxisLattice
    x_lattice: AxisLattice

    @property
    def grid(self) -> Grid:
        grid = self.upsampled.grid
        scaling = Affine(self.x_lattice.size, 0, self.x_lattice.start, 0, self.y_lattice.size, self.y_lattice.start)
        shape = self.y_lattice.count_cells(grid.shape[0]), self.x_lattice.count_cells(grid.shape[1])
        return replace(grid, shape=shape, transform=grid.transform @ scaling)

    def read(self, window: Window) -> np.ndarray:
        inside = window.intersect_with(get_full_window(self.grid.shape))
        if inside.is_empty:
            return np.full(window.shape, np.nan, np.float32)
        row_count, column_count = self.upsampled.grid.shape
        rows = self.y_lattice.get_centre_indices(inside.row, inside.height, row_count)
        columns = self.x_lattice.get_centre_indices(inside.col, inside.width, column_count)
        source_window = Window(int(rows[0]), int(columns[0]), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        heights = self.upsampled.read(source_window)[np.ix_(rows - source_window.row, columns - source_window.col)]
        return crop_array(heights, window, np.nan, inside)


@dataclass(frozen=True)
class _ResampledHeights(_HeightsView):
    """Is averaged onto a coarser grid. Cells equal to `zero_level` may be a collar, so they are not averaged."""

    grid: Grid
    zero_level: float

    def _read_without_zeros(self, window: Window) -> np.ndarray:
        heights = self.upsampled.read(window)
        return np.where(heights == self.zero_level, np.float32(np.nan), heights)

    def read(self, window: Window) -> np.ndarray:
        regridder = Regridder(self.upsampled.grid, self.grid)
        averages = regridder.resample_window(self._read_without_zeros, window)
        if not np.isnan(averages).any():
            return averages
        positions = regridder.compute_positions(window)
        source_window = positions.get_source_window()
        nearest = positions.sample_nearest(self.upsampled.read(source_window), source_window)
        return np.where(np.isnan(averages), nearest, averages)


@dataclass(frozen=True)
class _SmoothedHeights(_HeightsView):
    """Is averaged over one original cell wherever it was upsampled, and is unchanged elsewhere.

    Attributes:
        zero_level: Cells equal to this may be a collar, so they are neither averaged nor changed.
        known_factors: The factors of the whole raster. If None, they are estimated for each block.
    """

    zero_level: float
    inferences: InferenceLog
    known_factors: Factors | None = None
    _block_factors: dict[Window, Factors | None] = field(default_factory=dict)

    @property
    def grid(self) -> Grid:
        return self.upsampled.grid

    def _get_factors(self, block: Window) -> Factors | None:
        if self.known_factors:
            return self.known_factors
        if block not in self._block_factors:
            # A block at the bottom or right edge is shifted inward, so that it has enough cells for an estimate.
            row = min(block.row, max(self.grid.shape[0] - _BLOCK_SIZE, 0))
            column = min(block.col, max(self.grid.shape[1] - _BLOCK_SIZE, 0))
            sample_window = Window(row, column, *block.shape).intersect_with(get_full_window(self.grid.shape))
            self._block_factors[block] = upsampling.estimate_upsampling_factors(self.upsampled.read(sample_window))
        return self._block_factors[block]

    def _smooth_window(self, window: Window, factors: Factors) -> np.ndarray:
        rows = window.row + np.arange(window.height) + 0.5
        columns = window.col + np.arange(window.width) + 0.5
        positions = Positions(rows, columns, factors)
        source_window = positions.get_source_window()
        source = self.upsampled.read(source_window)
        terrain = np.where(source == self.zero_level, np.float32(np.nan), source)
        smooth_mask = ~np.isnan(terrain)
        if not self.known_factors:
            smooth_mask &= upsampling.find_upsampled_cells(source, factors)
        slices = window.to_slices(source_window)
        return np.where(smooth_mask[slices], positions.interpolate_cubic(terrain, source_window), source[slices])

    def read(self, window: Window) -> np.ndarray:
        heights = self.upsampled.read(window)
        inside = window.intersect_with(get_full_window(self.grid.shape))
        if inside.is_empty:
            return heights
        for block in subdivide_window(inside.coarsen_by(_BLOCK_SIZE).scale_by(_BLOCK_SIZE), (_BLOCK_SIZE, _BLOCK_SIZE)):
            factors = self._get_factors(block)
            if factors:
                intersection = block.intersect_with(inside)
                heights[intersection.to_slices(window)] = self._smooth_window(intersection, factors)
                self.inferences.add_value("smoothed_upsampling_factor", round(max(factors)))
        return heights


def _may_have_lattice(heights: Heights, area: Window) -> bool:
    """Test the first of nine patches that has relief, to avoid scanning a DEM that was not upsampled."""
    row_offsets, column_offsets = (
        dict.fromkeys(round(fraction * max(0, length - _PATCH_SIZE)) for fraction in (0.5, 0.1, 0.9))
        for length in area.shape
    )
    for row, column in itertools.product(row_offsets, column_offsets):
        patch = heights.read(Window(area.row + row, area.col + column, _PATCH_SIZE, _PATCH_SIZE).intersect_with(area))
        if upsampling.has_relief(patch):
            return upsampling.has_repeated_lines(patch)
    return False


def _read_overlapping_tiles(heights: Heights, area: Window) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield tiles that cover `area` and overlap by one cell, so that every pair of neighbours is in one tile."""
    for tile in subdivide_window(area, _SCAN_SHAPE):
        window = Window(tile.row, tile.col, tile.height + 1, tile.width + 1).intersect_with(area)
        yield window, heights.read(window)


def _fit_lattices(heights: Heights, area: Window) -> tuple[AxisLattice, AxisLattice, bool] | None:
    """Return the row and column lattices that fit every cell of `area`, and whether nodata is aligned with them."""
    step_masks = [np.zeros(length, bool) for length in heights.grid.shape]
    nodata_edge_masks = [np.zeros(length, bool) for length in heights.grid.shape]
    for window, tile in _read_overlapping_tiles(heights, area):
        for axis, lines in enumerate((tile.T, tile)):
            step_masks[axis][window[axis] + upsampling.find_step_columns(lines)] = True
            nodata_edge_masks[axis][window[axis] + upsampling.find_nodata_edge_columns(lines)] = True
    y_lattice, x_lattice = (upsampling.fit_lattice(np.flatnonzero(mask), len(mask)) for mask in step_masks)
    if not y_lattice or not x_lattice or y_lattice.size == x_lattice.size == 1:
        return None
    is_nodata_aligned = all(
        (lattice.compute_edge_distances(np.flatnonzero(mask)) < 1e-6).all()
        for lattice, mask in zip((y_lattice, x_lattice), nodata_edge_masks, strict=True)
    )
    return y_lattice, x_lattice, is_nodata_aligned


def _compute_factors(grid: Grid, resolution_m: float) -> Factors:
    """Return the size in cells of a source cell of `resolution_m`. In degrees, that size is measured north to south."""
    y_resolution, x_resolution = grid.get_ground_resolution()
    y_factor = resolution_m / y_resolution
    x_factor = y_factor if grid.is_geographic else resolution_m / x_resolution
    if max(y_factor, x_factor) < 1 - _RESOLUTION_TOLERANCE:
        raise InputError(f"src_resolution must be at least the cell size of {y_resolution:.4g} m; got {resolution_m:g}")
    return max(y_factor, 1), max(x_factor, 1)


def invert_upsampling(
    heights: Heights, area: Window, src_resolution: SourceResolution | None, zero_level: float, inferences: InferenceLog
) -> Heights:
    """Return a view of a DEM without the steps of nearest-neighbour upsampling.

    The view has the original cells if one lattice fits every cell of `area`. Otherwise it is smoothed, only where
    the cells themselves show upsampling.

    Args:
        heights: The DEM.
        area: The cells of `heights` that will be read.
        src_resolution: The original cell size in metres, "native" to return `heights`, or None to infer it.
        zero_level: The height of a stored zero.
        inferences: Receives the inferred factors.
    """
    if src_resolution == "native":
        return heights
    factors = _compute_factors(heights.grid, src_resolution) if src_resolution else None
    if factors and max(factors) < 1 + _RESOLUTION_TOLERANCE:
        return heights
    fit = _fit_lattices(heights, area) if _may_have_lattice(heights, area) else None
    if fit:
        y_lattice, x_lattice, is_nodata_aligned = fit
        if not factors or math.isclose(y_lattice.size, factors[0], rel_tol=_RESOLUTION_TOLERANCE):
            if not is_nodata_aligned:
                return _SmoothedHeights(heights, zero_level, inferences, (y_lattice.size, x_lattice.size))
            inferences.add_value("upsampling_factors", (round(y_lattice.size, 3), round(x_lattice.size, 3)))
            return _DecimatedHeights(heights, y_lattice, x_lattice)
    if not factors:
        return _SmoothedHeights(heights, zero_level, inferences)
    row_count, column_count = heights.grid.shape
    shape = max(1, round(row_count / factors[0])), max(1, round(column_count / factors[1]))
    return _ResampledHeights(heights, heights.grid.resize_to(shape), zero_level)
