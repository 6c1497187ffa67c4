"""The residual units of DSRFB's feedback block, with a gradient that is arranged for an accelerator.

`models.super_resolution.feedback.FeedbackBlock` is the definition. There, unit i reads the concatenation of the levels
L(i-1), L(i-3), ... through a 1×1 convolution, here called a compression. The block is bound by memory traffic, and
this version removes two sources of it:

- The levels of one parity are written once into one [pixels, channels] matrix, of which each compression reads a slice.
- A level's gradient is one product of the stacked gradients of its compressions. Autodiff would write a slice for each
  compression and add them. The gradients of all the 1×1 kernels of one parity are one product too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dem_jax.ops.convolution import convolve_with_xla

type Params = dict[str, Any]


class _ChannelStack:
    """Feature maps of one shape, side by side in a [pixels, channels] matrix that is updated in place."""

    def __init__(self, like: Array, capacity: int) -> None:
        self._width = like.shape[-1]
        self._count = 0
        self._matrix = lax.empty((like.size // self._width, capacity * self._width), like.dtype)

    def append(self, x: Array) -> None:
        update = x.reshape(-1, self._width)
        matrix = lax.dynamic_update_slice_in_dim(self._matrix, update, self._count * self._width, 1)
        self._matrix = lax.optimization_barrier(matrix)  # prevents XLA from rewriting the update as a concatenation
        self._count += 1

    def read(self, start: int = 0) -> Array:
        """Return the columns of the feature maps from index `start`."""
        # XLA fuses a dynamic slice into a matrix product, but copies a static one. The multiplication follows the
        # barrier, so that XLA knows the offset's alignment.
        offset = lax.optimization_barrier(start) * self._width
        shape = (len(self._matrix), (self._count - start) * self._width)
        return lax.dynamic_slice(self._matrix, (0, offset), shape, allow_negative_indices=False)


class _Compression(NamedTuple):
    """A 1×1 layer, and the indices of the levels that it reads, in the order of its kernel's input channels."""

    name: str
    levels: range


def _get_compression(index: int, unit_count: int) -> _Compression:
    """Return the compression before unit `index`, or for `unit_count + 1` that of the block's output."""
    if index > unit_count:
        return _Compression("compress_out", range(2, unit_count + 1, 2))
    return _Compression(f"compress_{index}", range(index - 1, -1, -2))


def _count_units(params: Params) -> int:
    return sum(name.startswith("unit_") for name in params)


def _get_kernel_blocks(params: Params, compression: _Compression, dtype: Any) -> Array:
    """Return the kernel as [level, input, output], in ascending order of level."""
    kernel = params[compression.name]["conv"]["kernel"].astype(dtype)
    blocks = kernel.reshape(-1, kernel.shape[-1], kernel.shape[-1])
    return blocks if compression.levels.step > 0 else blocks[::-1]


def _add_bias(layer: Params, x: Array) -> Array:
    return x + lax.expand_dims(layer["conv"]["bias"].astype(x.dtype), range(x.ndim - 1))


def _apply_slope(layer: Params, pre_activation: Array, x: Array) -> Array:
    """Scale `x` where `pre_activation` is not positive: PReLU for `x = pre_activation`, and its VJP for a cotangent."""
    return jnp.where(pre_activation > 0, x, layer["slope"].astype(x.dtype) * x)


def _backpropagate_prelu(layer: Params, pre_activation: Array, cotangent: Array) -> tuple[Array, Params]:
    """Return the gradient of `pre_activation`, and those of the layer's bias and slope."""
    gradient = _apply_slope(layer, pre_activation, cotangent)
    slope_terms = jnp.minimum(pre_activation, 0).astype(jnp.float32) * cotangent
    # Both reductions keep the channel axis, so that XLA fuses them into one kernel.
    bias_gradient = gradient.sum((0, 1, 2), dtype=jnp.float32)
    slope_gradient = lax.optimization_barrier(slope_terms.sum((0, 1, 2))).sum()
    return gradient, {"conv": {"bias": bias_gradient}, "slope": slope_gradient}


class _Residuals(NamedTuple):
    """What the backward pass reads. The dicts are keyed by the index of the unit."""

    params: Params
    levels: list[Array]  # the even and the odd levels, as [pixels, channels]
    compression_outputs: dict[int, Array]  # before PReLU
    unit_inputs: dict[int, Array]
    unit_outputs: dict[int, Array]  # before the bias and PReLU


