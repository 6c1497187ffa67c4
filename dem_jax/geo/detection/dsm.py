"""Detects what a surface model contains: objects, zeros that are nodata, and a mismatch with a terrain model."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

_MIN_OBJECT_HEIGHT_M = 2.0
# Thresholds on the second difference between cells: of either sign for a bend, and positive for a crest.
_MIN_BEND_M = 2.0
_MIN_CREST_M = 3.0
# Bends on steeper ground are usually rock, so they are not counted.
_MAX_GROUND_SLOPE = 0.6
# Fractions of the raised cells. Bare mountains usually have less than half of these, and a village twice or more.
_MIN_BEND_FRACTION = 0.2
_MIN_CREST_FRACTION = 0.05
# In cells: how far a wall is followed from a corner, and the width of the ground around it that counts as its site.
_MAX_WALL_LENGTH = 12
_SITE_RADIUS = 4

# A DSM is swapped with its DTM if this many times more cells are far below that DTM than far above it.
_MIN_SWAPPED_RATIO = 10
# At least this fraction of a DSM is open ground.
_OPEN_GROUND_QUANTILE = 0.02

# A border higher than this, along most of its length, is terrain above sea level instead of roofs and trees.
_MAX_OBJECT_BORDER_M = 60.0
_MIN_TERRAIN_AREA_M2 = 20_000.0
_MIN_CLIFF_FRACTION = 0.9
_MIN_OBJECT_CELL_COUNT = 2
# At most this fraction of terrain is within _HOLE_RADIUS_M of an enclosed region of zeros.
_MAX_NEAR_HOLE_FRACTION = 0.2
_HOLE_RADIUS_M = 30.0


def find_raised_cells(surface: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of the cells of `surface` that are as high as a building above `ground`, in metres."""
    return surface - ground > _MIN_OBJECT_HEIGHT_M


def _compute_curvatures(surface: np.ndarray) -> np.ndarray:
    """Return the second difference along each axis, [2, H, W], which is positive at a crest."""
    return np.array([ndimage.correlate1d(surface, [-1, 2, -1], axis, mode="constant", cval=np.nan) for axis in (0, 1)])


def has_objects(surface: np.ndarray, ground: np.ndarray, cell_size_m: float) -> bool:
    """Return whether `surface` conclusively shows buildings or trees. Hills are raised too, but smooth or steep.

    `surface` and `ground` are in metres, of shape [H, W].
    """
    raised_mask = find_raised_cells(surface, ground)
    slopes = np.hypot(*(ndimage.correlate1d(ground, [-0.5, 0, 0.5], axis) for axis in (0, 1))) / cell_size_m
    counted_mask = raised_mask & ~(slopes > _MAX_GROUND_SLOPE)
    curvatures = _compute_curvatures(surface)
    bend_count = np.count_nonzero(counted_mask & (np.abs(curvatures) > _MIN_BEND_M).any(0))
    crest_count = np.count_nonzero(counted_mask & (curvatures > _MIN_CREST_M).any(0))
    raised_count = np.count_nonzero(raised_mask)
    return bool(bend_count > _MIN_BEND_FRACTION * raised_count or crest_count > _MIN_CREST_FRACTION * raised_count)


def find_object_sites(surface: np.ndarray, ground: np.ndarray, roof_mask: np.ndarray) -> np.ndarray:
    """Find the cells on or near a raised object that has a sharp corner, such as a lone house, a tree or a rock.

    Args:
        surface: Heights in metres of shape [H, W], in cells of about 4 m, with NaN for nodata.
        ground: The ground under it.
        roof_mask: The cells that are already known to be roofs.

    Returns:
        Boolean array of shape [H, W].
    """
    crest_masks = (_compute_curvatures(surface) > _MIN_BEND_M) & find_raised_cells(surface, ground)[None]
    wall_mask = ndimage.binary_dilation(crest_masks.all(0), np.ones((3, 3)), _MAX_WALL_LENGTH, crest_masks.any(0))
    return ndimage.maximum_filter(ndimage.binary_fill_holes(wall_mask) | roof_mask, 2 * _SITE_RADIUS + 1)


