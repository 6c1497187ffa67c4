"""Array operations whose implementation depends on the platform."""

from dem_jax.ops.convolution import convolve
from dem_jax.ops.dispatch import dispatch, get_device_kernels, get_kernels, map_batch, select_branch, use_kernels
from dem_jax.ops.pooling import max_pool, overlapping_max_pool, sum_windows

__all__ = [
    "convolve",
    "dispatch",
    "get_device_kernels",
    "get_kernels",
    "map_batch",
    "max_pool",
    "overlapping_max_pool",
    "select_branch",
    "sum_windows",
    "use_kernels",
]
