"""Detects roofs that are too wide to be distinguished from hills by size, using the walls around them."""

import numpy as np
from scipy import ndimage

_OPENING_SIZE = 5  # in cells. The opening removes narrower objects from a roof, such as vents and parapets.
_MAX_SECOND_DIFFERENCE_M = 1.2  # A surface is smooth below this.
# A wall drops by more than `_MIN_WALL_HEIGHT_M` within `_WALL_RADIUS` cells.
_MIN_WALL_HEIGHT_M = 2.5
_WALL_RADIUS = 3
_MIN_WALL_FRACTION = 0.55  # of a roof's outline
# In cells. The ground filter removes a narrower roof by itself, and a wider area is treated as terrain.
_MIN_HALF_WIDTH = 5
_MAX_HALF_WIDTH = 45


def _remove_narrow_objects(surface: np.ndarray) -> np.ndarray:
    nodata_mask = np.isnan(surface)
    eroded = ndimage.minimum_filter(np.where(nodata_mask, np.inf, surface), _OPENING_SIZE, mode="nearest")
    return np.where(nodata_mask, np.nan, ndimage.maximum_filter(eroded, _OPENING_SIZE, mode="nearest"))


def _sum_absolute_differences(surface: np.ndarray, stencil: list[float]) -> np.ndarray:
    """Return the magnitude of the finite difference `stencil`, summed over both axes."""
    return np.abs([ndimage.correlate1d(surface, stencil, axis, mode="constant", cval=np.nan) for axis in (0, 1)]).sum(0)


def find_wide_roofs(surface: np.ndarray) -> np.ndarray:
    """Find the wide, smooth regions of `surface` whose outline is mostly a downward step.

    Args:
        surface: Heights in metres of shape [H, W], in cells of `ground.CELL_SIZE_M`, with NaN for nodata.

    Returns:
        Boolean mask [H, W] of those regions and their walls.
    """
    opened = _remove_narrow_objects(surface)
    slopes = _sum_absolute_differences(opened, [-0.5, 0, 0.5])
    is_smooth = _sum_absolute_differences(opened, [-1, 2, -1]) < _MAX_SECOND_DIFFERENCE_M
    regions, region_count = ndimage.label(is_smooth)
    inward_distance = ndimage.distance_transform_cdt(is_smooth)
    half_widths = np.zeros(region_count + 1, inward_distance.dtype)
    np.maximum.at(half_widths, regions, inward_distance)

    local_minimum = ndimage.minimum_filter(np.nan_to_num(opened, nan=np.inf), 2 * _WALL_RADIUS + 1, mode="nearest")
    is_outline = inward_distance == 1
    is_wall = is_outline & (opened - _WALL_RADIUS * slopes - local_minimum > _MIN_WALL_HEIGHT_M)
    wall_lengths = np.bincount(regions[is_wall], minlength=region_count + 1)
    outline_lengths = np.bincount(regions[is_outline], minlength=region_count + 1)
    is_roof = wall_lengths > _MIN_WALL_FRACTION * outline_lengths
    is_roof &= (half_widths >= _MIN_HALF_WIDTH) & (half_widths <= _MAX_HALF_WIDTH)
    return ndimage.binary_dilation(is_roof[regions], np.ones((3, 3)), _WALL_RADIUS - 1)
