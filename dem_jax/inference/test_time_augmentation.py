"""Averages a prediction over flips and quarter turns of its input, on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def _flip_axes(x: Array, flips: Array) -> Array:
    x = jnp.where(flips[0], x[:, ::-1], x)
    return jnp.where(flips[1], x[:, :, ::-1], x)


def average_over_flips(predict: Callable[[Any], Array], images: Any, flips: Sequence[tuple[bool, bool]]) -> Array:
    """Return the mean of `predict` over `flips`, each of which says whether to reverse the rows and the columns.

    `images` is a pytree of arrays [B, H, W, ...], and so is what `predict` returns. The flips run in a loop, so the
    network is compiled once and needs the memory of one.
    """
    if list(flips) == [(False, False)]:
        return predict(images)

    def predict_flipped(flip: Array) -> Array:
        return _flip_axes(predict(jax.tree.map(lambda x: _flip_axes(x, flip), images)), flip)

    predictions = lax.map(predict_flipped, jnp.array(flips))
    # Differences from one prediction are small, so their sum loses no digits of large heights.
    return predictions[0] + (predictions - predictions[:1]).mean(0)


def average_over_dihedral_group(predict: Callable[[Any], Array], images: Any) -> Array:
    """Return the mean of `predict` over all eight flips and quarter turns of `images`."""
    flips = [(False, False), (False, True), (True, False), (True, True)]
    transposed = jax.tree.map(lambda x: x.swapaxes(1, 2), images)
    return (
        average_over_flips(predict, images, flips) + average_over_flips(predict, transposed, flips).swapaxes(1, 2)
    ) / 2
