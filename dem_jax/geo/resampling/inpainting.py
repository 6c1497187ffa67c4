"""Fills the holes of a DEM with a thin-plate spline in tension, and estimates the error of that surface."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import linalg

from dem_jax.geo.resampling.nodata_fill import NEIGHBOR_OFFSETS

# Voids that are higher or wider than this many cells are not holes.
MAX_HOLE_SIZE = 256
# The fill of a hole depends on the cells within this distance of it.
BOUNDARY_WIDTH = 2
# A void that has more cells on the border of the raster is outside the outline of the data.
_MAX_BORDER_CELL_COUNT = 32

# The weight of the squared slope relative to the squared curvature, per cell². It limits overshoot in large holes.
_TENSION = 0.01
# standard deviation = factor × RMS Laplacian of the rim × (distance to the rim in cells) ** exponent
_DEVIATION_FACTOR = 0.45
_DEVIATION_EXPONENT = 0.9

# The (row offset, column offset, coefficient) of each tap of a finite difference.
type Stencil = list[tuple[int, int, float]]


def label_holes(nodata_mask: np.ndarray, raster_mask: np.ndarray) -> np.ndarray:
    """Label the 8-connected voids that are holes: small enough, and inside the outline of the data.

    A void on the border of the raster is a hole only if it has a short opening on one side.

    Args:
        nodata_mask: Shape [H, W].
        raster_mask: Shape [H, W], true in the rectangle of cells that belong to the raster.

    Returns:
        Integer array [H, W] with a distinct positive label for each hole, and 0 elsewhere. It is exact for cells at
        least `MAX_HOLE_SIZE` from the border of the array.
    """
    labels, void_count = ndimage.label(nodata_mask & raster_mask, np.ones((3, 3)))
    sizes = [max(axis.stop - axis.start for axis in slices) for slices in ndimage.find_objects(labels)]
    is_hole = np.array([0, *sizes]) <= MAX_HOLE_SIZE
    raster_labels = labels[ndimage.find_objects(raster_mask.view(np.uint8))[0]]
    sides = raster_labels[0], raster_labels[-1], raster_labels[:, 0], raster_labels[:, -1]
    border_counts = np.array([np.bincount(side, minlength=void_count + 1) for side in sides])
    is_hole &= np.count_nonzero(border_counts, axis=0) <= 1
    is_hole &= border_counts.max(0) <= _MAX_BORDER_CELL_COUNT
    return labels * is_hole[labels]


def _list_stencils(aspect_ratio: float) -> list[Stencil]:
    """Return the finite differences whose squares sum to the energy of the spline, for cells of unit area."""
    dy = aspect_ratio**-0.5
    dx = aspect_ratio**0.5
    weighted_stencils = [
        (dy**-2, [(0, 0, 1), (1, 0, -2), (2, 0, 1)]),
        (dx**-2, [(0, 0, 1), (0, 1, -2), (0, 2, 1)]),
        (2**0.5, [(0, 0, 1), (0, 1, -1), (1, 0, -1), (1, 1, 1)]),
        (_TENSION**0.5 / dy, [(0, 0, -1), (1, 0, 1)]),
        (_TENSION**0.5 / dx, [(0, 0, -1), (0, 1, 1)]),
    ]
    return [[(row, col, weight * value) for row, col, value in taps] for weight, taps in weighted_stencils]


def _build_equations(
    heights: np.ndarray, labels: np.ndarray, hole_indices: np.ndarray, stencil: Stencil
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix and the right-hand side that set `stencil` to zero wherever it covers a cell of a hole."""
    offsets = np.array([row * heights.shape[1] + col for row, col, _ in stencil])
    coefficients = np.array([value for _, _, value in stencil])
    tap_indices = np.unique(hole_indices[:, None] - offsets)[:, None] + offsets
    tap_labels = labels.ravel()[tap_indices]
    tap_heights = heights.ravel()[tap_indices].astype(float)
    # An equation that reaches another void is dropped, so that each hole is independent of the others.
    is_unknown = tap_labels == tap_labels.max(1, keepdims=True)
    is_usable = (is_unknown | ~np.isnan(tap_heights)).all(1)
    equations, taps = np.nonzero(is_unknown & is_usable[:, None])
    unknowns = np.searchsorted(hole_indices, tap_indices[equations, taps])
    matrix = sparse.csr_array((coefficients[taps], (equations, unknowns)), (len(tap_indices), len(hole_indices)))
    return matrix, -(np.nan_to_num(tap_heights) * coefficients).sum(1)


def inpaint_holes(heights: np.ndarray, labels: np.ndarray, aspect_ratio: float = 1) -> np.ndarray:
    """Compute the surface of least bending energy that continues the heights and the slopes of each hole's rim.

    Args:
        heights: Shape [H, W], with NaN for nodata.
        labels: The result of `label_holes`, with N labelled cells, none within `BOUNDARY_WIDTH` of the array's border.
        aspect_ratio: The width of a cell divided by its height, on the ground.

    Returns:
        The heights [N] of the labelled cells, in row-major order.
    """
    hole_indices = np.flatnonzero(labels)
    systems = [_build_equations(heights, labels, hole_indices, stencil) for stencil in _list_stencils(aspect_ratio)]
    matrix = sparse.vstack([matrix for matrix, _ in systems])
    right_hand_side = np.concatenate([values for _, values in systems])
    # The normal equations are positive definite, so they need no pivoting and can use a symmetric ordering.
    factors = linalg.splu(
        (matrix.T @ matrix).tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    return factors.solve(matrix.T @ right_hand_side)


def estimate_inpainting_error(heights: np.ndarray, labels: np.ndarray, min_roughness: float) -> np.ndarray:
    """Estimate one standard deviation of the error of `inpaint_holes`, from the roughness of each hole's rim.

    Args:
        heights: Shape [H, W], with NaN for nodata.
        labels: As for `inpaint_holes`, with no labelled cell within `BOUNDARY_WIDTH + 1` of the array's border.
        min_roughness: The lower bound of a rim's RMS Laplacian, in the unit of `heights`.

    Returns:
        The standard deviations [N] of the labelled cells, in row-major order and in the unit of `heights`.
    """
    rows, cols = np.nonzero(labels)
    hole_labels = labels[rows, cols]
    laplacian = ndimage.laplace(heights.astype(float))
    # The Laplacian is NaN beside a void, so it is sampled `BOUNDARY_WIDTH` cells from each cell of the hole.
    offsets = BOUNDARY_WIDTH * NEIGHBOR_OFFSETS
    samples = laplacian[rows[:, None] + offsets[:, 0], cols[:, None] + offsets[:, 1]]
    square_sums = np.bincount(hole_labels, np.nansum(samples**2, 1))
    sample_counts = np.bincount(hole_labels, np.isfinite(samples).sum(1))
    roughness = np.sqrt(square_sums / np.maximum(sample_counts, 1)).clip(min_roughness)
    distances = ndimage.distance_transform_edt(np.isnan(heights))[rows, cols]
    return _DEVIATION_FACTOR * roughness[hole_labels] * distances**_DEVIATION_EXPONENT
