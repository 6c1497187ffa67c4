"""An ensemble of a `resunet` and a small U-Net on the frozen features of DINOv2."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.models import pretrained
from dem_jax.models.adapter import Variables
from dem_jax.models.encoders.dinov2 import EMBEDDING_WIDTH, PATCH_SIZE, DINOv2
from dem_jax.models.layers import Conv, ConvNorm, UpConv, depth_to_space, pad_to_multiple
from dem_jax.models.segmentation.resunet import ResUNet

_CELL = 8  # pixels, which are enlarged to one of DINOv2's patches
_VIEW = 128  # pixels. DINOv2 encodes each square of this size separately, so its cost is linear in the area.


def _extract_features(weights: Variables, rgb: Float[Array, "b h w 3"], dtype: Any = jnp.float32) -> Array:
    """Return DINOv2's features for each cell of `_CELL` pixels: [B, H / _CELL, W / _CELL, C]."""
    batch_size, height, width, _ = rgb.shape
    rgb = jnp.pad(rgb, ((0, 0), (0, -height % _VIEW), (0, -width % _VIEW), (0, 0)), "reflect")
    row_count = rgb.shape[1] // _VIEW
    column_count = rgb.shape[2] // _VIEW
    cell_count = _VIEW // _CELL
    views = rgb.reshape(batch_size, row_count, _VIEW, column_count, _VIEW, 3).swapaxes(2, 3)

    def encode_view(view: Array) -> Array:
        view = jax.image.resize(view, (1, cell_count * PATCH_SIZE, cell_count * PATCH_SIZE, 3), "cubic")
        return jnp.asarray(DINOv2(dtype=dtype).apply(weights, view))

    features = ops.map_batch(encode_view, views.reshape(-1, 1, _VIEW, _VIEW, 3))
    features = features.reshape(batch_size, row_count, column_count, cell_count, cell_count, -1).swapaxes(2, 3)
    features = features.reshape(batch_size, row_count * cell_count, column_count * cell_count, -1)
    return features[:, : height // _CELL, : width // _CELL]


class _Head(nn.Module):
    """A decoder of DINOv2's features. A thin encoder of all the input bands supplies its skip connections."""

    outputs: int
    axis_name: str | None
    dtype: Any
    fast: bool

    @nn.compact
    def __call__(self, image: Array, features: Array, train: bool) -> Float[Array, "b _ _ _"]:
        conv: Any = functools.partial(ConvNorm, train=train, axis_name=self.axis_name, dtype=self.dtype, fast=self.fast)
        half = nn.relu(conv(24, 3, 2, name="stem_1")(image))
        quarter = nn.relu(conv(48, name="stem_2")(ops.max_pool(half)))
        features = nn.Dropout(0.15, broadcast_dims=(1, 2), deterministic=not train)(features)
        x = nn.relu(conv(128, 1, name="project")(features))
        x = nn.relu(conv(128, name="merge_3")(ops.max_pool(quarter), x))
        for level, width, skip in (2, 64, quarter), (1, 24, half):
            x = UpConv(width, self.dtype, self.fast, name=f"up_{level}")(x)
            x = nn.relu(conv(width, name=f"merge_{level}")(skip, x))
        logits = Conv(4 * self.outputs, 1, fast=self.fast, dtype=self.dtype, name="head")(x)
        return depth_to_space(logits, 2).astype(jnp.float32)


class DinoUNet(nn.Module):
    """Maps an image [B,H,W,bands], colour first, to logits [3,B,H,W,outputs]: of each U-Net, and then their mean.

    Its variables exclude DINOv2's weights, which are loaded on first use unless `apply` receives `frozen()`.

    Attributes:
        widths: Those of the `resunet`, whose layers keep their names.
        outputs: Logits per pixel.
    """

    widths: tuple[int, int, int, int] | tuple[int, int, int] = (32, 64, 128)
    outputs: int = 1
    axis_name: str | None = None
    fast: bool = True
    dtype: Any = jnp.float32

    stride: ClassVar[int] = ResUNet.stride  # though tiles agree exactly only where DINOv2's views do
    radius: ClassVar[int] = _VIEW + 4 * _CELL

    @staticmethod
    def frozen() -> Variables:
        """Return DINOv2's weights as a collection for `apply`, which keeps 88 MB of constants out of the program."""
        return {"backbone": pretrained.load_dinov2_variables()}

    @nn.compact
    def __call__(self, image: Float[Array, "b h w _"], train: bool = False) -> Float[Array, "3 b h w _"]:
        padded = pad_to_multiple(image, _CELL)
        if self.is_initializing():
            features = jnp.zeros((*padded[:, ::_CELL, ::_CELL].shape[:3], len(DINOv2.layers) * EMBEDDING_WIDTH))
        else:
            weights = dict(self.variables.get("backbone", {})) or pretrained.load_dinov2_variables()
            features = _extract_features(weights, padded[..., :3], self.dtype)
        head = _Head(self.outputs, self.axis_name, self.dtype, self.fast, name="dino")(padded, features, train)
        resunet = ResUNet(self.widths, self.outputs, self.axis_name, self.fast, self.dtype)
        nn.share_scope(self, resunet)
        branch_logits = jnp.stack([head[:, : image.shape[1], : image.shape[2]], resunet(image, train)])
        return jnp.concatenate([branch_logits, branch_logits.mean(0, keepdims=True)])


NETWORK = DinoUNet
