"""The numerical precision of prediction."""

import contextlib
from dataclasses import replace
from typing import Any, get_args

import jax

from dem_jax.errors import InputError
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.serialization.model_file import Model, Precision


def select_precision(model: Model, precision: Precision) -> Model:
    """Return `model` as it predicts in `precision`, or raise `InputError` if it cannot."""
    if precision not in get_args(Precision):
        raise InputError(f"precision must be one of {', '.join(get_args(Precision))}; got {precision!r}")
    if precision == model.precision:
        return model
    model = replace(model, precision=precision)
    for role in model.config.get_channel_counts():
        build_network(model, role)
    return model


def build_network(model: Model, role: str) -> NetworkAdapter:
    """Return the network `role`, whose field `dtype` is set if `model.precision` is "bfloat16"."""
    if model.precision != "bfloat16":
        return model.config.get_network(role)
    network = model.config.get_network(role, dtype=model.precision)
    if getattr(network.module, "dtype", None) != model.precision:
        raise InputError(f"precision='bfloat16' requires a network with a field `dtype`; {network.name} has none")
    return network


def use_matmul_precision(precision: Precision) -> contextlib.AbstractContextManager[Any]:
    """Return a context that sets the precision of float32 products. JAX's own default on a GPU is TF32."""
    return jax.default_matmul_precision("float32" if precision == "float32" else "default")
