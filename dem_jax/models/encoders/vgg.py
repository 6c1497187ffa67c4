"""The layers that HED and MA-FCN share: the five stages of VGG-16, and the fusion of side outputs."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.models.layers import Conv, pad_to_multiple

STRIDE = 16
# Each stage's width, as a multiple of the first's, and the indices of its convolutions in torchvision.
_STAGES = (1, (0, 2)), (2, (5, 7)), (4, (10, 12, 14)), (8, (17, 19, 21)), (8, (24, 26, 28))


def apply_encoder(image: Float[Array, "b h w _"], width: int, dtype: Any, fast: bool) -> list[Array]:
    """Apply VGG-16 to `image`, padded to a multiple of `STRIDE`. Call it inside a compact module.

    Returns:
        The NHWC output of each stage, at strides 1, 2, 4, 8 and 16. The first has `width` channels.
    """
    x = pad_to_multiple(image, STRIDE)
    features: list[Array] = []
    for multiplier, layer_indices in _STAGES:
        x = ops.max_pool(x) if features else x
        for index in layer_indices:
            x = nn.relu(Conv(multiplier * width, fast=fast, dtype=dtype, name=f"features.{index}")(x))
        features.append(x)
    return features


def predict_side_outputs(
    image: Float[Array, "b h w _"], features: Sequence[Array], dtype: Any, fast: bool
) -> Float[Array, "_ b h w 1"]:
    """Predict logits at the size of `image` from each of `features`, which are ordered from fine to coarse.

    Returns:
        Array [len(features) + 1, B, H, W, 1], whose last entry is the learned fusion of the others.
    """
    side_logits = []
    for level, x in enumerate(features):
        logits = Conv(1, 1, kernel_init=nn.initializers.zeros, fast=fast, dtype=dtype, name=f"side_{level}")(x)
        side_logits.append(jax.image.resize(logits.astype(jnp.float32), (*features[0].shape[:3], 1), "bilinear"))
    fusion = Conv(1, 1, kernel_init=nn.initializers.constant(1 / len(side_logits)), fast=fast, name="fuse")
    fused = fusion(jnp.concatenate(side_logits, -1))

    return jnp.stack([*side_logits, fused])[:, :, : image.shape[1], : image.shape[2]]
