"""Generated terrain, as JAX functions, for the landforms that a small training set lacks.

A network that has seen only rugged terrain takes smooth terrain for a blurred DEM, and sharpens it into a result
that is worse than cubic. Surveys of open country also have too few walls and pits to learn from.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax.data.random import RandomDraws
from dem_jax.data.transforms import generate_correlated_noise

# Pixels per coarse cell. This range puts the valleys of the landscapes 2 to 15 cells apart.
GENERATED_RATIO_RANGE = (2.5, 7.0)
STRUCTURE_RATIO = 4
_MAX_BLOCK_COUNT = 11


def generate_hills(draws: RandomDraws, landscapes: Array, size: int) -> Array:
    """Return heights [size, size] in meters: a window of one of the periodic `landscapes`, with a random texture."""
    count, period, _ = landscapes.shape
    index, row, column = (draws.uniform(shape=(3,)) * jnp.array([count, period, period])).astype(jnp.int32)
    heights = landscapes[index][(row + jnp.arange(size)) % period][:, (column + jnp.arange(size)) % period]
    texture = draws.log_uniform(0.01, 0.15) * generate_correlated_noise(draws, (size, size), draws.uniform(0.6, 2.5))
    return (heights + texture) * draws.log_uniform(0.3, 4)


def generate_plane(draws: RandomDraws, size: int) -> Array:
    """Return an inclined plane [size, size] in meters."""
    row_slope, column_slope = draws.log_uniform(0.02, 0.5) * draws.normal((2,))
    return row_slope * jnp.arange(size)[:, None] + column_slope * jnp.arange(size)[None]


def generate_smooth_terrain(draws: RandomDraws, size: int) -> Array:
    """Return heights [size, size] in meters with no valleys, from gentle undulations to steep dunes."""
    frequencies = jnp.hypot(jnp.fft.fftfreq(size)[:, None], jnp.fft.rfftfreq(size)[None])
    amplitudes = (1 + (frequencies * draws.log_uniform(20, 150)) ** 2) ** -draws.uniform(1.3, 4)
    heights = jnp.fft.irfft2(jnp.fft.rfft2(draws.normal_field((size, size))) * amplitudes, (size, size))
    return heights * draws.log_uniform(0.003, 3) / jnp.diff(heights).std()


def _generate_blocks(draws: RandomDraws, size: int) -> Array:
    """Return rectangles [_MAX_BLOCK_COUNT, size, size], 1 inside and 0 outside. A fifth are as large as walls."""
    shape = (_MAX_BLOCK_COUNT,)
    is_on_grid = draws.bernoulli(0.4)
    max_sides = jnp.array([1.5, 4, 12, 80])[draws.draw_index([2, 1, 1, 1], shape)][:, None]
    sides = draws.log_uniform(jnp.maximum(0.7, max_sides / 4), max_sides, (*shape, 2))
    corners = draws.uniform(0, size / STRUCTURE_RATIO, (*shape, 2)) - sides / 2
    sides = jnp.where(is_on_grid, sides.round(), sides) * STRUCTURE_RATIO
    centers = jnp.where(is_on_grid, corners.round(), corners) * STRUCTURE_RATIO + sides / 2
    angles = jnp.where(is_on_grid, 0, draws.uniform(0, np.pi, shape))
    ramp_widths = jnp.where(is_on_grid, 1, draws.log_uniform(1, 5, shape))

    def rasterize_block(center: Array, side: Array, cos: Array, sin: Array, ramp_width: Array) -> Array:
        y = jnp.arange(size)[:, None] + 0.5 - center[0]
        x = jnp.arange(size)[None] + 0.5 - center[1]
        depth = jnp.minimum(side[0] / 2 - jnp.abs(y * cos + x * sin), side[1] / 2 - jnp.abs(x * cos - y * sin))
        return (depth / ramp_width + 0.5).clip(0, 1)

    return jax.vmap(rasterize_block)(centers, sides, jnp.cos(angles), jnp.sin(angles), ramp_widths)


def _generate_cliff(draws: RandomDraws, size: int) -> Array:
    """Return [size, size], which goes from 0 to 1 across a winding cliff."""
    sigma = draws.uniform(2, 6)
    field = generate_correlated_noise(draws, (size // 8 + 1,) * 2, sigma)
    field = jax.image.resize(field, (8 * len(field),) * 2, "linear")[:size, :size]
    return ((field - draws.uniform()) * 8 * sigma / draws.log_uniform(1, 6)).clip(0, 1)


def generate_structures(draws: RandomDraws, size: int) -> Array:
    """Return walls, blocks, pits and peaks [size, size] in meters, at `STRUCTURE_RATIO` pixels per coarse cell."""
    shape = (_MAX_BLOCK_COUNT + 1,)
    signs = jnp.where(draws.uniform(shape=shape) < 0.5, 1, -1)
    heights = draws.log_uniform(8, 100) * draws.uniform(0.3, 1, shape) * signs
    is_used = jnp.arange(_MAX_BLOCK_COUNT) < draws.uniform(1, _MAX_BLOCK_COUNT)
    blocks = (_generate_blocks(draws, size) * (heights[1:] * is_used)[:, None, None]).sum(0)
    return blocks + _generate_cliff(draws, size) * heights[0] * draws.bernoulli(0.3)
