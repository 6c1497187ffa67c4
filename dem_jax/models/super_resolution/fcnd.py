"""FCND, after Argudo et al. (2018): a fully convolutional network that corrects an upsampled DEM.

The authors' layer specification was unavailable, so the layers are this project's design.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax.models.layers import Conv, ConvPReLU


class FCND(nn.Module):
    """Maps heights that are already upsampled, [B,H,W,1], to corrected ones.

    Attributes:
        features: Channels of the hidden layers.
        layers: The 3×3 convolutions between the first and the last.
    """

    features: int = 64
    layers: int = 8
    fast: bool = True
    dtype: Any = jnp.float32

    scale: ClassVar[int] = 1

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in pixels."""
        return self.layers + 2

    @nn.nowrap
    def _correct_heights(self, heights: Array, *guide_features: Array) -> Array:
        """Add the predicted residual to `heights`. `guide_features` are concatenated after the first layer."""
        with jax.default_matmul_precision("float32"):  # bfloat16 and TF32 would round the heights
            height_features = ConvPReLU(self.features, 3, fast=self.fast, name="extract")(heights)
        inputs = [height_features, *guide_features]
        for index in range(self.layers):
            inputs = [ConvPReLU(self.features, 3, self.dtype, self.fast, name=f"layer_{index}")(*inputs)]
        head = Conv(1, kernel_init=nn.initializers.zeros, fast=self.fast, dtype=self.dtype, name="residual")
        return heights + head(*inputs).astype(jnp.float32)

    @nn.compact
    def __call__(self, heights: Float[Array, "b h w 1"]) -> Float[Array, "b h w 1"]:
        return self._correct_heights(heights)


NETWORK = FCND
