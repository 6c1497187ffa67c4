"""Extrapolates a surface into its voids, so that a kernel can be applied up to their border."""

import numpy as np
from scipy import ndimage

# The (row, column) offsets of the eight neighbors of a cell.
NEIGHBOR_OFFSETS = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j])
# Later rings average their neighbors without the slope, because linear extrapolation amplifies noise.
_SLOPED_RING_COUNT = 4


def extrapolate_into_nodata(values: np.ndarray, ring_count: int) -> np.ndarray:
    """Extrapolate `values` [H, W] into its NaN cells, one ring of cells at a time. A plane is continued exactly.

    Returns:
        Array of shape [H, W], with NaN in the cells that are more than `ring_count` cells from a valid one.

    Examples:
        >>> extrapolate_into_nodata(np.array([[1.0, 2.0, np.nan, np.nan]]), ring_count=1)
        array([[ 1.,  2.,  3., nan]])
    """
    if not np.isnan(values).any():
        return values
    padded = np.pad(values, 2, constant_values=np.nan)
    flat_values = padded.ravel()
    offsets = NEIGHBOR_OFFSETS @ (padded.shape[1], 1)
    valid_mask = ~np.isnan(padded)
    adjacent_mask = valid_mask[1:-3] | valid_mask[2:-2] | valid_mask[3:-1]
    adjacent_mask = adjacent_mask[:, 1:-3] | adjacent_mask[:, 2:-2] | adjacent_mask[:, 3:-1]
    pending_mask = np.pad(~valid_mask[2:-2, 2:-2], 2).ravel()
    frontier = np.flatnonzero(np.pad(adjacent_mask, 2).ravel() & pending_mask)
    for ring in range(ring_count):
        neighbors = frontier[:, None] + offsets
        estimates = flat_values[neighbors].astype(float)
        if ring < _SLOPED_RING_COUNT:
            linear_estimates = 2 * estimates - flat_values[neighbors + offsets]
            estimates = np.where(np.isnan(linear_estimates).all(1, keepdims=True), estimates, linear_estimates)
        flat_values[frontier] = np.nanmean(estimates, 1)
        pending_mask[frontier] = False
        if ring + 1 < ring_count:
            frontier = np.unique(neighbors[pending_mask[neighbors]])
    return padded[2:-2, 2:-2]


def get_fill_radius(ring_count: int) -> int:
    """Return the maximum distance in cells from a filled cell to a cell that it depends on."""
    return ring_count + min(ring_count, _SLOPED_RING_COUNT)


def get_reflection_indices(nodata_mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Reflect each of the N cells of `nodata_mask` [H, W] through its nearest valid cell.

    Returns:
        The row and column indices, each [N], of the reflection if it is valid, and else of that nearest cell.

    Examples:
        >>> get_reflection_indices(np.array([[False, False, False, True, True, True]]))[1].tolist()
        [1, 0, 2]
    """
    nearest = ndimage.distance_transform_edt(nodata_mask, return_distances=False, return_indices=True)[:, nodata_mask]
    reflected = 2 * nearest - np.nonzero(nodata_mask)
    clipped = reflected.clip(0, np.subtract(nodata_mask.shape, 1)[:, None])
    is_valid = (reflected == clipped).all(0) & ~nodata_mask[tuple(clipped)]
    return tuple(np.where(is_valid, reflected, nearest))


def fill_with_mean(values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN replaced by the mean of the other values, or by 0 if there is none."""
    nodata_mask = np.isnan(values)
    if not nodata_mask.any():
        return values
    return np.where(nodata_mask, 0 if nodata_mask.all() else np.nanmean(values), values)
