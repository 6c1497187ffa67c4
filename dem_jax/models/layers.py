"""Layers that the built-in networks share. `fast=False` selects stock Flax layers with the same parameters."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.ops.batch_norm import apply_batch_norm
from dem_jax.ops.convolution import convolve_with_xla

kaiming_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")

# The `checkpoint_name` of every convolution's output, for rematerialization policies.
CONVOLUTION_OUTPUT = "convolution"


class Conv(nn.Module):
    """A square `nn.Conv` with zero padding, applied to the concatenation of its inputs."""

    features: int
    size: int = 3
    use_bias: bool = True
    kernel_init: Callable[..., Any] = kaiming_normal
    fast: bool = True
    dtype: Any = jnp.float32
    stride: int = 1

    @nn.compact
    def __call__(self, *inputs: Float[Array, "b h w _"]) -> Float[Array, "b _ _ _"]:
        convolve = ops.convolve if self.fast and not self.is_initializing() else convolve_with_xla

        def convolve_inputs(_: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
            return convolve([x.astype(kernel.dtype) for x in inputs], kernel, self.stride)

        layer = nn.Conv(
            self.features,
            (self.size, self.size),
            use_bias=self.use_bias,
            kernel_init=self.kernel_init,
            dtype=self.dtype,
            conv_general_dilated=convolve_inputs,
        )
        nn.share_scope(self, layer)
        return checkpoint_name(layer(jnp.concatenate(inputs, -1)), CONVOLUTION_OUTPUT)


class ConvPReLU(nn.Module):
    """A convolution, then a PReLU with one slope that is initialized to 0.2."""

    features: int
    size: int
    dtype: Any = jnp.float32
    fast: bool = True

    @nn.compact
    def __call__(self, *inputs: Float[Array, "b h w _"]) -> Float[Array, "b h w _"]:
        slope = self.param("slope", nn.initializers.constant(0.2), ())
        y = Conv(self.features, self.size, fast=self.fast, dtype=self.dtype, name="conv")(*inputs)
        return jnp.where(y > 0, y, slope.astype(y.dtype) * y)


class _FusedBatchNorm(nn.BatchNorm):
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        if ops.get_kernels() == "stock":
            return super().__call__(x)
        return apply_batch_norm(self, super().__call__, x)


class ConvNorm(nn.Module):
    """A convolution, then batch normalization."""

    features: int
    size: int = 3
    stride: int = 1
    train: bool = False
    axis_name: str | None = None
    dtype: Any = jnp.float32
    fast: bool = True

    @nn.compact
    def __call__(self, *inputs: Float[Array, "b h w _"]) -> Float[Array, "b _ _ _"]:
        conv = Conv(self.features, self.size, False, fast=self.fast, dtype=self.dtype, stride=self.stride, name="conv")
        norm_class = _FusedBatchNorm if self.fast else nn.BatchNorm
        norm = norm_class(not self.train, momentum=0.9, axis_name=self.axis_name, dtype=self.dtype, name="norm")
        return norm(conv(*inputs))


class UpConv(nn.Module):
    """A 2×2 transposed convolution of stride 2, computed as a 1×1 convolution and `depth_to_space`."""

    features: int
    dtype: Any = jnp.float32
    fast: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "b h w _"]) -> Float[Array, "b 2*h 2*w _"]:
        y = Conv(4 * self.features, 1, use_bias=False, fast=self.fast, dtype=self.dtype, name="conv")(x)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return depth_to_space(y, 2) + bias.astype(y.dtype)[None, None, None]


def depth_to_space(x: Float[Array, "b h w _"], scale: int) -> Float[Array, "b _ _ _"]:
    """Rearrange [B, H, W, scale * scale * C] to [B, H * scale, W * scale, C]."""
    batch_size, height, width, _ = x.shape
    x = x.reshape(batch_size, height, width, scale, scale, -1).swapaxes(2, 3)
    return x.reshape(batch_size, height * scale, width * scale, -1)


def pad_to_multiple(x: Float[Array, "b h w c"], multiple: int) -> Float[Array, "b _ _ c"]:
    """Pad the bottom and the right of `x` with zeros, until its height and width are multiples of `multiple`."""
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % multiple), (0, -x.shape[2] % multiple), (0, 0)))


def crop_margin(x: Array, margin: int) -> Array:
    """Remove the outermost `margin` pixels of `x` [B, H, W, ...]."""
    return x[:, margin : x.shape[1] - margin, margin : x.shape[2] - margin]
