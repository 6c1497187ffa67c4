"""Gaussian random fields, for synthetic terrain, towns and sensor errors."""

import numpy as np
from scipy import ndimage


def generate_gaussian_field(
    rng: np.random.Generator, shape: tuple[int, ...], correlation: float = 0, truncate: float = 4
) -> np.ndarray:
    """Sample a periodic Gaussian random field.

    Args:
        rng: The random generator.
        shape: The shape of the field.
        correlation: The standard deviation in cells of the smoothing kernel, or 0 for white noise.
        truncate: The radius of that kernel, in standard deviations.

    Returns:
        Float32 array of `shape`, with unit variance.
    """
    field = rng.standard_normal(shape, np.float32)
    if correlation:
        field = ndimage.gaussian_filter(field, correlation, mode="wrap", truncate=truncate)
        field /= field.std()
    return field
