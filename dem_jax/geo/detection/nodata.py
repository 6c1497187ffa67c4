"""Detects untagged nodata in a DEM. Each result depends only on a bounded neighbourhood of the cell."""

import numpy as np
from scipy import ndimage

# Radii, in cells, that `find_fill_cells` and `find_zero_cliffs` read around each cell.
FILL_RADIUS = 5
_ZERO_MASK_RADIUS = 16
ZERO_CLIFF_RADIUS = _ZERO_MASK_RADIUS + 2

# The range of dry land on Earth.
MIN_LAND_HEIGHT_M = -500.0
MAX_LAND_HEIGHT_M = 9000.0

_FILL_VALUES = (-9999999, -999999, -99999, -32768, -32767, -9999, -999, 9999, 32767, 65535, 99999, 999999, 9999999)
# Larger magnitudes, such as 1e20 and the limits of int32 and float32, are not heights in any unit.
_MAX_MAGNITUDE = 1e8
# A fill value counts as a height if the surrounding heights come within this many stored units of it.
_FILL_TOLERANCE = 200.0

_MIN_OUTLIER_GAP_M = 500.0
_MIN_OUTLIER_GAP_FRACTION = 0.25
_MIN_INLIER_COUNT = 16

# Minimum height of a cliff beside an area of zeros, and beside a line of zeros that is one cell wide.
_MIN_AREA_CLIFF_M = 2.0
_MIN_LINE_CLIFF_M = 20.0
_SLOPE_FACTOR = 3


def find_equal_cells(values: np.ndarray, nodata_value: float) -> np.ndarray:
    """Return a mask of the stored `values` that equal `nodata_value` at the precision of their type."""
    if values.dtype.kind != "f":
        return values == (int(nodata_value) if float(nodata_value).is_integer() else nodata_value)
    limit = float(np.finfo(values.dtype).max)
    return values == values.dtype.type(np.clip(nodata_value, -limit, limit))


def find_fill_candidates(values: np.ndarray) -> np.ndarray:
    """Return a mask of the stored `values` that producers commonly use for nodata."""
    if not values.size or (np.fmin.reduce(values, None) > -999 and np.fmax.reduce(values, None) < 9999):
        return np.zeros(values.shape, bool)
    exact_values = values.astype(np.float64)
    return np.isin(exact_values, _FILL_VALUES) | (np.abs(exact_values) > _MAX_MAGNITUDE)


def find_fill_cells(values: np.ndarray, nodata_mask: np.ndarray) -> np.ndarray:
    """Find the cells that hold a common fill value which the surrounding terrain does not reach.

    A contour at 9999 in a DEM in feet, or at -999 on the sea floor, is therefore kept.

    Args:
        values: Stored values of shape [H, W].
        nodata_mask: The cells that the metadata marks as nodata, of shape [H, W].

    Returns:
        Boolean array of shape [H, W]. It is exact for cells at least `FILL_RADIUS` from the border.
    """
    candidate_mask = find_fill_candidates(values) & ~nodata_mask
    terrain_mask = ~(candidate_mask | nodata_mask)
    size = 2 * FILL_RADIUS + 1
    local_min = ndimage.minimum_filter(np.where(terrain_mask, values, np.inf), size, mode="nearest")
    local_max = ndimage.maximum_filter(np.where(terrain_mask, values, -np.inf), size, mode="nearest")
    is_reached = (values >= local_min - _FILL_TOLERANCE) & (values <= local_max + _FILL_TOLERANCE)
    return candidate_mask & ~is_reached


def find_outlier_height(heights: np.ndarray, metres_per_unit: float) -> float | None:
    """Find an extreme height that is outside the range of land and far from every other height.

    Such a value is either an uncommon fill value or a measurement, and the data cannot decide which.

    Args:
        heights: Heights of any shape, with NaN for nodata.
        metres_per_unit: The size of the unit of `heights`.

    Returns:
        The height in the unit of `heights`, or None.
    """
    if not heights.size:
        return None
    for extreme in (np.fmin.reduce(heights, None), np.fmax.reduce(heights, None)):
        extreme_m = float(extreme) * metres_per_unit
        if np.isnan(extreme) or MIN_LAND_HEIGHT_M <= extreme_m <= MAX_LAND_HEIGHT_M:
            continue
        # Zeros are excluded because they may be a collar around heights in a small unit.
        inliers = heights[(heights != extreme) & (np.abs(heights) > 0)]
        if inliers.size < _MIN_INLIER_COUNT:
            continue
        gap_m = float(np.abs(inliers - extreme).min()) * metres_per_unit
        if gap_m > max(_MIN_OUTLIER_GAP_M, _MIN_OUTLIER_GAP_FRACTION * abs(extreme_m)):
            return float(extreme)
    return None


def find_zero_cliffs(heights_m: np.ndarray) -> np.ndarray:
    """Find the exact zeros near a discontinuity between zeros and terrain. They are either sea or a collar.

    Args:
        heights_m: Heights in metres of shape [H, W], with NaN for nodata.

    Returns:
        Boolean array of shape [H, W]. It is exact for cells at least `ZERO_CLIFF_RADIUS` from the border.
    """
    zero_mask = heights_m == 0
    is_area = ndimage.grey_opening(zero_mask, (2, 2), mode="constant")
    padded = np.pad(heights_m, 2, constant_values=np.nan)
    row_count, column_count = heights_m.shape

    def get_neighbours(row_offset: int, column_offset: int) -> np.ndarray:
        return padded[2 + row_offset :, 2 + column_offset :][:row_count, :column_count]

    cliff_mask = np.zeros_like(zero_mask)
    for row_step, column_step in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        first = get_neighbours(row_step, column_step)
        second = get_neighbours(2 * row_step, 2 * column_step)
        # A slope that passes through zero also leaves a line of zeros, so a line needs a step that exceeds the slope.
        unexplained_step = np.abs(first) - _SLOPE_FACTOR * np.abs(second - first)
        cliff_mask |= is_area & (np.abs(first) > _MIN_AREA_CLIFF_M)
        cliff_mask |= zero_mask & (unexplained_step > _MIN_LINE_CLIFF_M)
    if not cliff_mask.any():
        return cliff_mask
    return zero_mask & ndimage.maximum_filter(cliff_mask, 2 * _ZERO_MASK_RADIUS + 1)
