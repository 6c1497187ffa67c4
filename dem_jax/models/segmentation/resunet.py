"""A U-Net whose encoder is the first three stages of ResNet-18, so that it can start from ImageNet."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.models.layers import Conv, ConvNorm, UpConv, depth_to_space, pad_to_multiple


class ResUNet(nn.Module):
    """Maps an image [B,H,W,bands] to logits [B,H,W,outputs]. The encoder's layers have torchvision's names.

    Attributes:
        widths: Channels of the decoder's levels, from the finest. With three instead of four, it ends at half
            the resolution, and the last layer predicts 2×2 pixels at once.
        outputs: Logits per pixel.
    """

    widths: tuple[int, int, int, int] | tuple[int, int, int] = (16, 32, 64, 128)
    outputs: int = 1
    axis_name: str | None = None
    fast: bool = True
    dtype: Any = jnp.float32

    stride: ClassVar[int] = 16
    radius: ClassVar[int] = 136

    @nn.compact
    def __call__(self, image: Float[Array, "b h w _"], train: bool = False) -> Float[Array, "b h w _"]:
        conv: Any = functools.partial(ConvNorm, train=train, axis_name=self.axis_name, dtype=self.dtype, fast=self.fast)
        skips = [pad_to_multiple(image, self.stride)]
        skips.append(nn.relu(conv(64, 7, 2, name="conv1")(skips[0])))
        x = ops.overlapping_max_pool(skips[1])
        for stage, width in enumerate((64, 128, 256), 1):
            for block in range(2):
                name = f"layer{stage}.{block}"
                stride = 2 if x.shape[-1] != width else 1
                y = nn.relu(conv(width, 3, stride, name=f"{name}.conv1")(x))
                x = conv(width, 1, 2, name=f"{name}.downsample.0")(x) if stride == 2 else x
                x = nn.relu(x + conv(width, name=f"{name}.conv2")(y))
            skips.append(x)
        finest_level = 4 - len(self.widths)
        for level, width in reversed(list(enumerate(self.widths, finest_level))):
            x = UpConv(width, self.dtype, self.fast, name=f"up_{level}")(x)
            x = nn.relu(conv(width, name=f"merge_{level}")(skips[level], x))
        logits = Conv(self.outputs * 4**finest_level, 1, fast=self.fast, dtype=self.dtype, name="head")(x)
        logits = depth_to_space(logits, 2**finest_level)
        return logits[:, : image.shape[1], : image.shape[2]].astype(jnp.float32)


NETWORK = ResUNet
