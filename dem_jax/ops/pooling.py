"""Max pooling and window sums, with an implementation for each platform."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from dem_jax.ops.dispatch import dispatch

# Sums of more than twice this many terms are built from partial sums of this length.
_PARTIAL_SUM_LENGTH = 6


def _select_maximum(a: Array, b: Array) -> Array:
    """Avoid `jnp.maximum`, whose gradient divides by the number of ties, which is 0 if XLA recomputes an operand."""
    return jnp.where(a >= b, a, b)


def _max_pool_by_reshape(x: Array) -> Array:
    batch_size, height, width, _ = x.shape
    x = x.reshape(batch_size, height // 2, 2, width // 2, 2, -1)
    for axis in (2, 3):
        x = _select_maximum(*jnp.unstack(x, axis=axis))
    return x


def max_pool(x: Array) -> Array:
    """Apply 2×2 max pooling of stride 2 to `x` [B, H, W, C], whose H and W are even."""
    stock = functools.partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2))
    return dispatch(x, cpu=_max_pool_by_reshape, accelerator=_max_pool_by_reshape, stock=stock)


def _overlapping_max_pool_by_reshape(x: Array) -> Array:
    for axis in (1, 2):
        even, odd = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        shift = [(1, -1, 0) if index == axis else (0, 0, 0) for index in range(4)]
        previous_odd = lax.pad(odd, jnp.array(-jnp.inf, x.dtype), shift)
        x = _select_maximum(_select_maximum(previous_odd, even), odd)
    return x


def overlapping_max_pool(x: Array) -> Array:
    """Apply ResNet's 3×3 max pooling of stride 2 to `x` [B, H, W, C], whose H and W are even."""
    stock = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    return dispatch(x, cpu=_overlapping_max_pool_by_reshape, accelerator=_overlapping_max_pool_by_reshape, stock=stock)


def _sum_slices(x: Array, axis: int, count: int, step: int) -> Array:
    """Return the moving sum of `count` values that are `step` apart along `axis`."""
    length = x.shape[axis] - (count - 1) * step
    partial_length = _PARTIAL_SUM_LENGTH if count > 2 * _PARTIAL_SUM_LENGTH else 1
    partial_sums = lax.optimization_barrier(_sum_slices(x, axis, partial_length, step)) if partial_length > 1 else x
    terms = [(partial_sums, start) for start in range(0, count - partial_length + 1, partial_length)]
    terms += [(x, start) for start in range(count - count % partial_length, count)]
    slices = [lax.slice_in_dim(array, start * step, start * step + length, axis=axis) for array, start in terms]
    return functools.reduce(lax.add, slices)


def sum_windows(x: Array, radius: int, trim: int = 0) -> Array:
    """Sum `x` [B, H, W, C] over the square window around each pixel, with zero padding.

    Returns:
        Array [B, H - 2 * trim, W - 2 * trim, C], without the outermost `trim` pixels.
    """
    batch_size, *_, channel_count = x.shape
    padding = (radius - trim, radius - trim, 0)
    x = lax.pad(x, 0.0, [(0, 0, 0), padding, padding, (0, 0, 0)])
    # Without the barriers, XLA fuses each stage into the next and recomputes it for every slice.
    x = _sum_slices(lax.optimization_barrier(x).reshape(batch_size, x.shape[1], -1), 1, 2 * radius + 1, 1)
    x = _sum_slices(lax.optimization_barrier(x), 2, 2 * radius + 1, channel_count)
    return lax.optimization_barrier(x).reshape(batch_size, x.shape[1], -1, channel_count)
