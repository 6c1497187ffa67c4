"""An adversarial loss, with a moving average of the weights.

Usage: python adversarial.py DATA WORKDIR [KEY=VALUE ...]
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import dem_jax

ADVERSARIAL_WEIGHT = 0.02


class Generator(nn.Module):
    radius = 8

    @nn.compact
    def __call__(self, heights: Array) -> Array:
        x = heights
        for dilation in (1, 2, 4):
            x = nn.gelu(nn.Conv(24, (3, 3), kernel_dilation=dilation)(x))
        return heights + nn.Conv(1, (3, 3), kernel_init=nn.initializers.zeros)(x)


class Discriminator(nn.Module):
    """Gives a logit for each patch of the detail that was added to the input."""

    @nn.compact
    def __call__(self, detail: Array) -> Array:
        x = detail
        for features in (16, 32):
            x = nn.leaky_relu(nn.Conv(features, (4, 4), 2)(x), 0.2)
        return nn.Dense(1)(x)


discriminator = dem_jax.models.accelerated(Discriminator())
discriminator_optimizer = optax.adam(2e-4, b1=0.5)


def train_step(state: dem_jax.TrainState, batch: dict[str, Array], key: Array) -> tuple[dem_jax.TrainState, dict]:
    def discriminate(variables: Any, heights: Array) -> Array:
        return jnp.asarray(discriminator.apply(variables, jnp.where(batch["valid"], heights - batch["input"], 0)))

    def compute_generator_loss(params: Any) -> tuple[Array, Array]:
        heights = state.apply_fn({"params": params}, batch["input"])
        error = jnp.abs(heights - batch["target"]).mean(where=batch["valid"])
        return error + ADVERSARIAL_WEIGHT * nn.softplus(
            -discriminate(state.extra["variables"], heights)
        ).mean(), heights

    (loss, heights), grads = jax.value_and_grad(compute_generator_loss, has_aux=True)(state.params)

    def compute_discriminator_loss(variables: Any) -> Array:
        real_loss = nn.softplus(-discriminate(variables, batch["target"])).mean()
        return real_loss + nn.softplus(discriminate(variables, heights)).mean()

    discriminator_loss, discriminator_grads = jax.value_and_grad(compute_discriminator_loss)(state.extra["variables"])
    updates, opt_state = discriminator_optimizer.update(discriminator_grads, state.extra["opt_state"])
    extra = {"variables": optax.apply_updates(state.extra["variables"], updates), "opt_state": opt_state}
    return state.apply_gradients(grads=grads, extra=extra), {"loss": loss, "discriminator_loss": discriminator_loss}


if __name__ == "__main__":
    variables = jax.jit(discriminator.init)(jax.random.key(1), jnp.zeros((1, 16, 16, 1)))
    extra_state = {"variables": variables, "opt_state": discriminator_optimizer.init(variables)}
    train = {"steps": 1000, "batch": 8, "learning_rate": 3e-3, "ema_decay": 0.99, "monitor": "last"}
    config = {"task": "terrain", "data": {"crop": 64}, "train": train}
    data, workdir, *settings = sys.argv[1:]
    dem_jax.train(
        config, data, workdir, model=Generator(), train_step=train_step, extra_state=extra_state, settings=settings
    )
