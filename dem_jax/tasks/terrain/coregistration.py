"""Removes the horizontal shift and the vertical bias between the two DEMs of a real pair.

As in Nuth and Kääb (2011), the height differences are regressed on the terrain's gradient, and the fit is iterated.
"""

import logging
import math
from dataclasses import replace

import numpy as np
from rasterio.transform import Affine
from scipy import ndimage, stats

from dem_jax.geo.readers.elevation import HeightArray
from dem_jax.tasks.terrain.cases import Case

# The position and the height of the coarse DEM relative to the fine one, in metres.
OFFSET_NAMES = ("shift_east", "shift_north", "removed_bias")

_MAX_SAMPLE_COUNT = 200_000
_MIN_SAMPLE_COUNT = 100
_MAX_ITERATION_COUNT = 30
_TOLERANCE_CELLS = 0.01
_MAX_SHIFT_COARSE_CELLS = 5
_OUTLIER_NMAD_COUNT = 3
_MIN_GRADIENT = 1e-3  # in metres per cell. It damps the shift along a direction in which the gradient is constant.

_logger = logging.getLogger("dem_jax")


def _sample_smoothed_terrain(fine: np.ndarray, ratio: tuple[float, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return cell indices [2, N], and the heights [N] and gradients [2, N] there at the coarse DEM's resolution."""
    # The standard deviation is that of the mean over a coarse cell.
    smoothed = ndimage.gaussian_filter(fine, np.divide(ratio, math.sqrt(12)), mode="constant", cval=np.nan)
    stride = math.ceil(math.sqrt(fine.size / _MAX_SAMPLE_COUNT))
    rows, cols = np.mgrid[1 : fine.shape[0] - 1 : stride, 1 : fine.shape[1] - 1 : stride].reshape(2, -1)
    differences = [
        smoothed[rows + 1, cols] - smoothed[rows - 1, cols],
        smoothed[rows, cols + 1] - smoothed[rows, cols - 1],
    ]
    return np.array([rows, cols]), smoothed[rows, cols], np.array(differences, float) / 2


def estimate_shift(coarse: np.ndarray, fine: np.ndarray, ratio: tuple[float, float]) -> np.ndarray | None:
    """Find the shift at which `coarse[index + shift]` best matches `fine[index]`, up to a constant.

    Args:
        coarse: The coarse DEM, interpolated onto the fine grid, [H, W] in metres with NaN in voids.
        fine: The fine DEM, in the same form.
        ratio: The height and width of a coarse cell, in fine cells.

    Returns:
        The shift in rows and columns, or None if there are too few cells or the fit does not converge.
    """
    indices, heights, gradients = _sample_smoothed_terrain(fine, ratio)
    shift = np.zeros(2)
    for _ in range(_MAX_ITERATION_COUNT):
        residuals = ndimage.map_coordinates(coarse, indices + shift[:, None], order=1, cval=np.nan) - heights
        is_valid = ~np.isnan(residuals + gradients.sum(0))
        if is_valid.sum() < _MIN_SAMPLE_COUNT:
            return None
        residuals = residuals[is_valid] - np.median(residuals[is_valid])
        is_inlier = np.abs(residuals) <= _OUTLIER_NMAD_COUNT * stats.median_abs_deviation(residuals, scale="normal")
        design = gradients[:, is_valid][:, is_inlier]
        design -= design.mean(1, keepdims=True)
        damping = design.shape[1] * _MIN_GRADIENT**2 * np.eye(2)
        step = np.linalg.solve(design @ design.T + damping, design @ residuals[is_inlier])
        shift -= step
        if (np.abs(shift) > _MAX_SHIFT_COARSE_CELLS * np.array(ratio)).any():
            return None
        if np.abs(step).max() < _TOLERANCE_CELLS:
            return shift
    return None


def coregister_case(case: Case) -> Case:
    """Return `case` with its truth moved onto the coarse DEM, and with the values of `OFFSET_NAMES` as `offsets`.

    Only the truth's transform and its level change, so neither DEM is resampled and the model's input stays as it is.
    """
    grid = case.truth.grid
    shift = estimate_shift(case.interpolate_cubic(), case.truth.values, case.coarse.grid.get_cell_size_in(grid))
    if shift is None:
        _logger.warning(f"{case.example.coarse_path}: the horizontal shift cannot be estimated; removing only the bias")
        east = north = np.nan
    else:
        y_resolution, x_resolution = grid.get_ground_resolution()
        east = shift[1] * math.copysign(x_resolution, grid.transform.a)
        north = shift[0] * math.copysign(y_resolution, grid.transform.e if grid.is_georeferenced else -1)
        grid = replace(grid, transform=grid.transform @ Affine.translation(shift[1], shift[0]))
    differences = replace(case, truth=HeightArray(case.truth.values, grid)).interpolate_cubic() - case.truth.values
    differences = differences[~np.isnan(differences)]
    bias = float(np.median(differences)) if differences.size else np.nan
    return replace(case, truth=HeightArray(case.truth.values + bias, grid), offsets=(east, north, bias))
