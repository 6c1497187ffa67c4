"""Shifted views of an image, from which small convolutions and window statistics are built."""

import jax.numpy as jnp
from jax import Array


def list_shifted_views(x: Array, radius: int, fill_value: float = 0.0) -> list[Array]:
    """Return `x` [B, H, W, ...] shifted by each offset of a square window, in row-major order of the offsets."""
    height, width = x.shape[1:3]
    padding = [(0, 0), (radius, radius), (radius, radius)] + [(0, 0)] * (x.ndim - 3)
    x = jnp.pad(x, padding, constant_values=fill_value)
    offsets = range(2 * radius + 1)
    return [x[:, row : row + height, column : column + width] for row in offsets for column in offsets]
