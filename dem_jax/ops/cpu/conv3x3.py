"""The 3×3 convolution of stride 1, with the algorithm selected by the shapes of its operands."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax.ops.cpu import winograd
from dem_jax.ops.cpu.matmul import multiply_pixels
from dem_jax.ops.shifts import list_shifted_views

Image = Float[Array, "batch height width _"]
Kernel = Float[Array, "3 3 _ _"]
Algorithm = Callable[[Image, Kernel], Image]

# Below these sizes, Winograd's transform of the image or of the kernel costs more than it saves.
_MIN_WINOGRAD_CHANNELS = 8
_MIN_WINOGRAD_PIXELS = 400
# A layer is memory-bound if it has at most this many channels, and its input exceeds the cache.
_MAX_MEMORY_BOUND_CHANNELS = 32
_CACHE_ELEMENT_COUNT = 2**20
# Above this input size, processing strips saves more than their copies cost.
_STRIP_THRESHOLD_ELEMENTS = 14 * 10**6


def _convolve_im2col(x: Image, kernel: Kernel) -> Image:
    """Gather each pixel's 3×3 window, and multiply it by the kernel in one matmul."""
    windows = jnp.concatenate(list_shifted_views(x, 1), -1).reshape(-1, 9 * x.shape[-1])
    return multiply_pixels(windows, kernel.reshape(-1, kernel.shape[-1])).reshape(*x.shape[:3], -1)


def _convolve_kn2row(x: Image, kernel: Kernel) -> Image:
    """Multiply each pixel by all nine taps in one matmul, and then shift and sum the products."""
    products = multiply_pixels(x.reshape(-1, x.shape[-1]), jnp.moveaxis(kernel, 2, 0).reshape(x.shape[-1], -1))
    views = list_shifted_views(products.reshape(*x.shape[:3], 9, -1), 1)
    return jnp.asarray(sum(view[:, :, :, tap] for tap, view in enumerate(views)))


def _select_direct_algorithm(x: Image, kernel: Kernel) -> Algorithm | None:
    """Return a single-matmul algorithm, or None if Winograd's is faster."""
    input_channels, output_channels = kernel.shape[2:]
    min_pixel_count = min(_MIN_WINOGRAD_PIXELS, 2 * min(input_channels, output_channels))
    if input_channels < _MIN_WINOGRAD_CHANNELS or math.prod(x.shape[:3]) < min_pixel_count:
        return _convolve_im2col
    return _convolve_kn2row if output_channels < _MIN_WINOGRAD_CHANNELS else None


def _select_forward_algorithm(x: Image, kernel: Kernel) -> Algorithm:
    input_channels, output_channels = kernel.shape[2:]
    is_narrow = max(input_channels, output_channels) <= 2 * _MIN_WINOGRAD_CHANNELS
    if input_channels < _MIN_WINOGRAD_CHANNELS or (output_channels >= _MIN_WINOGRAD_CHANNELS and is_narrow):
        return winograd.convolve_with_xla
    direct_algorithm = _select_direct_algorithm(x, kernel)
    if direct_algorithm:
        return direct_algorithm
    if min(input_channels, output_channels) <= _MAX_MEMORY_BOUND_CHANNELS and x.size > _CACHE_ELEMENT_COUNT:
        return winograd.correlate_rows
    return winograd.correlate_strips if x.size > _STRIP_THRESHOLD_ELEMENTS else winograd.correlate_tiles


@jax.jit  # so that all layers of one shape share one trace
def _compute_output(x: Image, kernel: Kernel) -> Image:
    algorithm = _select_forward_algorithm(x, kernel)
    # Compute in float32, because Winograd's transforms amplify the rounding error of bfloat16.
    return algorithm(x.astype(jnp.float32), kernel.astype(jnp.float32)).astype(x.dtype)


@jax.jit
def _compute_gradients(residuals: tuple[Image, Kernel], dy: Image) -> tuple[Image, Kernel]:
    x, kernel = residuals
    dtype = x.dtype
    direct_algorithm = _select_direct_algorithm(x, kernel)
    x = winograd.add_data_dependency(dy, x)
    x, kernel, dy = (array.astype(jnp.float32) for array in (x, kernel, dy))
    if direct_algorithm:
        dx, dkernel = jax.vjp(direct_algorithm, x, kernel)[1](dy)
    else:
        dx, dkernel = winograd.compute_gradients(x, kernel, dy)
    return dx.astype(dtype), dkernel.astype(dtype)


@jax.custom_vjp
def convolve_3x3(x: Image, kernel: Kernel) -> Image:
    """Return the stride-1, zero-padded cross-correlation of `x` (NHWC) with `kernel` (HWIO), in the dtype of `x`.

    Only reverse-mode derivatives are defined.
    """
    return _compute_output(x, kernel)


convolve_3x3.defvjp(lambda x, kernel: (_compute_output(x, kernel), (x, kernel)), _compute_gradients)
