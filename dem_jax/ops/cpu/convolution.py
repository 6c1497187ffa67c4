"""A replacement for `lax.conv_general_dilated` on a CPU.

Inside a loop, XLA:CPU runs gradient convolutions with a slow generic kernel. So the gradients are written as matrix
products and forward convolutions, which are fast inside a loop too.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dem_jax.ops.cpu.conv3x3 import convolve_3x3
from dem_jax.ops.cpu.matmul import multiply_pixels
from dem_jax.ops.cpu.winograd import DIMENSION_NUMBERS, add_data_dependency


class _ConvolutionSpec(NamedTuple):
    """The static arguments of a 2-D convolution."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    group_count: int


def convolve_1x1(inputs: Sequence[Array], kernel: Array) -> Array:
    """Apply a 1×1 `kernel` (HWIO) to the concatenation of `inputs` (NHWC), as a sum that never materializes it.

    Returns:
        Array [B, H, W, outputs].
    """
    blocks = lax.split(kernel[0, 0], [x.shape[-1] for x in inputs])
    products = [
        multiply_pixels(x.reshape(-1, x.shape[-1]).astype(block.dtype), block)
        for x, block in zip(inputs, blocks, strict=True)
    ]
    return functools.reduce(jnp.add, products).reshape(*inputs[0].shape[:3], -1)


