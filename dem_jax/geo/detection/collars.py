"""Detects the uniform collar around an image, and the fringe that lossy compression adds to it."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dem_jax.windows import Shape, Window

# Limits of a roof that the edge of the image cuts: its length along the edge in a corner, and its area.
_MAX_CORNER_ROOF_LENGTH_M = 100.0
_MAX_EDGE_ROOF_AREA_M2 = 20_000.0
# The limit of a roof anywhere in the image.
_MAX_ROOF_AREA_M2 = 250_000.0
# In a collar, at least this fraction of the pixels equal their neighbour. A saturated roof has sensor noise.
_MIN_UNIFORM_FRACTION = 0.5
_JPEG_BLOCK_SIZE = 16
# The largest change that compression makes to an 8-bit value inside a collar, and near its border.
_INTERIOR_TOLERANCE = 2
_RINGING_TOLERANCE = 32
# Gaps in a fringe that are narrower than this many pixels are closed.
_CLOSING_SIZE = 7
# The number of pixels that `find_collar_pixels` reads around each pixel.
COLLAR_RADIUS = _CLOSING_SIZE + 1


@dataclass(frozen=True)
class Collar:
    """The location of a collar.

    Attributes:
        value: The stored value of the collar in every band.
        search_mask: The cells of a thumbnail that the collar or its fringe may reach, of shape [h, w].
    """

    value: float
    search_mask: np.ndarray


def _compute_distances(pixels: np.ndarray, value: float) -> np.ndarray:
    """Return the absolute difference between `pixels` and `value`, without unsigned overflow."""
    level = pixels.dtype.type(value)
    return np.maximum(pixels, level) - np.minimum(pixels, level)


def _find_level_pixels(pixels: np.ndarray, value: float) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return (pixels == value).all(0)
    return _compute_distances(pixels, value).max(0) <= _INTERIOR_TOLERANCE


def find_collar(
    thumbnail: np.ndarray, value: float, image_shape: Shape, cell_size_m: tuple[float, float], is_declared: bool
) -> Collar | None:
    """Find the uniform patches of `value` that are too large for a roof.

    Args:
        thumbnail: Stored values of shape [3, h, w].
        value: The stored value of the collar.
        image_shape: The shape of the full image.
        cell_size_m: The height and width of a cell of the thumbnail.
        is_declared: Whether `value` is the nodata value. A patch then needs no contact with the edge of the image.

    Returns:
        The collar, or None if there is none.
    """
    level_mask = _find_level_pixels(thumbnail, value)
    if not level_mask.any():
        return None
    labels, patch_count = ndimage.label(level_mask)

    def count_cells(patch_labels: np.ndarray) -> np.ndarray:
        return np.bincount(patch_labels.ravel(), minlength=patch_count + 1)

    cell_counts = count_cells(labels)
    area_m2 = cell_counts * math.prod(cell_size_m)
    edge_length_m = count_cells(labels[:, [0, -1]]) * cell_size_m[0] + count_cells(labels[[0, -1]]) * cell_size_m[1]
    half_side_m = np.multiply(level_mask.shape, cell_size_m).min() / 2
    is_in_corner = count_cells(labels[[0, -1]][:, [0, -1]]) > 0
    is_collar = is_in_corner & (edge_length_m >= min(_MAX_CORNER_ROOF_LENGTH_M, half_side_m))
    is_collar |= ((edge_length_m > 0) | is_declared) & (area_m2 > _MAX_EDGE_ROOF_AREA_M2)
    is_collar |= area_m2 > _MAX_ROOF_AREA_M2
    equals_neighbour = (thumbnail == np.roll(thumbnail, 1, 1)).all(0) | (thumbnail == np.roll(thumbnail, 1, 2)).all(0)
    is_collar &= count_cells(labels[equals_neighbour]) >= _MIN_UNIFORM_FRACTION * cell_counts
    is_collar[0] = False
    if not is_collar.any():
        return None
    margin = np.ceil(_JPEG_BLOCK_SIZE * np.divide(level_mask.shape, image_shape)).astype(int) + 1
    return Collar(value, ndimage.maximum_filter(is_collar[labels], 2 * margin + 1))


def find_collar_pixels(collar: Collar, pixels: np.ndarray, window: Window, image_shape: Shape) -> np.ndarray:
    """Find the pixels of a window that belong to a collar, by their own values.

    Args:
        collar: The result of `find_collar`.
        pixels: The stored values of `window`, of shape [3, H, W].
        window: A window of an image of `image_shape`.
        image_shape: The shape of that image.

    Returns:
        Boolean array of shape [H, W]. It is exact for pixels at least `COLLAR_RADIUS` from the border.
    """
    rows, columns = (
        ((start + np.arange(count)) * cell_count // length).clip(0, cell_count - 1)
        for start, count, cell_count, length in zip(
            window[:2], window.shape, collar.search_mask.shape, image_shape, strict=True
        )
    )
    search_mask = collar.search_mask[rows][:, columns]
    if not search_mask.any():
        return search_mask
    if pixels.dtype != np.uint8:
        return search_mask & _find_level_pixels(pixels, collar.value)
    distances = _compute_distances(pixels, collar.value)
    near_mask = search_mask & (distances.max(0) <= _RINGING_TOLERANCE)
    # Ringing is clipped at the end of the value range, so many pixels of a fringe have the value of the collar.
    fringe_mask = ndimage.grey_closing(near_mask & (distances.min(0) <= _INTERIOR_TOLERANCE), _CLOSING_SIZE)
    return fringe_mask | (near_mask & ndimage.maximum_filter(fringe_mask, 3))
