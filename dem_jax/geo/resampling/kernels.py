"""Separable resampling with sparse weight matrices. Cell i spans [i, i + 1], so its center is at i + 0.5."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

type WeightMatrix = sparse.csr_array

# Cells resampled at a time, so that their transposition stays in the CPU cache.
_CHUNK_CELL_COUNT = 250_000


def evaluate_cubic_kernel(distance: Any) -> Any:
    """Evaluate Keys' cubic kernel with a = -0.5, which GDAL uses and which reproduces a plane exactly.

    Args:
        distance: A NumPy or JAX array of signed distances in cells.

    Returns:
        The weights, with the shape and the array type of `distance`. They are zero from a distance of 2.
    """
    xp = distance.__array_namespace__()
    x = xp.minimum(xp.abs(distance), 2)
    return xp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


def build_weight_matrix(
    positions: np.ndarray, size: int, kernel: Callable[[np.ndarray], np.ndarray], radius: float
) -> WeightMatrix:
    """Build the weights of `kernel`, which is zero beyond `radius` cells, at `positions` [N] on an axis.

    Returns:
        Matrix of shape [N, size] whose rows sum to 1. Taps beyond the axis are clamped to its edge cells.
    """
    tap_count = int(np.ceil(2 * radius))
    indices = np.floor(positions - radius + 0.5).astype(np.int32)[:, None] + np.arange(tap_count, dtype=np.int32)
    weights = kernel(indices + 0.5 - positions[:, None])
    weights /= weights.sum(1, keepdims=True)
    row_offsets = np.arange(0, indices.size + 1, tap_count, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), indices.clip(0, size - 1).ravel(), row_offsets), (len(positions), size))


def get_cubic_radius(cell_size: float) -> float:
    """Return the support radius of the cubic weights for a target cell of `cell_size`, both in source cells."""
    return 2 + (cell_size / 2 if cell_size > 1.001 else 0)


def build_cubic_matrix(positions: np.ndarray, size: int, cell_size: float = 1) -> WeightMatrix:
    """Build cubic interpolation weights at `positions` [N], averaged over `cell_size` source cells if it exceeds 1.

    Returns:
        Matrix of shape [N, size].
    """
    sample_count = max(1, int(np.ceil(cell_size - 0.001)))
    offsets = ((np.arange(sample_count) + 0.5) / sample_count - 0.5) * cell_size
    radius = get_cubic_radius(cell_size)
    return build_weight_matrix(
        positions, size, lambda distance: evaluate_cubic_kernel(distance[..., None] + offsets).sum(-1), radius
    )


def _split_rows(row_count: int, column_weights: WeightMatrix) -> list[slice]:
    step = max(1, _CHUNK_CELL_COUNT // max(column_weights.shape))
    return [slice(start, start + step) for start in range(0, row_count, step)]


def _resample_columns(values: np.ndarray, column_weights: WeightMatrix, dtype: type) -> np.ndarray:
    result = np.empty((len(values), column_weights.shape[0]), dtype)
    for chunk in _split_rows(len(values), column_weights):
        result[chunk] = (column_weights @ values[chunk].T.astype(float, order="C")).T
    return result


def resample_separable(values: np.ndarray, row_weights: WeightMatrix, column_weights: WeightMatrix) -> np.ndarray:
    """Resample `values` [H, W] with `row_weights` [M, H] and `column_weights` [N, W].

    Returns:
        Float32 array of shape [M, N]. Sums are in float64, so a constant surface stays exactly constant.
    """
    # Resampling the columns needs a transposition, so it runs at the stage that has fewer rows.
    if row_weights.shape[0] < len(values):
        return _resample_columns(row_weights @ values.astype(float), column_weights, np.float32)
    intermediate = _resample_columns(values, column_weights, float)
    result = np.empty((row_weights.shape[0], column_weights.shape[0]), np.float32)
    chunks = _split_rows(len(result), column_weights)
    for chunk in chunks:
        result[chunk] = (row_weights[chunk] if len(chunks) > 1 else row_weights) @ intermediate
    return result


def resample_valid_cells(
    values: np.ndarray, row_weights: WeightMatrix, column_weights: WeightMatrix, min_valid_fraction: float = 0.5
) -> np.ndarray:
    """Resample the cells of `values` [H, W] that are not NaN, and renormalize their weights.

    Returns:
        Float32 array of shape [M, N], with NaN where those cells have less than `min_valid_fraction` of the weight.
    """
    nodata_mask = np.isnan(values)
    if not nodata_mask.any():
        return resample_separable(values, row_weights, column_weights)
    valid_fraction = resample_separable(~nodata_mask, row_weights, column_weights)
    weighted_sum = resample_separable(np.where(nodata_mask, 0, values), row_weights, column_weights)
    return weighted_sum / np.where(valid_fraction >= min_valid_fraction, valid_fraction, np.nan)


def interpolate_bilinear(values: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Interpolate `values` [H, W] at scattered positions, in half the time of `ndimage.map_coordinates`.

    Returns:
        Array with the shape of `rows` and `cols`, whose origin is the center of the first cell.
    """
    flat_values = values.ravel()
    width = values.shape[1]
    top = np.floor(rows)
    left = np.floor(cols)
    row_fraction = (rows - top).astype(np.float32)
    column_fraction = (cols - left).astype(np.float32)
    indices = (top * width + left).astype(np.intp)
    top_left, top_right, bottom_left, bottom_right = (
        flat_values[offset:].take(indices, mode="clip") for offset in (0, 1, width, width + 1)
    )
    upper = top_left + column_fraction * (top_right - top_left)
    lower = bottom_left + column_fraction * (bottom_right - bottom_left)
    return upper + row_fraction * (lower - upper)
