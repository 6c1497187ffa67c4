"""A transposed convolution as a sub-pixel convolution, which skips the zeros of the dilated input."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax.ops.cpu.convolution import convolve_on_cpu


class _AxisPlan(NamedTuple):
    """The sub-pixel convolution along one spatial axis."""

    tap_indices: np.ndarray  # [neighbours, stride]; an index equal to the kernel size selects a zero
    padding: tuple[int, int]
    output_length: int


def _plan_axis(length: int, kernel_size: int, stride: int, padding: str) -> _AxisPlan:
    is_same = padding == "SAME"
    # The padding that `lax.conv_transpose` puts before the dilated input.
    low_padding = math.ceil((kernel_size + stride - 2) / 2) if is_same and stride < kernel_size else kernel_size - 1
    output_length = length * stride + (0 if is_same else max(kernel_size - stride, 0))
    offsets = np.arange(-(low_padding // stride), (kernel_size + stride - 2 - low_padding) // stride + 1)
    taps = stride * offsets[:, None] + low_padding - np.arange(stride)
    return _AxisPlan(
        tap_indices=np.where((taps >= 0) & (taps < kernel_size), taps, kernel_size),
        padding=(int(-offsets[0]), int(math.ceil(output_length / stride) - length + offsets[-1])),
        output_length=output_length,
    )


def apply_conv_transpose(layer: nn.ConvTranspose, stock_call: Callable[..., Array], inputs: Array) -> Array:
    """Return `layer(inputs)` for NHWC `inputs`, computed as a sub-pixel convolution.

    `stock_call` handles initialization, masks, dilation, explicit padding, and ranks other than 2-D.
    """
    is_supported = layer.padding in ("SAME", "VALID") and not layer.kernel_dilation and layer.mask is None
    if not is_supported or inputs.ndim != 4 or np.shape(layer.kernel_size) != (2,) or layer.is_initializing():
        return stock_call(inputs)
    params = layer.variables["params"]
    x, kernel, bias = layer.promote_dtype(inputs, params["kernel"], params.get("bias"), dtype=layer.dtype)
    assert x is not None and kernel is not None
    if layer.transpose_kernel:
        kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    y_stride, x_stride = np.broadcast_to(layer.strides or 1, 2).tolist()
    y_plan = _plan_axis(x.shape[1], kernel.shape[0], y_stride, str(layer.padding))
    x_plan = _plan_axis(x.shape[2], kernel.shape[1], x_stride, str(layer.padding))

    kernel = jnp.pad(kernel, ((0, 1), (0, 1), (0, 0), (0, 0)))
    kernel = kernel[y_plan.tap_indices][:, :, x_plan.tap_indices].transpose(0, 2, 4, 1, 3, 5)
    y = convolve_on_cpu(x, kernel.reshape(*kernel.shape[:3], -1), (1, 1), (y_plan.padding, x_plan.padding))

    batch_size, row_count, column_count, _ = y.shape
    y = y.reshape(batch_size, row_count, column_count, y_stride, x_stride, -1).swapaxes(2, 3)
    y = y.reshape(batch_size, row_count * y_stride, column_count * x_stride, -1)
    return y[:, : y_plan.output_length, : x_plan.output_length] + (0 if bias is None else bias[None, None, None])