def _run_forward(params: Params, level_0: Array) -> tuple[Array, _Residuals]:
    unit_count = _count_units(params)
    dtype = level_0.dtype
    levels = [_ChannelStack(level_0, unit_count // 2 + 1), _ChannelStack(level_0, unit_count // 2)]
    compression_outputs = {}
    unit_inputs = {}
    unit_outputs = {}

    def apply_compression(index: int) -> Array:
        compression = _get_compression(index, unit_count)
        layer = params[compression.name]
        kernel = _get_kernel_blocks(params, compression, dtype).reshape(-1, level_0.shape[-1])
        product = levels[(index - 1) % 2].read(min(compression.levels) // 2) @ kernel
        compression_outputs[index] = _add_bias(layer, product).reshape(level_0.shape)
        return _apply_slope(layer, compression_outputs[index], compression_outputs[index])

    level = level_0
    levels[0].append(level)
    for index in range(1, unit_count + 1):
        layer = params[f"unit_{index}"]
        unit_inputs[index] = apply_compression(index) if index > 2 else level
        unit_outputs[index] = convolve_with_xla([unit_inputs[index]], layer["conv"]["kernel"].astype(dtype))
        pre_activation = _add_bias(layer, unit_outputs[index])
        level = _apply_slope(layer, pre_activation, pre_activation)
        levels[index % 2].append(level)
    output = apply_compression(unit_count + 1)
    stacked_levels = [stack.read() for stack in levels]
    return output, _Residuals(params, stacked_levels, compression_outputs, unit_inputs, unit_outputs)


def _run_backward(residuals: _Residuals, cotangent: Array) -> tuple[Params, Array]:
    params = residuals.params
    unit_count = _count_units(params)
    dtype = cotangent.dtype
    width = cotangent.shape[-1]
    # For each parity of level: the compressions that read it, last first, and the gradients of their outputs.
    compressions: list[list[_Compression]] = [[], []]
    stacks = [_ChannelStack(cotangent, unit_count // 2), _ChannelStack(cotangent, unit_count // 2 - 1)]
    direct_gradients: dict[int, Array] = {}  # of L0 and L1, which units 1 and 2 read with no compression
    gradients = {}

    def backpropagate_compression(index: int, cotangent: Array) -> None:
        compression = _get_compression(index, unit_count)
        pre_activation = residuals.compression_outputs[index]
        gradient, gradients[compression.name] = _backpropagate_prelu(
            params[compression.name], pre_activation, cotangent
        )
        stacks[(index - 1) % 2].append(gradient)
        compressions[(index - 1) % 2].append(compression)

    def gather_level_gradient(level: int) -> Array:
        readers = [compression for compression in compressions[level % 2] if level in compression.levels]
        if not readers:
            return direct_gradients[level]
        blocks = [_get_kernel_blocks(params, reader, dtype)[sorted(reader.levels).index(level)].T for reader in readers]
        stacked = stacks[level % 2].read(compressions[level % 2].index(readers[0]))
        gradient = (stacked @ jnp.concatenate(blocks)).reshape(cotangent.shape)
        return gradient + direct_gradients[level] if level in direct_gradients else gradient

    backpropagate_compression(unit_count + 1, cotangent)
    for index in range(unit_count, 0, -1):
        name = f"unit_{index}"
        pre_activation = _add_bias(params[name], residuals.unit_outputs[index])
        gradient, gradients[name] = _backpropagate_prelu(params[name], pre_activation, gather_level_gradient(index))
        kernel = params[name]["conv"]["kernel"].astype(dtype)
        _, backpropagate = jax.vjp(convolve_with_xla, [residuals.unit_inputs[index]], kernel)
        (input_gradient,), gradients[name]["conv"]["kernel"] = backpropagate(gradient)
        if index > 2:
            backpropagate_compression(index, input_gradient)
        else:
            direct_gradients[index - 1] = input_gradient
    level_0_gradient = gather_level_gradient(0)

    for levels, stack, readers in zip(residuals.levels, stacks, compressions, strict=True):
        if not readers:
            continue
        products = jnp.einsum("pi,po->io", levels, stack.read(), preferred_element_type=jnp.float32)
        products = products.reshape(-1, width, len(readers), width)
        for column, reader in enumerate(readers):
            blocks = products[min(reader.levels) // 2 : max(reader.levels) // 2 + 1, :, column]
            blocks = blocks if reader.levels.step > 0 else blocks[::-1]
            gradients[reader.name]["conv"]["kernel"] = blocks.reshape(1, 1, -1, width)
    return jax.tree.map(lambda gradient, param: gradient.astype(param.dtype), gradients, params), level_0_gradient


@jax.custom_vjp
def apply_feedback_units(params: Params, level_0: Array) -> Array:
    """Compute F_out from L0. Only reverse-mode derivatives are defined.

    Args:
        params: The parameters of a `FeedbackBlock`, without `compress_in`.
        level_0: Array [B, H, W, m], whose dtype is that of the computation.

    Returns:
        Array [B, H, W, m].
    """
    return _run_forward(params, level_0)[0]


apply_feedback_units.defvjp(_run_forward, _run_backward)
