"""The random values of one sample."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type Shape = tuple[int, ...]

_VALUE_CAPACITY = 320
_KEY_CAPACITY = 24


class RandomDraws:
    """Hands out independent random values from one key, in the order in which a function is traced.

    Small draws are slices of one uniform vector, because each call of `jax.random` adds to the compilation time.
    """

    def __init__(self, key: Array) -> None:
        self._keys = jax.random.split(key, _KEY_CAPACITY)
        self._key_count = 0
        self._values = jax.random.uniform(self.split_key(), (_VALUE_CAPACITY,))
        self._value_count = 0

    def split_key(self) -> Array:
        """Return a key that has not been used."""
        self._key_count += 1
        assert self._key_count <= _KEY_CAPACITY
        return self._keys[self._key_count - 1]

    def uniform(self, low: Array | float = 0, high: Array | float = 1, shape: Shape = ()) -> Array:
        """Draw uniformly from [low, high)."""
        start = self._value_count
        self._value_count += math.prod(shape)
        assert self._value_count <= _VALUE_CAPACITY
        return low + (high - low) * self._values[start : self._value_count].reshape(shape)

    def log_uniform(self, low: Array | float, high: Array | float, shape: Shape = ()) -> Array:
        """Draw a value from [low, high) whose logarithm is uniform."""
        return low * (high / low) ** self.uniform(shape=shape)

    def normal(self, shape: Shape = ()) -> Array:
        """Draw a few standard normal values. `normal_field` is for arrays."""
        return math.sqrt(2) * jax.lax.erf_inv(self.uniform(-0.9999, 0.9999, shape))

    def normal_field(self, shape: Shape) -> Array:
        """Draw an array of standard normal values."""
        return jax.random.normal(self.split_key(), shape)

    def bernoulli(self, probability: float) -> Array | bool:
        """Draw a boolean. A probability of 0 or 1 gives a Python bool, so that an unused branch is never traced."""
        return self.uniform() < probability if 0 < probability < 1 else probability > 0

    def draw_index(self, weights: Sequence[float], shape: Shape = ()) -> Array:
        """Draw indices in proportion to `weights`."""
        thresholds = (np.cumsum(weights) / np.sum(weights))[:-1].reshape(-1, *[1] * len(shape))
        return (self.uniform(shape=shape)[None] >= thresholds).sum(0, dtype=jnp.int32)
