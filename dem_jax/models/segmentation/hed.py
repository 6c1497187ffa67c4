"""Holistically-nested edge detection (Xie and Tu 2015)."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax.models.encoders import vgg


class HED(nn.Module):
    """Maps an image to the logits of an edge: from each of VGG-16's five stages, and then their fusion.

    Attributes:
        width: Channels of the first stage. Pretrained weights need 64.
    """

    width: int = 64
    fast: bool = True
    dtype: Any = jnp.float32

    stride: ClassVar[int] = vgg.STRIDE
    radius: ClassVar[int] = 114

    @nn.compact
    def __call__(self, image: Float[Array, "b h w _"]) -> Float[Array, "6 b h w 1"]:
        features = vgg.apply_encoder(image, self.width, self.dtype, self.fast)
        return vgg.predict_side_outputs(image, features, self.dtype, self.fast)


NETWORK = HED
