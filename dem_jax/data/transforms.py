"""Image operations of static shape that the samplers of both tasks share. Each takes one sample, with no batch axis."""

import jax.numpy as jnp
from jax import Array

from dem_jax.data.random import RandomDraws

type Sample = dict[str, Array]
type Flag = Array | bool  # a Python bool is known at trace time


def apply_random_dihedral(sample: Sample, draws: RandomDraws) -> Sample:
    """Apply one of the eight flips and quarter turns to every square image [H, W, C], and to "cell_size"."""
    flips_rows, flips_columns, transposes = draws.uniform(shape=(3,)) < 0.5

    def transform_image(image: Array) -> Array:
        image = jnp.where(flips_rows, image[::-1], image)
        image = jnp.where(flips_columns, image[:, ::-1], image)
        return jnp.where(transposes, image.swapaxes(0, 1), image)

    cell_size = jnp.where(transposes, sample["cell_size"][::-1], sample["cell_size"])
    return {name: transform_image(x) if x.ndim == 3 else x for name, x in sample.items()} | {"cell_size": cell_size}


def _create_gaussian_matrix(size: int, sigma: Array | float, shift: Array | float, wraps: bool) -> Array:
    distances = jnp.abs(jnp.arange(size)[:, None] - shift - jnp.arange(size)[None])
    if wraps:
        distances = jnp.minimum(distances, size - distances)
    exponents = -0.5 * jnp.square(distances / sigma)
    exponents -= exponents.max(1, keepdims=True)
    weights = jnp.where(exponents < -8, 0, jnp.exp(exponents))  # truncated at four standard deviations
    return weights / weights.sum(1, keepdims=True)


def blur_image(
    image: Array,
    sigma: Array | float,
    *,
    shift: Array | tuple[float, float] = (0, 0),
    wraps: bool = False,
    precision: str | None = None,
) -> Array:
    """Apply a Gaussian filter to a finite `image` [H, W], as two matrix products, so that `sigma` may be traced.

    Args:
        sigma: The standard deviation in pixels.
        shift: A translation along the rows and the columns, in pixels.
        wraps: Treat the image as periodic. Otherwise the weights are renormalized at its border.
        precision: The precision of the matrix products. Heights need "highest".
    """
    rows = _create_gaussian_matrix(image.shape[0], sigma, shift[0], wraps)
    columns = _create_gaussian_matrix(image.shape[1], sigma, shift[1], wraps)
    return jnp.matmul(jnp.matmul(rows, image, precision=precision), columns.T, precision=precision)


def generate_correlated_noise(draws: RandomDraws, shape: tuple[int, ...], sigma: Array | float) -> Array:
    """Return Gaussian noise of unit variance, smoothed over `sigma` pixels."""
    field = blur_image(draws.normal_field(shape), sigma, wraps=True)
    return field / jnp.maximum(field.std(), 1e-6)


def negate_flag(flag: Flag) -> Flag:
    """Return the logical not, which stays a Python bool if `flag` is one."""
    return not flag if isinstance(flag, bool) else ~flag


def combine_flags(first: Flag, second: Flag) -> Flag:
    """Return the logical and, which is a Python False if either flag is."""
    return False if first is False or second is False else first & second
