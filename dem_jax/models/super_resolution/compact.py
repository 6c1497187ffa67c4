"""The compact terrain network, which runs on the coarse grid and predicts the sub-pixels of each cell."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dem_jax.models.layers import Conv, crop_margin, depth_to_space
from dem_jax.models.super_resolution.feedback import FeedbackLoop
from dem_jax.models.super_resolution.terrain_features import (
    FEATURE_RADIUS,
    TerrainFeatures,
    compute_spectrum,
    compute_terrain_features,
)

_ZEROS = nn.initializers.zeros
_MAX_EMBEDDING_RMS = 0.6  # On real terrain, the RMS of the degradation embedding stays below 0.5.


class Compact(nn.Module):
    """Maps coarse heights [B,H,W,1] to fine ones [1,B,H*scale,W*scale,outputs]. NaN marks voids in both.

    Adding a constant to the input adds it to the output, and a plane is reproduced exactly. A degradation embedding,
    which estimates how the DEM was sampled, modulates the features.

    Attributes:
        features: Channels of the body.
        units: 3×3 convolutions in the body; for the feedback body, in each of its steps.
        body: A stack of residual blocks, or DSRFB's feedback block.
        steps: Time steps of the feedback body.
        context: Radius, in cells, of the spectrum from which the degradation embedding is computed.
        scale: Sub-pixels along each side of a cell.
        judges: Hidden channels of the degradation encoder.
        steered: The embedding also scales every second residual block, and hard swish replaces ReLU.
        told: Whether the embedding is conditioned on the `sampling` argument.
        outputs: With 2, a second channel holds the standard deviation of the height error.
        fast: False uses stock `nn.Conv` throughout.
        dtype: The layers' compute dtype. Weights and heights stay float32.
    """

    features: int = 40
    units: int = 8
    body: Literal["residual", "feedback"] = "residual"
    steps: int = 2
    context: int = 14
    scale: int = 4
    judges: int = 32
    steered: bool = False
    told: bool = False
    outputs: Literal[1, 2] = 1
    fast: bool = True
    dtype: Any = jnp.float32

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in input cells."""
        return FEATURE_RADIUS + self.context + self.units * (self.steps if self.body == "feedback" else 1)

    @nn.nowrap
    def _create_conv(self, name: str, features: int, size: int = 1, **options: Any) -> Conv:
        return Conv(features, size, fast=self.fast, dtype=self.dtype, name=name, **options)

    @nn.nowrap
    def _apply_activation(self, x: Array) -> Array:
        return nn.hard_swish(x) if self.steered else nn.relu(x)

    @nn.nowrap
    def _compute_gain(self, name: str, embedding: Array) -> Array:
        return 1 + self._create_conv(name, self.features, kernel_init=_ZEROS)(embedding)

    @nn.nowrap
    def _embed_degradation(self, spectrum: Array, sampling: Array | None) -> Array:
        """Return an embedding [B, H, W, 16] of the DEM's sampling method and noise, which controls the sharpening."""
        hidden = self._create_conv("judge", self.judges)(spectrum)
        if self.told:
            table = nn.Embed(4, self.judges, self.dtype, embedding_init=nn.initializers.normal(0.5), name="told")
            hidden += table(jnp.zeros(len(spectrum), int) if sampling is None else sampling)[:, None, None]
        hidden = self._apply_activation(hidden)
        embedding = self._apply_activation(self._create_conv("verdict", 16)(hidden))
        if self.steered:
            # Clip the RMS, so that an out-of-distribution input, such as a checkerboard, cannot cause large gains.
            mean_square = jnp.square(embedding / _MAX_EMBEDDING_RMS).mean(-1, keepdims=True)
            embedding *= jax.lax.rsqrt(jnp.maximum(1, mean_square))
        return embedding

    @nn.nowrap
    def _apply_body(self, x: Array, embedding: Array, valid: Array) -> Array:
        """Apply the 3×3 convolutions. Masking by `valid` makes nodata equivalent to a training crop's zero padding."""
        if self.body == "feedback":
            loop = FeedbackLoop(self.units, self.steps, dtype=self.dtype, fast=self.fast, name="feedback")
            return loop(x * valid)[-1]
        residual_init = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
        for index in range(self.units // 2):
            y = self._create_conv(f"first_{index}", self.features, 3)(self._apply_activation(x) * valid)
            y = self._apply_activation(y)
            y *= self._compute_gain(f"gain_{index}", embedding) if self.steered and index % 2 else 1
            x += self._create_conv(f"second_{index}", self.features, 3, kernel_init=residual_init)(y * valid)
        return x

    @nn.nowrap
    def _predict_standard_deviation(
        self, x: Array, embedding: Array, residual: Array, terrain: TerrainFeatures, spectrum: Array
    ) -> Array:
        """Predict the standard deviation of the height error for each sub-pixel.

        The learned inputs pass through `stop_gradient`, so the uncertainty loss does not update the height layers.

        Returns:
            Array [B, H, W, scale**2], in the unit of the input heights.
        """
        log_amplitude = jnp.log(terrain.amplitude / terrain.roughness + 0.01).astype(self.dtype)
        inputs = jax.lax.stop_gradient([x, embedding, log_amplitude, jnp.log(residual**2 + 0.01) / 4])
        hidden = nn.relu(self._create_conv("doubt", 32)(*inputs))
        log_factors = self._create_conv("deviation", self.scale**2 + 1, kernel_init=_ZEROS)(hidden)
        factors = jnp.exp(log_factors.astype(jnp.float32).clip(-8, 8) - 1)
        # A flat area of integer heights has no roughness, so the quantization error is a separate term.
        quantization_variance = spectrum[..., -2:-1] * factors[..., -1:] ** 2
        return jnp.sqrt((terrain.roughness * factors[..., :-1]) ** 2 + quantization_variance)

    @nn.compact
    def __call__(
        self,
        heights: Float[Array, "b h w 1"],
        trim: bool = False,
        sampling: Array | None = None,
        heights_only: bool = False,
    ) -> Float[Array, "1 b _ _ _"]:
        """Predict the fine heights.

        Args:
            heights: Coarse heights, with NaN in voids.
            trim: Crop `FEATURE_RADIUS + context` cells from each side. In a tile's halo, only the features read them.
            sampling: The integer code of each image's sampling method, [B]. The default is 0, for unknown.
            heights_only: Omit the standard deviation.
        """
        scale = self.scale
        margin = FEATURE_RADIUS + self.context if trim else 0
        terrain = compute_terrain_features(heights)
        spectrum = compute_spectrum(terrain, self.context, margin)
        heights, terrain = jax.tree.map(lambda x: crop_margin(x, margin), (heights, terrain))

        embedding = self._embed_degradation(spectrum, sampling)
        skip = self._create_conv("embed", self.features)(terrain.features)
        x = skip * self._compute_gain("gain_in", embedding)
        x += self._create_conv("shift", self.features, kernel_init=_ZEROS)(embedding)
        x = self._apply_body(x, embedding, terrain.valid.astype(self.dtype))
        head = self._create_conv("head", scale**2, kernel_init=_ZEROS)
        residual = head((x + skip) * self._compute_gain("gain_out", embedding))

        # The offset of each sub-pixel's centre from the cell's centre, in cells.
        dy, dx = (np.mgrid[:scale, :scale].reshape(2, 1, 1, 1, -1).astype(np.float32) + 0.5) / scale - 0.5
        plane = terrain.slope[..., :1] * dy + terrain.slope[..., 1:] * dx
        channels = [heights + (plane + terrain.amplitude * residual.astype(jnp.float32))]
        if self.outputs == 2 and not heights_only:
            deviation = self._predict_standard_deviation(x, embedding, residual, terrain, spectrum)
            channels.append(deviation + 0 * heights)  # propagates NaN into voids
        return jnp.concatenate([depth_to_space(channel, scale) for channel in channels], -1)[None]


NETWORK = Compact
