"""A transformer with shifted windows, in NNX.

Usage: python windowed_transformer.py DATA WORKDIR [KEY=VALUE ...]
"""

import sys

import jax.numpy as jnp
from flax import nnx
from jax import Array

import dem_jax

PATCH = 4  # pixels along each side of a token
WINDOW = 4  # tokens along each side of an attention window


class Block(nnx.Module):
    def __init__(self, width: int, shift: int, rngs: nnx.Rngs) -> None:
        self.shift = shift
        self.positions = nnx.Param(0.1 * rngs.normal((1, 1, 1, WINDOW**2, width)))
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 2 * width, rngs=rngs)
        self.mlp_out = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        batch_size, height, width, channel_count = x.shape
        padding = [(self.shift, -(size + self.shift) % WINDOW) for size in (height, width)]
        padded = jnp.pad(self.attention_norm(x), [(0, 0), *padding, (0, 0)])
        windows = padded.reshape(batch_size, padded.shape[1] // WINDOW, WINDOW, -1, WINDOW, channel_count).swapaxes(
            2, 3
        )
        tokens = windows.reshape(*windows.shape[:3], WINDOW**2, channel_count) + self.positions[...]
        attended = self.attention(tokens).reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)
        x += attended[:, self.shift : self.shift + height, self.shift : self.shift + width]
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))


class WindowedTransformer(nnx.Module):
    """Adds a residual to heights that were upsampled by cubic interpolation."""

    stride = PATCH * WINDOW  # tiles start on multiples of this, so that their windows coincide

    def __init__(self, width: int = 48, depth: int = 2, *, rngs: nnx.Rngs) -> None:
        self.radius = self.stride * (depth + 1)
        self.embed = nnx.Conv(1, width, (5 * PATCH, 5 * PATCH), PATCH, padding=[(2 * PATCH, 2 * PATCH)] * 2, rngs=rngs)
        self.blocks = nnx.List([Block(width, index % 2 * WINDOW // 2, rngs) for index in range(depth)])
        self.head = nnx.Linear(width, PATCH**2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, heights: Array) -> Array:
        batch_size, height, width, _ = heights.shape
        x = self.embed(jnp.pad(heights, [(0, 0), (0, -height % PATCH), (0, -width % PATCH), (0, 0)]))
        for block in self.blocks:
            x = block(x)
        patches = self.head(x).reshape(*x.shape[:3], PATCH, PATCH).swapaxes(2, 3)
        return heights + patches.reshape(batch_size, x.shape[1] * PATCH, -1, 1)[:, :height, :width]


if __name__ == "__main__":
    train = {"steps": 2000, "batch": 8, "learning_rate": 2e-3, "warmup": 50, "clip": 1, "validate_every": 500}
    config = {"task": "terrain", "data": {"crop": 64}, "train": train}
    dem_jax.train(config, sys.argv[1], sys.argv[2], model=WindowedTransformer, settings=sys.argv[3:])
