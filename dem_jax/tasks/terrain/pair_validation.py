"""Checks that the two DEMs of a pair show the same ground in the same heights, and that no pair is listed as two."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dem_jax.data.overlap import compute_intersection, find_nearby_pairs, has_map_position
from dem_jax.data.pairing import normalize_name
from dem_jax.errors import InputError
from dem_jax.geo.detection.height_mismatch import detect_height_offset, detect_height_ratio
from dem_jax.geo.readers.elevation import Heights
from dem_jax.geo.readers.prepared_heights import get_source_window
from dem_jax.tasks.terrain.dataset import Example, is_text_grid, read_in_meters
from dem_jax.windows import Window

_SAMPLE_SIZE_CELLS = 24  # the side of a sample window, in coarse cells
_MAX_SAMPLE_SIZE_PIXELS = 768  # and its limit in fine cells
_SAMPLES_PER_SIDE = 4
_MIN_RESOLUTION_RATIO = 1.5
_MIN_SAME_EXTENT_FRACTION = 0.7
_ACCEPT_MISMATCH = "or accept the pair with `allow_height_mismatch=True` (data.allow_height_mismatch in a config)"


def align_pair(example: Example) -> Example:
    """Return `example` with grids that relate its two DEMs. Without georeferencing, both cover one extent."""
    if not example.coarse:
        return example
    fine_grid = example.fine.grid
    coarse_grid = example.coarse.grid
    names = f"{example.fine_path} and {example.coarse_path}"
    if is_text_grid(example.fine_path):
        if coarse_grid.shape != fine_grid.shape:
            raise InputError(f"{names} differ in shape: {fine_grid.shape} and {coarse_grid.shape}")
        return example
    if fine_grid.is_georeferenced and coarse_grid.is_georeferenced:
        if bool(fine_grid.crs) != bool(coarse_grid.crs):
            raise InputError(f"only one of {names} has a CRS; assign it to the other")
        if not fine_grid.overlaps_with(coarse_grid):
            raise InputError(f"{names} do not overlap")
        return example
    ratios = np.divide(fine_grid.shape, coarse_grid.shape)
    if abs(ratios[0] - ratios[1]) > ratios.max() / 2 / min(coarse_grid.shape):
        raise InputError(
            f"{names} are not both georeferenced, and their shapes {fine_grid.shape} and {coarse_grid.shape} "
            "cannot cover one extent"
        )
    if coarse_grid.is_georeferenced:
        return replace(example, fine_grid=coarse_grid.resize_to(fine_grid.shape))
    return replace(example, coarse_grid=fine_grid.resize_to(coarse_grid.shape))


def _sample_pair(coarse: Heights, fine: Heights) -> np.ndarray:
    """Return the coarse and the fine heights in metres, [2, N], in coarse cells from all over the common extent."""
    extent = get_source_window(coarse.grid, fine.grid, 0)
    ratio = max(coarse.grid.get_cell_size_in(fine.grid))
    size = max(2, min(_SAMPLE_SIZE_CELLS, int(_MAX_SAMPLE_SIZE_PIXELS / ratio)))
    offsets = [
        np.linspace(0, max(length - size, 0), min(_SAMPLES_PER_SIDE, math.ceil(length / size))).astype(int).tolist()
        for length in extent.shape
    ]
    samples = [np.zeros((2, 0), np.float32)]
    for row, col in itertools.product(*offsets):
        window = Window(extent.row + row, extent.col + col, size, size).intersect_with(extent)
        samples.append(np.array([read_in_meters(dem, coarse.grid, window).ravel() for dem in (coarse, fine)]))
    heights = np.hstack(samples)
    return heights[:, np.isfinite(heights).all(0)]


def check_heights(example: Example, allow_offset: bool = False) -> None:
    """Raise InputError if the heights of a pair differ by a unit, or by a datum that levelling does not remove."""
    if not example.coarse:
        return
    coarse, fine = _sample_pair(example.coarse, example.fine)
    ratio = detect_height_ratio(coarse, fine)
    if ratio:
        raise InputError(
            f"the relief of {example.fine_path} is {ratio:.3g} times that of {example.coarse_path}, so their height "
            f"units differ; tag the unit, as with `gdal_edit -units ft FILE`, {_ACCEPT_MISMATCH}"
        )
    offset = None if allow_offset or example.is_levelled else detect_height_offset(coarse, fine)
    if offset:
        raise InputError(
            f"{example.coarse_path} has a median offset of {offset:+.1f} m from {example.fine_path}, so their vertical "
            f"datums or height units differ; convert one, {_ACCEPT_MISMATCH}"
        )


def check_resolution_order(example: Example) -> None:
    """Raise InputError if the coarse DEM has the smaller cells."""
    if example.coarse and max(example.coarse.grid.get_cell_size_in(example.fine.grid)) < 1 / _MIN_RESOLUTION_RATIO:
        raise InputError(f"{example.coarse_path} has smaller cells than {example.fine_path}; swap their directories")


def check_no_coarse_copies(examples: Sequence[Example]) -> None:
    """Raise InputError if one unpaired DEM is a coarser version of another, which would make it a ground truth."""
    rasters = [(example.fine_path, example.fine.grid) for example in examples if not example.coarse_path]
    rasters = [(path, grid) for path, grid in rasters if has_map_position(grid)]
    if len(rasters) < 2:
        return
    for coarse_index, fine_index in find_nearby_pairs([grid for _, grid in rasters]).T:
        coarse_path, coarse_grid = rasters[coarse_index]
        fine_path, fine_grid = rasters[fine_index]
        if min(coarse_grid.get_cell_size_in(fine_grid)) < _MIN_RESOLUTION_RATIO:
            continue
        covered_fraction = compute_intersection(coarse_grid, fine_grid).area / math.prod(coarse_grid.shape)
        has_same_name = normalize_name(coarse_path.stem) == normalize_name(fine_path.stem)
        if covered_fraction > (0 if has_same_name else _MIN_SAME_EXTENT_FRACTION):
            raise InputError(
                f"{coarse_path} shows the ground of {fine_path} in larger cells, so it is no ground truth; put such "
                "pairs in fine/ and coarse/, or move it out of the data set"
            )
