"""Detects nearest-neighbour upsampling in a DEM. A network would sharpen the resulting steps into cliffs."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

_MIN_STEP_COUNT = 5
_MIN_LEVEL_COUNT = 8
_MIN_RUN_COUNT = 20
_MIN_FACTOR = 1.15
# The original grid may leave this fraction of a cell uncovered. More would appear as nodata in the output.
_COVERAGE_TOLERANCE = 1e-3
# A cell is in an upsampled area if fewer than this fraction of the cells in the window around it have fine detail.
_DETAIL_WINDOW_SIZE = 5
_MAX_DETAIL_FRACTION = 0.19
_MIN_REGULAR_RUN_FRACTION = 0.75


class AxisLattice(NamedTuple):
    """The original cells along one axis: the position of the first edge and the cell size, in upsampled cells."""

    start: float
    size: float

    def get_centre_indices(self, first: int, count: int, length: int) -> np.ndarray:
        """Return the upsampled cell at the centre of each of `count` original cells, clipped to `length`."""
        centres = self.start + self.size * (np.arange(first, first + count) + 0.5)
        return np.floor(centres).astype(int).clip(0, length - 1)

    def count_cells(self, length: int) -> int:
        """Return the number of original cells that cover `length` upsampled cells."""
        return math.ceil((length - _COVERAGE_TOLERANCE - self.start) / self.size)

    def compute_edge_distances(self, edges: np.ndarray) -> np.ndarray:
        """Return the distance from each of `edges` to the nearest edge of an original cell."""
        return np.abs((edges - self.start + self.size / 2) % self.size - self.size / 2)


def find_step_columns(heights: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of `heights` [H, W] that differ from the previous column in any row."""
    return np.flatnonzero((np.abs(np.diff(heights)) > 0).any(0)) + 1


