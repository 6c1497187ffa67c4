"""DINOv2 (Oquab et al. 2023), a vision transformer, with the layers' names of `facebook/dinov2-small`."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float

PATCH_SIZE = 14
EMBEDDING_WIDTH = 384
_HEAD_COUNT = 6
_GRID_SIZE = 37  # patches along each side of the published position embeddings


def _compute_resampling_weights(count: int) -> np.ndarray:
    """Return the matrix [count, 37] that resamples position embeddings with PyTorch's cubic kernel (a = -0.75)."""
    positions = (np.arange(count) + 0.5) * _GRID_SIZE / count - 0.5
    taps = np.floor(positions).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - positions[:, None])
    kernel = np.where(d < 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,ntp->np", kernel, np.eye(_GRID_SIZE)[taps.clip(0, _GRID_SIZE - 1)]).astype(np.float32)


class _Block(nn.Module):
    """A transformer block. The residual stream stays float32, and the products are computed in `dtype`."""

    dtype: Any

    @nn.compact
    def __call__(self, x: Float[Array, "b n c"]) -> Float[Array, "b n c"]:
        def apply_dense(name: str, y: Array, width: int = EMBEDDING_WIDTH) -> Array:
            return nn.Dense(width, dtype=self.dtype, name=name)(y)

        def apply_layer_scale(name: str, y: Array) -> Array:
            return y * self.param(name, nn.initializers.ones, (EMBEDDING_WIDTH,))[None, None]

        y = nn.LayerNorm(1e-6, name="norm1")(x)
        query, key, value = (
            apply_dense(f"attention.attention.{name}", y).reshape(*x.shape[:2], _HEAD_COUNT, -1)
            for name in ("query", "key", "value")
        )
        y = nn.dot_product_attention(query, key, value, force_fp32_for_softmax=True).reshape(x.shape)
        x = x + apply_layer_scale("layer_scale1", apply_dense("attention.output.dense", y))
        y = apply_dense("mlp.fc1", nn.LayerNorm(1e-6, name="norm2")(x), 4 * EMBEDDING_WIDTH)
        y = apply_dense("mlp.fc2", nn.gelu(y, approximate=False))
        return x + apply_layer_scale("layer_scale2", y)


class DINOv2(nn.Module):
    """Maps a normalized image to the features of its 14×14 patches after each of the blocks `layers`, concatenated."""

    layers: tuple[int, ...] = (5, 9, 12)
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"]) -> Float[Array, "b _ _ _"]:
        x = nn.Conv(
            EMBEDDING_WIDTH, (PATCH_SIZE, PATCH_SIZE), PATCH_SIZE, "VALID", dtype=self.dtype, name="projection"
        )(image)
        batch_size, row_count, column_count, _ = x.shape
        embeddings = self.param("position_embeddings", nn.initializers.zeros, (1, 1 + _GRID_SIZE**2, EMBEDDING_WIDTH))
        grid = embeddings[0, 1:].reshape(_GRID_SIZE, _GRID_SIZE, EMBEDDING_WIDTH)
        weights = _compute_resampling_weights(row_count), _compute_resampling_weights(column_count)
        x += jnp.einsum("yi,xj,ijc->yxc", *weights, grid)[None]
        class_token = self.param("cls_token", nn.initializers.zeros, (1, 1, EMBEDDING_WIDTH)) + embeddings[:, :1]
        x = jnp.concatenate([class_token.repeat(batch_size, 0), x.reshape(batch_size, -1, EMBEDDING_WIDTH)], 1)
        norm = nn.LayerNorm(1e-6, dtype=self.dtype, name="layernorm")
        features = []
        for index in range(max(self.layers)):
            x = _Block(self.dtype, name=f"encoder.layer.{index}")(x)
            if index + 1 in self.layers:
                features.append(norm(x[:, 1:]))
        return jnp.concatenate(features, -1).reshape(batch_size, row_count, column_count, -1)


def convert_torch_weights(weights: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the variables of `DINOv2`, given the arrays of the published `model.safetensors`."""
    params = {}
    for key, array in weights.items():
        name = key.removeprefix("embeddings.").removeprefix("patch_embeddings.").removesuffix(".lambda1")
        parts = name.split(".")
        path = [".".join(parts[:3]), *parts[3:]] if parts[0] == "encoder" else parts
        if path[-1] in ("weight", "bias"):
            leaf = "bias" if path[-1] == "bias" else "scale" if array.ndim == 1 else "kernel"
            block_path = path[:1] if parts[0] == "encoder" else []
            path = [*block_path, ".".join(path[len(block_path) : -1]), leaf]
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        params[tuple(path)] = array
    params.pop(("mask_token",), None)  # used only in pretraining
    return {"params": traverse_util.unflatten_dict(params)}
