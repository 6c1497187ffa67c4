"""The kernels by which real DEMs are sampled from fine terrain."""

from typing import Any

import numpy as np

from dem_jax.config.terrain import Sampling
from dem_jax.geo.resampling import kernels


def get_kernel_radius(sampling: Sampling, ratio: Any, spread: Any = 0.3) -> Any:
    """Return the distance, in fine pixels, beyond which `evaluate_sampling_kernel` is zero."""
    sigma = (spread * ratio + 0.5 + abs(spread * ratio - 0.5)) / 2  # max(spread * ratio, 0.5), which may be traced
    return {"point": 2, "area": ratio / 2 + 0.5, "tent": ratio, "blur": 3.5 * sigma}[sampling]


def evaluate_sampling_kernel(sampling: Sampling, distances: Any, ratio: Any, spread: Any = 0.3) -> Any:
    """Return the unnormalized weights of fine pixels at `distances` from a coarse cell's center, in NumPy or JAX.

    Args:
        ratio: The width of a coarse cell, in fine pixels.
        spread: The standard deviation of "blur", in coarse cells.
    """
    xp = distances.__array_namespace__()
    radius = get_kernel_radius(sampling, ratio, spread)
    d = xp.minimum(abs(distances), radius)
    if sampling == "point":
        return kernels.evaluate_cubic_kernel(d)
    if sampling == "blur":
        return xp.where(d < radius, xp.exp(-0.5 * (3.5 * d / radius) ** 2), 0)
    return xp.minimum(radius - d, 1) if sampling == "area" else radius - d


def coarsen(fine: np.ndarray, ratio: float, sampling: Sampling) -> np.ndarray:
    """Coarsen a raster by `ratio` from its top left corner, dropping the cells that it does not fill."""

    def evaluate_kernel(distances: np.ndarray) -> np.ndarray:
        return evaluate_sampling_kernel(sampling, distances, ratio)

    radius = get_kernel_radius(sampling, ratio)
    rows, columns = (
        kernels.build_weight_matrix((np.arange(int(size / ratio)) + 0.5) * ratio, size, evaluate_kernel, radius)
        for size in fine.shape
    )
    return kernels.resample_valid_cells(fine, rows, columns)
