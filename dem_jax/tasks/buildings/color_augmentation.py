"""Random changes to a crop's colors, which imitate other lighting, cameras and roofs. RGB is [H, W, 3] from 0 to 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax.data.random import RandomDraws
from dem_jax.data.transforms import blur_image

_GRAY_AXIS = np.full((1, 1, 3), 3**-0.5, np.float32)


def compute_gray(rgb: Array) -> Array:
    """Return the mean of the bands, [H, W, 1]. Slices fuse with their consumers, unlike a reduction."""
    return (rgb[..., :1] + rgb[..., 1:2] + rgb[..., 2:]) / 3


def jitter_colors(rgb: Array, strength: float, draws: RandomDraws) -> Array:
    """Vary the saturation, gamma, exposure, white balance and haze."""
    saturation, gamma, gain, haze = draws.uniform(-strength, strength, (4,))
    gray = compute_gray(rgb)
    rgb = (gray + (rgb - gray) * jnp.exp(2 * saturation)).clip(0, 1)
    rgb = jnp.exp(jnp.log(rgb) * jnp.exp(1.5 * gamma))  # a power, which XLA:CPU does not vectorize
    white_balance = jnp.exp(gain + draws.uniform(-strength, strength, (1, 1, 3)) / 4)
    return ((rgb + haze / 3 * (1 - rgb)) * white_balance).clip(0, 1)


def rotate_hue(rgb: Array, draws: RandomDraws) -> Array:
    """Rotate the colors about the gray axis by a standard normal angle in radians."""
    angle = draws.normal()
    gray = compute_gray(rgb)
    return (gray + (rgb - gray) * jnp.cos(angle) + jnp.cross(_GRAY_AXIS, rgb) * jnp.sin(angle)).clip(0, 1)


def convert_to_grayscale(rgb: Array, draws: RandomDraws) -> Array:
    """Mix the bands with Dirichlet(3, 4, 2) weights, as a film or a panchromatic sensor might."""
    exponentials = -jnp.log1p(-draws.uniform(shape=(9,)))
    weights = jnp.stack([exponentials[:3].sum(), exponentials[3:7].sum(), exponentials[7:].sum()]) / exponentials.sum()
    return compute_gray(3 * rgb * weights[None, None]).repeat(3, -1)


def blur_or_sharpen(rgb: Array, draws: RandomDraws) -> Array:
    """Blur, at most as pixels of 2.5 times the size would, or sharpen. Then add sensor noise."""
    filled = jnp.nan_to_num(rgb, nan=0.5)
    detail = filled - jax.vmap(blur_image, (2, None), 2)(filled, draws.uniform(0.5, 1.3))
    gain = jnp.where(draws.bernoulli(0.65), -1, draws.uniform(0.3, 1.5))
    noise = draws.uniform(0, 0.02) * draws.normal_field((*rgb.shape[:2], 1))
    return (rgb + gain * detail + noise).clip(0, 1)
