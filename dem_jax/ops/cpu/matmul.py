"""The product of pixels and weights, with a weight gradient that is arranged for XLA:CPU."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_MIN_CHUNK_LENGTH = 200
_MAX_CHUNK_LENGTH = 2500


def _choose_chunk_length(pixel_count: int, channel_count: int) -> int:
    """Return the smallest suitable divisor of `pixel_count`, or `pixel_count` itself if it has none."""
    min_length = max(_MIN_CHUNK_LENGTH, 4 * channel_count)  # keeps the partial sums smaller than the operands
    divisors = (length for length in range(min_length, _MAX_CHUNK_LENGTH + 1) if pixel_count % length == 0)
    return next(divisors, pixel_count)


def _contract_pixels(x: Float[Array, "p i"], dy: Float[Array, "p o"]) -> Float[Array, "i o"]:
    """Return `x.T @ dy` as a sum over chunks of pixels, which XLA:CPU computes in half the time of one contraction."""
    if dy.shape[1] > x.shape[1]:  # the product is faster with the narrower operand on the right
        return _contract_pixels(dy, x).T
    chunk_length = _choose_chunk_length(*dy.shape)
    x_chunks, dy_chunks = (array.reshape(-1, chunk_length, array.shape[1]) for array in (x, dy))
    partial_sums = jnp.einsum("kpi,kpo->kio", x_chunks, dy_chunks, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(partial_sums).sum(0).astype(dy.dtype)


@jax.custom_vjp
def multiply_pixels(x: Float[Array, "p i"], weights: Float[Array, "i o"]) -> Float[Array, "p o"]:
    """Return `x @ weights`. Only reverse-mode derivatives are defined."""
    return x @ weights


def _compute_gradients(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weights = residuals
    return dy @ weights.T, _contract_pixels(x, dy)


multiply_pixels.defvjp(lambda x, weights: (x @ weights, (x, weights)), _compute_gradients)