def _list_differences(blocks: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    differences = np.concatenate([(dsm - dtm).ravel() for dsm, dtm in blocks])
    return differences[~np.isnan(differences)]


def is_swapped_pair(blocks: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether the objects are in the DTM, and stand on the DSM. A pit that only the DSM has is not an object.

    Each of `blocks` is a DSM and a DTM in metres, of shape [H, W], in cells of about 4 m.
    """
    differences = _list_differences(blocks)
    above_count = np.count_nonzero(differences > _MIN_OBJECT_HEIGHT_M)
    below_count = np.count_nonzero(differences < -_MIN_OBJECT_HEIGHT_M)
    has_common_ground = np.quantile(differences, 1 - _OPEN_GROUND_QUANTILE) > -_MIN_OBJECT_HEIGHT_M
    if not has_common_ground or below_count <= _MIN_SWAPPED_RATIO * above_count:
        return False
    # Under an object of the DTM, the DTM is the rougher of the two. In a pit of the DSM, the DSM is.
    roughness_difference = 0.0
    for dsm, dtm in blocks:
        excess = np.abs(_compute_curvatures(dtm)) - np.abs(_compute_curvatures(dsm))
        roughness_difference += np.nansum(excess[:, find_raised_cells(dtm, dsm)])
    return bool(roughness_difference > 0)


def detect_ground_offset(blocks: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Return the height in metres of a DSM's open ground above its DTM, if it indicates another datum or unit.

    Each of `blocks` is a DSM and a DTM in metres, of shape [H, W]. At least one cell must be valid in both.
    """
    differences = _list_differences(blocks)
    lowest = float(np.quantile(differences, _OPEN_GROUND_QUANTILE))
    if lowest > _MIN_OBJECT_HEIGHT_M:
        return lowest
    # Pits and the errors of a coarse DTM lower that quantile, so a negative offset is taken from the mode.
    levels, counts = np.unique(differences.round(), return_counts=True)
    mode = float(levels[counts.argmax()])
    return mode if mode < -_MIN_OBJECT_HEIGHT_M else None


def _find_interior_components(labels: np.ndarray) -> np.ndarray:
    """Return, for each label, whether its component is away from the border of the array. Label 0 is not."""
    is_interior = np.ones(labels.max() + 1, bool)
    is_interior[np.concatenate([[0], labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False
    return is_interior


def _find_terrain(heights_m: np.ndarray, zero_labels: np.ndarray, cell_area_m2: float) -> np.ndarray:
    """Find the wide components of non-zero cells that have their own ground. A normalized DSM has none."""
    labels, _ = ndimage.label(np.abs(heights_m) > 0, np.ones((3, 3)))
    cell_counts = np.bincount(labels.ravel())
    cell_counts[0] = 0
    min_terrain_count = min(_MIN_TERRAIN_AREA_M2 / cell_area_m2, np.count_nonzero(~np.isnan(heights_m)) / 2)
    is_terrain = cell_counts > min_terrain_count
    is_object = ~is_terrain & (cell_counts >= _MIN_OBJECT_CELL_COUNT) & _find_interior_components(labels)
    if is_object.any():  # it stands on the zeros, so they are ground
        return np.zeros(labels.shape, bool)
    hole_mask = _find_interior_components(zero_labels)[zero_labels]
    near_hole_mask = ndimage.maximum_filter(hole_mask, 2 * round(_HOLE_RADIUS_M / cell_area_m2**0.5) + 1)
    for label in np.flatnonzero(is_terrain):
        component_mask = labels == label
        low, high = np.percentile(heights_m[component_mask], [1, 99])
        # A wide roof is level, and a canopy or a dense town has gaps through which the ground shows.
        has_relief = high - low > _MIN_OBJECT_HEIGHT_M
        is_terrain[label] = has_relief and near_hole_mask[component_mask].mean() < _MAX_NEAR_HOLE_FRACTION
    return is_terrain[labels]


def find_zero_nodata(heights_m: np.ndarray, cell_area_m2: float) -> np.ndarray:
    """Find where the zeros of a DSM are nodata, as in a collar, and not the ground of a normalized DSM.

    Each connected region of zeros is classified by its own border. It is nodata if the border is higher than roofs
    and trees, or if it is a cliff around terrain.

    Args:
        heights_m: A DSM in metres of shape [H, W], sampled by nearest neighbour, with NaN for nodata.
        cell_area_m2: The area of one sample.

    Returns:
        Boolean array of shape [H, W], which is true where a zero at or beside the sample is nodata.
    """
    zero_mask = heights_m == 0
    labels, region_count = ndimage.label(zero_mask)
    magnitudes = np.abs(heights_m)
    border_heights = ndimage.maximum_filter(np.nan_to_num(magnitudes), 3)
    border_mask = zero_mask & (border_heights > 0)

    def count_border_cells(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[border_mask & mask], minlength=region_count + 1)

    border_counts = count_border_cells(border_mask)
    is_high = count_border_cells(border_heights > _MAX_OBJECT_BORDER_M) > border_counts / 2
    terrain_mask = _find_terrain(heights_m, labels, cell_area_m2)
    cliff_mask = ndimage.maximum_filter(terrain_mask, 3) & (border_heights > _MIN_OBJECT_HEIGHT_M)
    is_cliff = count_border_cells(cliff_mask) > _MIN_CLIFF_FRACTION * border_counts
    region_mask = ndimage.maximum_filter((is_high | is_cliff)[labels], 3)
    # A zero between the samples has no region, so it is classified by the samples around it.
    lowest_neighbours = ndimage.minimum_filter(np.nan_to_num(magnitudes, nan=np.inf), 3)
    return region_mask | (lowest_neighbours > _MAX_OBJECT_BORDER_M)