def find_nodata_edge_columns(heights: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of `heights` [H, W] at which NaN starts or ends in any row."""
    return np.flatnonzero(np.diff(np.isnan(heights)).any(0)) + 1


def has_relief(heights: np.ndarray) -> bool:
    """Return whether `heights` [H, W] has enough distinct rows, columns and values for `has_repeated_lines`."""
    distinct = heights[np.ix_(find_step_columns(heights.T), find_step_columns(heights))]
    return min(distinct.shape) >= _MIN_STEP_COUNT and len(np.unique(distinct)) >= _MIN_LEVEL_COUNT


def has_repeated_lines(heights: np.ndarray) -> bool:
    """Return whether whole rows or columns of `heights` [H, W] repeat, with most heights changing between them.

    The second condition excludes boxes on a level floor.
    """
    rows = find_step_columns(heights.T)
    columns = find_step_columns(heights)
    distinct = heights[np.ix_(rows, columns)]
    changes = np.abs(np.concatenate([np.diff(distinct).ravel(), np.diff(distinct.T).ravel()]))
    is_varied = (changes > 0).sum() > np.isfinite(changes).sum() / 3
    return bool(is_varied and max(np.diff(rows).mean(), np.diff(columns).mean()) >= _MIN_FACTOR)


def fit_lattice(steps: np.ndarray, length: int) -> AxisLattice | None:
    """Fit an even spacing that has an edge within about half a cell of every step.

    Args:
        steps: The sorted indices at which the heights change along the axis.
        length: The number of cells along the axis.

    Returns:
        The lattice, whose size is 1 if the axis was not upsampled, or None if no spacing fits.
    """
    if len(steps) < _MIN_STEP_COUNT:
        return None
    gaps = np.diff(steps)
    # Longer gaps span level ground or nodata.
    is_single_cell = gaps <= gaps.min() + 1
    size = gaps[is_single_cell].mean()
    if size < _MIN_FACTOR:
        return AxisLattice(0, 1)
    cell_indices = np.concatenate([[0], np.cumsum(np.where(is_single_cell, 1, np.round(gaps / size)))])
    size, start = np.polyfit(cell_indices, steps, 1)
    integer_lattice = AxisLattice(float(steps[0] % round(size)), round(size))
    same_bounds_lattice = AxisLattice(0, length / round(length / size))
    for lattice, tolerance in [(integer_lattice, 0), (same_bounds_lattice, 0.501), (AxisLattice(start, size), 0.6)]:
        if lattice.size >= _MIN_FACTOR and lattice.compute_edge_distances(steps).max() <= tolerance:
            preceding_count = math.ceil((lattice.start - _COVERAGE_TOLERANCE) / lattice.size)
            return lattice._replace(start=lattice.start - lattice.size * preceding_count)
    return None


def _compute_run_lengths(heights: np.ndarray) -> np.ndarray:
    """Return, for each cell, the length of the run of equal values along its row."""
    is_run_start = np.ones(heights.shape, bool)
    is_run_start[:, 1:] = heights[:, 1:] != heights[:, :-1]
    lengths = np.diff(np.flatnonzero(is_run_start), append=heights.size)
    return lengths.repeat(lengths).reshape(heights.shape)


def find_upsampled_cells(heights: np.ndarray, factors: tuple[float, float]) -> np.ndarray:
    """Find the cells whose neighbourhood has no detail finer than the original cells.

    Args:
        heights: Heights of shape [H, W], with NaN for nodata.
        factors: The height and width of an original cell, in cells.

    Returns:
        Boolean array of shape [H, W]. It is exact for cells at least `max(factors) / 2 + 4` from the border.
    """
    is_short_in_column = max(2, factors[0] / 2) > _compute_run_lengths(heights.T).T
    is_short_in_row = _compute_run_lengths(heights) < max(2, factors[1] / 2)
    valid_mask = ~np.isnan(heights)
    detail_mask = is_short_in_column & is_short_in_row & valid_mask
    detail_fraction = ndimage.uniform_filter(detail_mask.astype(np.float32), _DETAIL_WINDOW_SIZE)
    return valid_mask & (detail_fraction < _MAX_DETAIL_FRACTION)


def _estimate_row_factor(heights: np.ndarray, candidate_mask: np.ndarray) -> float | None:
    """Return the mean length of the runs that end in `candidate_mask`, if they result from upsampling.

    The terraces of a quantized DEM differ in two ways: their lengths vary, and most steps have the same height.
    """
    changes = np.abs(np.diff(heights))
    rows, columns = np.nonzero(changes > 0)
    is_candidate = candidate_mask[rows, columns]
    run_lengths = np.diff(columns)[(np.diff(rows) == 0) & is_candidate[1:] & is_candidate[:-1]]
    if len(run_lengths) < _MIN_RUN_COUNT:
        return None
    median_length = np.median(run_lengths)
    is_regular = np.abs(run_lengths - median_length) <= 1
    if median_length < 2 or is_regular.mean() <= _MIN_REGULAR_RUN_FRACTION:
        return None
    steps = changes[rows, columns][is_candidate]
    if (steps > 1.5 * steps.min()).mean() <= 0.5:
        return None
    return float(run_lengths[is_regular].mean())


def estimate_upsampling_factors(heights: np.ndarray) -> tuple[float, float] | None:
    """Estimate the upsampling of any part of a block, whose original cells may be rotated by a reprojection.

    Args:
        heights: Heights of shape [H, W], with NaN for nodata.

    Returns:
        The height and width of an original cell in cells, or None if no part of the block was upsampled.
    """
    is_square_corner = (heights[1:, 1:] == heights[:-1, 1:]) & (heights[1:, 1:] == heights[1:, :-1])
    if np.count_nonzero(is_square_corner) < _MIN_RUN_COUNT:
        return None
    candidate_mask = find_upsampled_cells(heights, (2, 2))
    x_factor = _estimate_row_factor(heights, candidate_mask)
    if x_factor is None:
        return None
    y_factor = _estimate_row_factor(heights.T, candidate_mask.T)
    if y_factor is None or len(np.unique(heights[candidate_mask])) < _MIN_LEVEL_COUNT:
        return None
    return y_factor, x_factor
