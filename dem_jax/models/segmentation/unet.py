"""The U-Net of Ronneberger et al. (2015), with padded convolutions and batch normalisation."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.models.layers import Conv, ConvNorm, UpConv, pad_to_multiple


class UNet(nn.Module):
    """Maps an image [B,H,W,bands] of any size to logits [B,H,W,outputs].

    Attributes:
        widths: Channels at each level, from the finest.
        outputs: Logits per pixel.
        axis_name: The mapped axis over which batch statistics are shared while training.
        fast: False uses stock Flax layers throughout.
        dtype: The layers' compute dtype. Weights and logits stay float32.
    """

    widths: tuple[int, ...] = (64, 128, 256, 512, 1024)
    outputs: int = 1
    axis_name: str | None = None
    fast: bool = True
    dtype: Any = jnp.float32

    @property
    def stride(self) -> int:
        """The total downsampling factor. Tiles agree exactly if their origins are multiples of it."""
        return 2 ** (len(self.widths) - 1)

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in pixels."""
        return 7 * self.stride - 5

    @nn.compact
    def __call__(self, image: Float[Array, "b h w _"], train: bool = False) -> Float[Array, "b h w _"]:
        conv: Any = functools.partial(ConvNorm, train=train, axis_name=self.axis_name, dtype=self.dtype, fast=self.fast)
        x = pad_to_multiple(image, self.stride)
        skips = []
        for level, width in enumerate(self.widths):
            x = ops.max_pool(x) if level else x
            x = nn.relu(conv(width, name=f"down_{level}_a")(x))
            x = nn.relu(conv(width, name=f"down_{level}_b")(x))
            skips.append(x)
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            x = UpConv(width, self.dtype, self.fast, name=f"up_{level}")(x)
            x = nn.relu(conv(width, name=f"up_{level}_a")(skips[level], x))
            x = nn.relu(conv(width, name=f"up_{level}_b")(x))
        logits = Conv(self.outputs, 1, fast=self.fast, dtype=self.dtype, name="head")(x)
        return logits[:, : image.shape[1], : image.shape[2]].astype(jnp.float32)


NETWORK = UNet
