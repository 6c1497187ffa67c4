"""Resampling and void filling of one training crop, as JAX functions of static shape. NaN marks a void."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dem_jax import ops
from dem_jax.data.transforms import blur_image
from dem_jax.geo.resampling.nodata_fill import NEIGHBOR_OFFSETS
from dem_jax.tasks.terrain.coarsening import evaluate_sampling_kernel

_SLOPED_RING_COUNT = 4  # as in `nodata_fill.fill`


def compute_mean_height(heights: Array) -> Array:
    """Return the mean of the valid heights, or 0 if there are none."""
    return jnp.nan_to_num(jnp.nanmean(heights))


def apply_matrices(heights: Array, rows: Array | np.ndarray, columns: Array | np.ndarray, level: Array) -> Array:
    """Return `rows @ heights @ columns.T`, summed relative to `level` to reduce float32 rounding."""
    return jnp.matmul(jnp.matmul(rows, heights - level, precision="highest"), columns.T, precision="highest") + level


def resample_valid_heights(heights: Array, rows: Array, columns: Array, level: Array) -> Array:
    """Apply `apply_matrices` to the valid heights. The result is NaN where they have under half of the weight."""
    is_void = jnp.isnan(heights)
    void_weights = ops.select_branch(
        is_void.any(),
        lambda: jnp.matmul(
            jnp.matmul(rows, is_void.astype(jnp.float32), precision="highest"), columns.T, precision="highest"
        ),
        lambda: jnp.zeros((len(rows), len(columns))),
    )
    offsets = apply_matrices(jnp.where(is_void, 0, heights - level), rows, columns, jnp.float32(0))
    return jnp.where(void_weights <= 0.5, offsets / (1 - void_weights) + level, jnp.nan)


def interpolate_cubic(values: Array, positions: Array) -> Array:
    """Interpolate `values` [H, W] at `positions` [2, N] along each axis, where cell i spans [i, i + 1].

    Returns:
        Array [N, N]. It is NaN where any of the 16 taps is, and edge cells repeat.
    """
    for axis, axis_positions in enumerate(positions):
        cells = jnp.floor(axis_positions - 1.5).astype(jnp.int32)[None] + jnp.arange(4)[:, None]
        weights = evaluate_sampling_kernel("point", cells + 0.5 - axis_positions[None], 1)
        taps = [jnp.take(values, indices.clip(0), axis, mode="clip") for indices in cells]
        # Differences from one tap keep a level surface exactly level.
        values = taps[1] + sum(jnp.expand_dims(weights[i], 1 - axis) * (taps[i] - taps[1]) for i in (0, 2, 3))
        values = lax.optimization_barrier(values)  # or XLA recomputes this pass for each tap of the next
    return values


def blur_heights(heights: Array, sigma: Array, level: Array) -> Array:
    """Apply a Gaussian filter of `sigma` pixels. A void spreads over the filter's support."""
    is_void = jnp.isnan(heights)
    blurred = blur_image(jnp.where(is_void, 0, heights - level), sigma, precision="highest") + level
    return jnp.where(blur_image(is_void.astype(jnp.float32), sigma) > 0, jnp.nan, blurred)


def _fill_one_ring(ring_index: Array, heights: Array) -> Array:
    height, width = heights.shape
    padded = jnp.pad(heights, 2, constant_values=jnp.nan)

    def stack_neighbors(distance: int) -> Array:
        return jnp.stack(
            [padded[row : row + height, column : column + width] for row, column in 2 + distance * NEIGHBOR_OFFSETS]
        )

    neighbors = stack_neighbors(1)
    extrapolated = 2 * neighbors - stack_neighbors(2)
    is_sloped = (ring_index < _SLOPED_RING_COUNT) & ~jnp.isnan(extrapolated).all(0, keepdims=True)
    return jnp.where(jnp.isnan(heights), jnp.nanmean(jnp.where(is_sloped, extrapolated, neighbors), 0), heights)


def fill_voids(heights: Array, ring_count: int) -> Array:
    """Extrapolate `heights` [H, W] by `ring_count` cells as `nodata_fill.fill` does, and set the rest to the mean."""

    def fill_and_level() -> Array:
        filled = lax.fori_loop(0, ring_count, _fill_one_ring, heights)
        return jnp.where(jnp.isnan(filled), compute_mean_height(filled), filled)

    return ops.select_branch(jnp.isnan(heights).any(), fill_and_level, lambda: heights)
