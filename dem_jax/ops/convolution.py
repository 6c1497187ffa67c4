"""The convolution of the built-in layers, with an implementation for each platform."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from dem_jax.ops.cpu import convolution as cpu_convolution
from dem_jax.ops.dispatch import dispatch
from dem_jax.ops.shifts import list_shifted_views

# A GPU's matrix units need dimensions that are multiples of 8, so the nine taps of a 3×3 kernel are padded to 16.
_TAP_PADDING = 7


def convolve_with_xla(inputs: Sequence[Array], kernel: Array, stride: int = 1) -> Array:
    """Compute `convolve` with `lax.conv_general_dilated`."""
    padding = [(len(kernel) // 2, len(kernel) // 2)] * 2
    x = jnp.concatenate(inputs, -1)
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolve_on_cpu(inputs: Sequence[Array], kernel: Array, stride: int) -> Array:
    if len(kernel) == stride == 1:
        return cpu_convolution.convolve_1x1(inputs, kernel)
    padding = [(len(kernel) // 2, len(kernel) // 2)] * 2
    return cpu_convolution.convolve_on_cpu(jnp.concatenate(inputs, -1), kernel, (stride, stride), padding)


def _convolve_single_input_channel(x: Array, kernel: Array) -> Array:
    """Multiply each pixel's 3×3 window by the kernel."""
    windows = jnp.concatenate(list_shifted_views(x, 1), -1)
    windows = jnp.pad(windows, [(0, 0)] * 3 + [(0, _TAP_PADDING)])
    return windows @ jnp.pad(kernel.reshape(9, -1), [(0, _TAP_PADDING), (0, 0)])


def _convolve_single_output_channel(x: Array, kernel: Array) -> Array:
    """Multiply each pixel by all nine taps, and then shift and sum the products in float32."""
    products = x @ jnp.pad(kernel.reshape(9, -1).T, [(0, 0), (0, _TAP_PADDING)])
    terms = [view[..., tap, None].astype(jnp.float32) for tap, view in enumerate(list_shifted_views(products, 1))]
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _convolve_on_accelerator(inputs: Sequence[Array], kernel: Array, stride: int) -> Array:
    """Use a matrix product where cuDNN would pad a single channel, or could not fuse the operations around it."""
    size, _, input_count, output_count = kernel.shape
    if stride == 1 and size == 1:
        return jnp.concatenate(inputs, -1) @ kernel[0, 0]
    if stride == 1 and size == 3 and input_count == 1:
        return _convolve_single_input_channel(inputs[0], kernel)
    if stride == 1 and size == 3 and output_count == 1:
        return _convolve_single_output_channel(jnp.concatenate(inputs, -1), kernel)
    return convolve_with_xla(inputs, kernel, stride)


def convolve(inputs: Sequence[Array], kernel: Array, stride: int = 1) -> Array:
    """Cross-correlate the concatenation of `inputs` with a square kernel, with zero padding of half its size.

    Args:
        inputs: Arrays [B, H, W, C_i] in the kernel's dtype.
        kernel: Array [K, K, sum(C_i), O].
        stride: The stride along both axes.

    Returns:
        Array [B, ceil(H / stride), ceil(W / stride), O] for an odd K.
    """
    return dispatch(
        inputs,
        kernel,
        cpu=functools.partial(_convolve_on_cpu, stride=stride),
        accelerator=functools.partial(_convolve_on_accelerator, stride=stride),
        stock=functools.partial(convolve_with_xla, stride=stride),
    )
