"""Derives heights above the ground from a DSM and any DTM, and reads only the part that a scene needs."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dem_jax.config.buildings import BuildingData
from dem_jax.geo.detection import dsm as dsm_detection
from dem_jax.geo.georeferencing.grid import Grid, get_bounding_window
from dem_jax.geo.readers.elevation import Elevation, Heights
from dem_jax.geo.resampling import nodata_fill
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.tasks.buildings.ndsm import ground
from dem_jax.tasks.buildings.ndsm.plateaus import find_wide_roofs
from dem_jax.tasks.buildings.ndsm.zero_nodata import ZeroMaskedDsm
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

# The side of a block of the coarse grid, which is resampled at once and cached.
_BLOCK_SIZE = 128
_MAX_CACHED_BLOCKS = 1024
# The margin, in coarse cells, that shows the rest of a roof at the border of a block or of the image.
_CONTEXT_SIZE = 48
# A DSM is compared with its DTM in at most this many blocks.
_MAX_SAMPLED_BLOCKS = 16
# Ground further from zero than this fraction of `data.height_range` is an altitude.
_MAX_ZERO_GROUND_FRACTION = 0.1
# The ground is extrapolated by this many cells into nodata, for the resampling kernel.
_FILL_RING_COUNT = 2


class _ResampledDsm:
    """A DSM in metres on another grid. Cells beyond its extent are not resampled."""

    def __init__(self, dsm: Heights, grid: Grid) -> None:
        self._dsm = dsm
        self._regridder = Regridder(dsm.grid, grid)
        rows, columns = dsm.grid.locate_in(grid, *dsm.grid.get_sample_points())
        self.extent = get_bounding_window(rows, columns, 1)

    def read(self, window: Window) -> np.ndarray:
        inside = window.intersect_with(self.extent)
        if inside.is_empty:
            return np.full(window.shape, np.nan, np.float32)
        heights_m = self._regridder.resample_window(self._dsm.read, inside) * np.float32(self._dsm.meters_per_unit)
        return crop_array(heights_m, window, np.nan, inside)


def _list_blocks(window: Window, extent: Window) -> Iterator[tuple[Window, Window]]:
    """Yield each block, clipped to `extent`, that `window` overlaps, together with the overlap."""
    for tile in subdivide_window(window.coarsen_by(_BLOCK_SIZE).scale_by(_BLOCK_SIZE), (_BLOCK_SIZE, _BLOCK_SIZE)):
        block = tile.intersect_with(extent)
        overlap = block.intersect_with(window)
        if not overlap.is_empty:
            yield block, overlap


def _read_block_masks(get_mask: Callable[[Window], Any], window: Window, extent: Window) -> np.ndarray:
    """Join the mask, or the one boolean, of each block into that of `window`. Beyond `extent`, its border repeats."""
    rows = (window.row + np.arange(window.height)).clip(extent.row, extent.row + extent.height - 1)
    columns = (window.col + np.arange(window.width)).clip(extent.col, extent.col + extent.width - 1)
    clipped = Window(int(rows[0]), int(columns[0]), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
    mask = np.empty(clipped.shape, bool)
    for block, overlap in _list_blocks(clipped, extent):
        mask[overlap.to_slices(clipped)] = np.broadcast_to(get_mask(block), block.shape)[overlap.to_slices(block)]
    return mask[np.ix_(rows - clipped.row, columns - clipped.col)]


def _extend_block(block: Window, extent: Window) -> Window:
    """Return a whole block's worth of `extent` around `block`, which the border of `extent` may have clipped."""
    row = max(extent.row, min(block.row, extent.row + extent.height - _BLOCK_SIZE))
    column = max(extent.col, min(block.col, extent.col + extent.width - _BLOCK_SIZE))
    return Window(row, column, _BLOCK_SIZE, _BLOCK_SIZE).intersect_with(extent)


class _HeightModel:
    """A DSM or a DTM in metres, on the grid of a scene and on its coarse grid. Threads may share it.

    Attributes:
        image_extent: The window of the coarse grid that both the raster and the image cover.
        read_extent: That window with the margin that the ground estimate reads.
    """

    def __init__(self, raster: Elevation, grid: Grid, coarse_grid: Grid) -> None:
        masked = ZeroMaskedDsm(raster)
        coarse = _ResampledDsm(masked, coarse_grid)
        self.read_fine = _ResampledDsm(masked, grid).read
        self.image_extent = get_full_window(coarse_grid.shape).intersect_with(coarse.extent)
        self.read_extent = (
            get_full_window(coarse_grid.shape).add_margin(ground.RADIUS + 8).intersect_with(coarse.extent)
        )
        self._read_block = functools.lru_cache(_MAX_CACHED_BLOCKS)(coarse.read)
        self._lock = threading.Lock()

    def read_coarse(self, window: Window) -> np.ndarray:
        heights = np.full(window.shape, np.nan, np.float32)
        for block, overlap in _list_blocks(window, self.read_extent):
            with self._lock:
                heights[overlap.to_slices(window)] = self._read_block(block)[overlap.to_slices(block)]
        return heights


