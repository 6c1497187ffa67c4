"""The edge targets of a training crop, as JAX functions of its label codes [H, W]."""

import jax.numpy as jnp
from jax import Array

from dem_jax.data.transforms import blur_image
from dem_jax.tasks.buildings.labels.edges import OTHER, UNLABELLED, WALL, is_building

_MIN_GRADIENT = 0.2  # scikit-image's high threshold. A mask has no weaker maxima, so hysteresis would add nothing.
_TIE_TOLERANCE = 1e-3


def _shift_image(x: Array, row_offset: int, column_offset: int, mode: str = "constant") -> Array:
    """Return the value of each pixel's neighbor at an offset of at most 1."""
    height, width = x.shape
    return jnp.pad(x, 1, mode)[1 + row_offset : 1 + row_offset + height, 1 + column_offset : 1 + column_offset + width]


def _dilate_mask(mask: Array) -> Array:
    return (
        mask
        | _shift_image(mask, -1, 0)
        | _shift_image(mask, 1, 0)
        | _shift_image(mask, 0, -1)
        | _shift_image(mask, 0, 1)
    )


def compute_edge_bands(labels: Array) -> tuple[Array, Array]:
    """Return the pixels on both sides of an outline, and those around a party wall. Bands have no gaps."""
    return _dilate_mask(is_building(labels)) & _dilate_mask(labels == OTHER), _dilate_mask(labels == WALL)


def _apply_sobel(image: Array) -> Array:
    """Return the derivative along the rows."""
    difference = _shift_image(image, 1, 0, "edge") - _shift_image(image, -1, 0, "edge")
    return _shift_image(difference, 0, -1, "edge") + 2 * difference + _shift_image(difference, 0, 1, "edge")


def _interpolate_along_gradient(magnitude: Array, dy: Array, dx: Array) -> Array:
    """Return `magnitude` where the gradient (dy, dx) meets the ring of each pixel's eight neighbors."""

    def select_neighbor(is_positive: Array, row_offset: int, column_offset: int) -> Array:
        return jnp.where(
            is_positive,
            _shift_image(magnitude, row_offset, column_offset),
            _shift_image(magnitude, -row_offset, -column_offset),
        )

    axial = jnp.where(abs(dy) > abs(dx), select_neighbor(dy > 0, 1, 0), select_neighbor(dx > 0, 0, 1))
    diagonal = jnp.where((dy > 0) == (dx > 0), select_neighbor(dy > 0, 1, 1), select_neighbor(dy > 0, 1, -1))
    weight = jnp.minimum(abs(dy), abs(dx)) / jnp.maximum(abs(dy), abs(dx)).clip(1e-9)
    return axial + weight * (diagonal - axial)


def compute_canny_edges(labels: Array) -> Array:
    """Return Canny's edges (sigma 1) of the building mask, as in the paper, and the party walls.

    Along a straight wall the gradient ties between the pixels on its two sides, and the building's pixel is the edge.
    """
    is_labelled = labels != UNLABELLED
    building_weights = blur_image(is_building(labels).astype(jnp.float32), 1, precision="highest")
    smoothed = building_weights / blur_image(is_labelled.astype(jnp.float32), 1, precision="highest").clip(1e-9)
    dy = _apply_sobel(smoothed)
    dx = _apply_sobel(smoothed.T).T
    magnitude = jnp.hypot(dy, dx)
    is_edge = magnitude > _interpolate_along_gradient(magnitude, dy, dx) + _TIE_TOLERANCE
    is_edge &= magnitude > _interpolate_along_gradient(magnitude, -dy, -dx) - _TIE_TOLERANCE
    is_edge &= magnitude >= _MIN_GRADIENT
    for row_offset in (-1, 0, 1):
        for column_offset in (-1, 0, 1):
            is_edge &= _shift_image(is_labelled, row_offset, column_offset)
    return is_edge | (labels == WALL)