def _convolve_by_slices(spec: _ConvolutionSpec, x: Array, kernel: Array) -> Array:
    """Compute any convolution from one strided slice of `x` for each tap of `kernel`."""
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*pads, 0) for pads in spec.padding), (0, 0, 0)])

    def list_slices(x: Array, axis: int) -> list[Array]:
        offsets = [i * spec.dilation[axis] for i in range(kernel.shape[axis])]
        length = x.shape[axis + 1] - offsets[-1]
        return [lax.slice_in_dim(x, offset, offset + length, spec.strides[axis], axis + 1) for offset in offsets]

    taps = [tap for row in list_slices(x, 0) for tap in list_slices(row, 1)]
    weights = kernel.reshape(len(taps), *kernel.shape[2:])
    if spec.group_count == x.shape[-1] == kernel.shape[-1]:  # depthwise
        return functools.reduce(jnp.add, (tap * weight[None, None] for tap, weight in zip(taps, weights, strict=True)))
    groups = zip(*(jnp.split(tap, spec.group_count, -1) for tap in taps), strict=True)
    windows = [jnp.concatenate(group, -1).reshape(-1, len(taps) * kernel.shape[2]) for group in groups]
    products = [
        multiply_pixels(window, group_weights.reshape(window.shape[1], -1))
        for window, group_weights in zip(windows, jnp.split(weights, spec.group_count, -1), strict=True)
    ]
    return jnp.concatenate(products, -1).reshape(*taps[0].shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve_general(spec: _ConvolutionSpec, x: Array, kernel: Array) -> Array:
    if spec.group_count > 1:
        return _convolve_by_slices(spec, x, kernel)
    return lax.conv_general_dilated(x, kernel, spec.strides, spec.padding, None, spec.dilation, DIMENSION_NUMBERS)


@functools.partial(jax.jit, static_argnums=0)
def _compute_general_gradients(
    spec: _ConvolutionSpec, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    x = add_data_dependency(dy, x)
    if spec.group_count > 1 or max(spec.strides) > 1:
        return jax.vjp(functools.partial(_convolve_by_slices, spec), x, kernel)[1](dy)
    # Each gradient is a forward convolution of transposed operands.
    flipped_kernel, x_chwn, dy_hwno = lax.optimization_barrier(
        (kernel[::-1, ::-1].swapaxes(2, 3), x.swapaxes(0, 3), jnp.moveaxis(dy, 0, 2))
    )
    extents = ((size - 1) * dilation for size, dilation in zip(kernel.shape[:2], spec.dilation, strict=True))
    padding = [(extent - low, extent - high) for extent, (low, high) in zip(extents, spec.padding, strict=True)]
    dx = lax.conv_general_dilated(dy, flipped_kernel, (1, 1), padding, None, spec.dilation, DIMENSION_NUMBERS)
    dkernel = lax.conv_general_dilated(x_chwn, dy_hwno, spec.dilation, spec.padding, None, None, DIMENSION_NUMBERS)
    return dx, jnp.moveaxis(lax.optimization_barrier(dkernel), 0, 2)


_convolve_general.defvjp(
    lambda spec, x, kernel: (_convolve_general(spec, x, kernel), (x, kernel)), _compute_general_gradients
)


def _convolve_space_to_batch(x: Array, kernel: Array, dilation: int) -> Array:
    """Compute a dilated 3×3 convolution as a dense one on the sub-images of pixels that are `dilation` apart."""
    batch_size, height, width, channel_count = x.shape
    x = jnp.pad(x, ((0, 0), (0, -height % dilation), (0, -width % dilation), (0, 0)))
    row_count = x.shape[1] // dilation
    column_count = x.shape[2] // dilation
    x = x.reshape(batch_size, row_count, dilation, column_count, dilation, channel_count).transpose(0, 2, 4, 1, 3, 5)
    y = convolve_3x3(x.reshape(-1, row_count, column_count, channel_count), kernel).reshape(*x.shape[:-1], -1)
    y = y.transpose(0, 3, 1, 4, 2, 5).reshape(batch_size, row_count * dilation, column_count * dilation, -1)
    return y[:, :height, :width]


def _convolve_space_to_depth(spec: _ConvolutionSpec, x: Array, kernel: Array) -> Array:
    """Compute a strided convolution of few channels at stride 1, after moving each stride's pixels into channels."""
    y_stride, x_stride = spec.strides

    def space_to_depth(image: Array) -> Array:
        image = jnp.pad(image, ((0, 0), (0, -image.shape[1] % y_stride), (0, -image.shape[2] % x_stride), (0, 0)))
        batch_size, height, width, _ = image.shape
        image = image.reshape(batch_size, height // y_stride, y_stride, width // x_stride, -1).swapaxes(2, 3)
        return image.reshape(batch_size, height // y_stride, width // x_stride, -1)

    x = jnp.pad(x, ((0, 0), *spec.padding, (0, 0)))
    output_height = (x.shape[1] - kernel.shape[0]) // y_stride + 1
    output_width = (x.shape[2] - kernel.shape[1]) // x_stride + 1
    kernel = jnp.moveaxis(space_to_depth(jnp.moveaxis(kernel, 3, 0)), 0, 3)
    dense_spec = _ConvolutionSpec(strides=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), group_count=1)
    return _convolve_general(dense_spec, space_to_depth(x), kernel)[:, :output_height, :output_width]


def convolve_on_cpu(x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any) -> Array:
    """Convolve `x` (NHWC) with `kernel` (HWIO), given the arguments that `nn.Conv` passes to `conv_general_dilated`.

    Returns:
        Array [B, H', W', outputs], equal to that of `lax.conv_general_dilated` up to rounding.
    """
    options.setdefault("dimension_numbers", DIMENSION_NUMBERS)
    if x.ndim != 4 or max(options.get("lhs_dilation", (1,))) > 1 or x.dtype not in (jnp.float32, jnp.bfloat16):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    kernel_size = kernel.shape[:2]
    dilation = tuple(options.get("rhs_dilation", (1, 1)))
    if isinstance(padding, str):
        dilated_size = [(size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True)]
        padding = lax.padtype_to_pads(x.shape[1:3], dilated_size, strides, padding)
    padding = tuple((int(low), int(high)) for low, high in padding)
    spec = _ConvolutionSpec(tuple(strides), padding, dilation, options.get("feature_group_count", 1))
    if spec.group_count > 1:
        return _convolve_general(spec, x, kernel)

    pad_widths = {width for axis_padding in padding for width in axis_padding}
    is_dense = spec.strides == dilation == (1, 1)
    if is_dense and kernel_size == (1, 1) and pad_widths == {0}:
        return convolve_1x1([x], kernel)
    if is_dense and kernel_size == (3, 3) and pad_widths in ({0}, {1}):
        y = convolve_3x3(x, kernel)
        return y if pad_widths == {1} else y[:, 1:-1, 1:-1]
    if spec.strides == (1, 1) and kernel_size == (3, 3) and len({*dilation, *pad_widths}) == 1:
        return _convolve_space_to_batch(x, kernel, dilation[0])
    if max(spec.strides) > 1 and dilation == (1, 1) and x.shape[-1] < 8 and min(pad_widths) >= 0:
        return _convolve_space_to_depth(spec, x, kernel)
    return _convolve_general(spec, x, kernel)
