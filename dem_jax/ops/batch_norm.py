"""Batch normalization as one multiply-add, so that the backward pass stores no centered copy of the input."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax


def apply_batch_norm(
    layer: nn.BatchNorm,
    call_stock: Callable[..., Array],
    x: Array,
    use_running_average: bool | None = None,
    **options: Any,
) -> Array:
    """Return the output of the bound `layer`. Only training with the default options bypasses `call_stock`."""
    is_inference = nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    has_default_options = layer.axis == -1 and layer.use_scale and layer.use_bias and layer.use_fast_variance
    if is_inference or options or not has_default_options or layer.axis_index_groups or layer.is_initializing():
        return call_stock(x, use_running_average, **options)
    x_float32 = x.astype(jnp.float32)
    axes = tuple(range(x.ndim - 1))
    moments = jnp.stack([x_float32.mean(axes), jnp.square(x_float32).mean(axes)])
    mean, mean_square = lax.pmean(moments, layer.axis_name) if layer.axis_name else moments
    variance = jnp.maximum(mean_square - mean**2, 0)
    for name, value in ("mean", mean), ("var", variance):
        running_value: Array = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, layer.momentum * running_value + (1 - layer.momentum) * value)
    params = layer.variables["params"]
    gain = params["scale"] * lax.rsqrt(variance + layer.epsilon)
    y = x_float32 * lax.expand_dims(gain, axes) + lax.expand_dims(params["bias"] - mean * gain, axes)
    return y.astype(layer.dtype or jnp.result_type(x, params["scale"]))
