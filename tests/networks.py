"""Custom networks that use only stock Flax layers."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax.numpy as jnp


class Stock(nn.Module):
    features: int = 8
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, x, train):
        y = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(self.features, (3, 3))(x))
        self.sow("summaries", "mean", y.mean())
        y = nn.Dropout(0.05, deterministic=not train)(self.activation(y))
        return x[..., :1] + nn.Conv(1, (3, 3), kernel_init=nn.initializers.zeros)(y)


class Pooled(nn.Module):
    widths: Sequence[int] = (4, 4)

    @nn.compact
    def __call__(self, x):
        y = nn.max_pool(nn.relu(nn.Conv(self.widths[0], (3, 3))(x)), (2, 2), (2, 2))
        y = nn.relu(nn.Conv(self.widths[1], (3, 3), 2)(y))
        return nn.Conv(2, (3, 3))(jnp.concatenate([x, nn.ConvTranspose(4, (4, 4), (4, 4))(y)], -1))


class Enlarging(nn.Module):
    """Upsamples by 2 without declaring `scale`."""

    @nn.compact
    def __call__(self, x):
        batch, height, width, _ = x.shape
        y = (x + nn.Conv(4, (3, 3), kernel_init=nn.initializers.zeros)(x)).reshape(batch, height, width, 2, 2)
        return y.swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, 1)


class Global(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Conv(1, (1, 1))(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x)))


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        tokens = x.reshape(len(x), -1, 1) + self.param("position", nn.initializers.zeros, (1, x[0].size, 2))
        return x + nn.Dense(1)(nn.MultiHeadAttention(1)(tokens)).reshape(x.shape)


def batch_loss(outputs, batch):
    return jnp.where(batch["valid"], jnp.abs(outputs[..., :1] - batch["target"]), 0).sum()