class Surface:
    """A DSM under the grid of a scene, whose ground is `dtm` or else an estimate. Threads may share it."""

    def __init__(self, dsm: Elevation, grid: Grid, data: BuildingData, dtm: Elevation | None = None) -> None:
        self._arguments = dsm, grid, data, dtm
        self._data = data
        self._inferences = dsm.inferences
        coarse_grid = grid.resize_to_ground_resolution(ground.CELL_SIZE_M)
        self._dsm = _HeightModel(dsm, grid, coarse_grid)
        self._dtm = _HeightModel(dtm, grid, coarse_grid) if dtm else None
        self._coarse_to_fine = Regridder(coarse_grid, grid)
        self._is_normalized = functools.cache(self._detect_zero_ground)
        self._get_bare_earth_mask = functools.lru_cache(_MAX_CACHED_BLOCKS)(self._find_bare_earth)

    def __reduce__(self) -> tuple[Any, ...]:
        return Surface, self._arguments

    def sample_height_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the DSM and the DTM, each [H, W] in metres, of a few coarse blocks in which both have a valid cell."""
        dtm = self._dtm
        assert dtm
        common_extent = self._dsm.image_extent.intersect_with(dtm.image_extent)
        if common_extent.is_empty:
            return
        # The margin supplies open ground where the image shows only a roof.
        blocks = [block for block, _ in _list_blocks(common_extent.add_margin(_CONTEXT_SIZE), self._dsm.read_extent)]
        shuffled_blocks = (blocks[index] for index in np.random.default_rng(0).permutation(len(blocks)))
        pairs = ((self._dsm.read_coarse(block), dtm.read_coarse(block)) for block in shuffled_blocks)
        valid_pairs = (pair for pair in pairs if not np.isnan(pair[0] - pair[1]).all())
        yield from itertools.islice(valid_pairs, _MAX_SAMPLED_BLOCKS)

    def _find_bare_earth(self, block: Window) -> np.ndarray | bool:
        """Return the mask of the cells of `block` in which the DSM may be a terrain model, or one boolean for all."""
        extended = _extend_block(block, self._dsm.image_extent)
        surface = self._dsm.read_coarse(extended)
        if np.isnan(surface).all():
            return False
        if self._dtm:
            return not dsm_detection.find_raised_cells(surface, self._dtm.read_coarse(extended)).any()
        if dsm_detection.has_objects(surface, ground.estimate_ground(surface), ground.CELL_SIZE_M):
            return False
        # Sparse objects may be houses or rocks. Heights near them suit houses, and near rocks they affect little area.
        context = block.add_margin(_CONTEXT_SIZE)
        surface = self._dsm.read_coarse(context)
        site_mask = dsm_detection.find_object_sites(surface, ground.estimate_ground(surface), find_wide_roofs(surface))
        return ~site_mask[block.to_slices(context)]

    def _withhold_bare_earth(self, heights: np.ndarray, window: Window) -> np.ndarray:
        """Return `heights` with NaN where the DSM may be bare earth, which would suppress every building there."""
        positions = self._coarse_to_fine.compute_positions(window)
        coarse_window = get_bounding_window(positions.rows, positions.cols, 1)
        coarse_mask = _read_block_masks(self._get_bare_earth_mask, coarse_window, self._dsm.image_extent)
        withheld_mask = positions.sample_nearest(coarse_mask, coarse_window) & ~np.isnan(heights)
        if withheld_mask.any():
            warning = "it shows no buildings or trees in some or all areas, like a terrain model; using the image alone"
            self._inferences.add_value("bare_earth", True, f"{warning} there")
        return np.where(withheld_mask, np.float32(np.nan), heights)

    def _detect_zero_ground(self, block: Window) -> bool:
        """Return whether the ground of `block` is at zero."""
        surface = self._dsm.read_coarse(block)
        if np.isnan(surface).all():
            return True
        ground_level = np.nanmedian(np.abs(ground.estimate_ground(surface)))
        return bool(ground_level <= _MAX_ZERO_GROUND_FRACTION * self._data.height_range)

    def _estimate_ground(self, window: Window) -> np.ndarray:
        context = window.add_margin(ground.RADIUS).intersect_with(self._dsm.read_extent)
        if context.is_empty:
            return np.full(window.shape, np.nan, np.float32)
        outer = window.add_margin(nodata_fill.get_fill_radius(_FILL_RING_COUNT))
        estimate = crop_array(ground.estimate_ground(self._dsm.read_coarse(context)), outer, np.nan, context)
        return nodata_fill.extrapolate_into_nodata(estimate, _FILL_RING_COUNT)[window.to_slices(outer)]

    def _read_ground(self, window: Window) -> np.ndarray:
        """Return the ground on the coarse grid: zero where both the config and the block say so, else an estimate."""
        if self._data.ground != "zero" or self._dsm.image_extent.is_empty:
            return self._estimate_ground(window)
        normalized_mask = _read_block_masks(self._is_normalized, window, self._dsm.image_extent)
        if normalized_mask.all():
            return np.zeros(window.shape, np.float32)
        self._inferences.add_value("ground", "estimated")
        return np.where(normalized_mask, np.float32(0), self._estimate_ground(window))

    def read_heights(self, window: Window) -> np.ndarray:
        """Return float32 metres above the ground of shape [H, W], with NaN where they are unknown."""
        if self._dtm:
            ground_heights = self._dtm.read_fine(window)
        else:
            ground_heights = self._coarse_to_fine.resample_window(self._read_ground, window)
        heights = self._dsm.read_fine(window) - ground_heights
        # Only a model that was trained with `drop_heights` can predict without heights.
        if not self._data.drop_heights or self._dsm.image_extent.is_empty:
            return heights
        return self._withhold_bare_earth(heights, window)
