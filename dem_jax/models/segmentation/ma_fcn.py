"""MA-FCN, the multi-scale aggregation network of Wei, Ji and Lu (2020). The decoder is this project's design."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax.models.encoders import vgg
from dem_jax.models.layers import ConvNorm, UpConv


class MAFCN(nn.Module):
    """Maps an image to logits: from each of four scales of a decoder over VGG-16, and then their fusion.

    Attributes:
        width: Channels of the encoder's first stage. Pretrained weights need 64.
    """

    width: int = 64
    axis_name: str | None = None
    fast: bool = True
    dtype: Any = jnp.float32

    stride: ClassVar[int] = vgg.STRIDE
    radius: ClassVar[int] = 128

    @nn.compact
    def __call__(self, image: Float[Array, "b h w _"], train: bool = False) -> Float[Array, "5 b h w 1"]:
        conv: Any = functools.partial(ConvNorm, train=train, axis_name=self.axis_name, dtype=self.dtype, fast=self.fast)
        *skips, x = vgg.apply_encoder(image, self.width, self.dtype, self.fast)
        scales: list[Array] = []
        for level, skip in reversed(list(enumerate(skips))):
            width = max(skip.shape[-1] // 2, 1)
            x = UpConv(width, self.dtype, self.fast, name=f"up_{level}")(x)
            x = nn.relu(conv(width, name=f"merge_{level}")(skip, x))
            scales.insert(0, x)
        return vgg.predict_side_outputs(image, scales, self.dtype, self.fast)


NETWORK = MAFCN
