"""FCN, after Argudo et al. (2018): FCND with a branch for an orthophoto. The layers are this project's design."""

import flax.linen as nn
from jaxtyping import Array, Float

from dem_jax.models.layers import ConvPReLU
from dem_jax.models.super_resolution.fcnd import FCND


class FCN(FCND):
    """Maps upsampled heights [B,H,W,1], and an RGB `guide` [B,H,W,3] in [0, 1], to corrected heights.

    Attributes:
        guide_layers: The 3×3 convolutions of the guide's branch.
    """

    guide_layers: int = 3

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in pixels."""
        return self.guide_layers + self.layers + 1

    @nn.compact
    def __call__(self, heights: Float[Array, "b h w 1"], guide: Float[Array, "b h w 3"]) -> Float[Array, "b h w 1"]:  # type: ignore[override]
        guide_features = 4 * (guide - 0.5)
        for index in range(self.guide_layers):
            guide_features = ConvPReLU(self.features, 3, self.dtype, self.fast, name=f"guide_{index}")(guide_features)
        return self._correct_heights(heights, guide_features)


NETWORK = FCN
