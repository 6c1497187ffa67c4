"""A diffusion model of the missing detail, with its own sampler.

Usage: python diffusion.py DATA WORKDIR [KEY=VALUE ...]
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import dem_jax

SAMPLING_STEP_COUNT = 4


def mix_with_noise(detail: Array, noise: Array, time: Array | float) -> Array:
    """Return the forward process at `time`, from 0 for the clean detail to 1 for pure noise."""
    return jnp.cos(time * jnp.pi / 2) * detail + jnp.sin(time * jnp.pi / 2) * noise


class Diffusion(nn.Module):
    """Calling it samples fine heights by DDIM. Training calls only `denoise`."""

    radius = 8 * SAMPLING_STEP_COUNT

    @nn.compact
    def denoise(self, heights: Array, noisy_detail: Array, time: Array | float) -> Array:
        """Predict the clean detail, in meters."""
        x = jnp.concatenate([heights, noisy_detail, jnp.broadcast_to(time, heights.shape)], -1)
        for dilation in (1, 2, 4):
            x = nn.gelu(nn.Conv(24, (3, 3), kernel_dilation=dilation)(x))
        return nn.Conv(1, (3, 3), kernel_init=nn.initializers.zeros)(x)

    def __call__(self, heights: Array) -> Array:
        noisy_detail = jax.random.normal(self.make_rng("sampling"), heights.shape)
        for index in range(SAMPLING_STEP_COUNT, 0, -1):
            time = index / SAMPLING_STEP_COUNT
            detail = self.denoise(heights, noisy_detail, time)
            noise = (noisy_detail - jnp.cos(time * jnp.pi / 2) * detail) / jnp.sin(time * jnp.pi / 2)
            noisy_detail = mix_with_noise(detail, noise, (index - 1) / SAMPLING_STEP_COUNT)
        return heights + noisy_detail


def train_step(state: dem_jax.TrainState, batch: dict[str, Array], key: Array) -> tuple[dem_jax.TrainState, dict]:
    time_key, noise_key = jax.random.split(key)
    detail = jnp.where(batch["valid"], batch["target"] - batch["input"], 0)
    time = jax.random.uniform(time_key, (len(detail), 1, 1, 1))
    noisy_detail = mix_with_noise(detail, jax.random.normal(noise_key, detail.shape), time)

    def compute_loss(params: Any) -> Array:
        predicted = state.apply_fn({"params": params}, batch["input"], noisy_detail, time, method="denoise")
        return jnp.square(predicted - detail).mean(where=batch["valid"])

    loss, grads = jax.value_and_grad(compute_loss)(state.params)
    return state.apply_gradients(grads=grads), {"loss": loss}


if __name__ == "__main__":
    train = {"steps": 1000, "batch": 8, "learning_rate": 3e-3, "clip": 1, "ema_decay": 0.99, "monitor": "last"}
    config = {"task": "terrain", "data": {"crop": 64}, "train": train}
    dem_jax.train(config, sys.argv[1], sys.argv[2], model=Diffusion(), train_step=train_step, settings=sys.argv[3:])
