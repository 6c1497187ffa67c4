"""Detects that a user's loss, optimizer, transform or step differs from the one that a run began with.

A fingerprint is a few statistics of what the function returns for a fixed input.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from dem_jax.data.loader import Batch, Transform, apply_transform, replicate_tree
from dem_jax.errors import TrainingError
from dem_jax.training.state import TrainState

type Fingerprints = dict[str, Any]

_SAME_ENVIRONMENT_TOLERANCE = 1e-3
_OTHER_ENVIRONMENT_TOLERANCE = 3e-2  # another platform or JAX release may round to TF32 or bfloat16 differently
_UPDATE_COUNT = 16


def _generate_pattern(like: Any, phase: Any = 0) -> Array:
    """Return a fixed array of the shape and dtype of `like`, whose floats vary in sign and magnitude."""
    indices = jnp.arange(math.prod(like.shape)).reshape(like.shape) % 1009
    values = jnp.sin(0.7 * indices + phase + 1) * (1 + indices % 4)
    if like.dtype == bool:
        return values > -0.5
    return (values if jnp.issubdtype(like.dtype, jnp.floating) else jnp.zeros_like(indices)).astype(like.dtype)


def generate_batch(shapes: Batch) -> Batch:
    """Return a fixed batch like `shapes`, at step 0. The metadata of a sample, such as its cell size, is positive."""
    batch = {name: _generate_pattern(like, index) for index, (name, like) in enumerate(sorted(shapes.items()))}
    return {name: abs(x) if x.ndim < batch["valid"].ndim else x for name, x in batch.items()}


def _summarize_tree(tree: Any) -> Array:
    """Return the norm of the leaves, and that plus their distance from a fixed pattern of equal norm."""
    leaves = [
        jnp.nan_to_num(jnp.float32(x))
        for x in jax.tree.leaves(tree)
        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    pattern = [_generate_pattern(leaf) for leaf in leaves]
    norm = optax.tree.norm(leaves)
    pattern = optax.tree.scale(norm / jnp.maximum(optax.tree.norm(pattern), 1e-30), pattern)
    return jnp.stack([norm, norm + optax.tree.norm(optax.tree.sub(leaves, pattern))])


def fingerprint_loss(state: TrainState, shapes: Batch) -> Array:
    """Return the loss of fixed outputs, at a large and a small scale."""
    objective = state.objective
    variables = {"params": state.params, **state.collections}
    outputs = jax.eval_shape(objective.network.apply_inference, variables, shapes["input"])

    def compute_loss(scale: Array) -> Array:
        scaled = jax.tree.map(lambda like: (scale * _generate_pattern(like, 0.5)).astype(like.dtype), outputs)
        return objective.compute_loss(scaled, generate_batch(shapes))[0]

    return jax.jit(lambda: lax.map(compute_loss, jnp.array([0.1, 10.0])))()


def fingerprint_transform(transform: Transform, shapes: Batch) -> Array:
    """Return statistics of each array of a fixed sample, transformed with 16 keys."""

    def summarize_samples() -> Array:
        batch = generate_batch({name: jax.ShapeDtypeStruct((16, *x.shape[1:]), x.dtype) for name, x in shapes.items()})
        transformed = apply_transform(transform, batch, jax.random.split(jax.random.key(0), 16))
        return jnp.stack([_summarize_tree(transformed[name]) for name in ("input", "target", "valid")])

    return jax.jit(summarize_samples)()


def fingerprint_optimizer(state: TrainState) -> np.ndarray:
    """Return `_summarize_tree` of the first updates for fixed parameters and gradients, [updates, 2]."""

    def summarize_updates() -> Array:
        params = jax.tree.map(_generate_pattern, state.params)

        def update(opt_state: Any, index: Array) -> tuple[Any, Array]:
            grads = jax.tree.map(lambda like: _generate_pattern(like, index) / (1 + index % 3), params)
            value = optax.tree.norm(params)
            updates, opt_state = state.tx.update(
                grads, opt_state, params, value=value, grad=grads, value_fn=optax.tree.norm
            )
            return opt_state, _summarize_tree(updates)

        return lax.scan(update, state.tx.init(params), jnp.arange(_UPDATE_COUNT))[1]

    return np.asarray(jax.jit(summarize_updates)())


def fingerprint_step(run_steps: Any, state: TrainState, shapes: Batch, mesh: Any) -> np.ndarray:
    """Return the loss and the size of the changes of one step from fixed parameters, by the run's compiled program.

    Args:
        run_steps: The result of `compile_steps`.
        state: The state at step 0, on the host.
        shapes: Those of the batches of one call, [steps, samples, ...].
        mesh: The devices of `run_steps`.
    """

    def generate_inputs() -> tuple[Any, Batch]:
        params = jax.tree.map(lambda like: _generate_pattern(like) / 4 / math.prod(like.shape[:-1]), state.params)
        batch = generate_batch({name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in shapes.items()})
        return params, {name: jnp.broadcast_to(x, shapes[name].shape) for name, x in batch.items()}

    params, batches = jax.device_get(jax.jit(generate_inputs)())
    new_state, metrics = jax.device_get(
        run_steps(replicate_tree(state.replace(params=params), mesh), batches, np.int32(1))
    )
    change = jax.tree.map(np.subtract, new_state.params, params)
    losses = [metrics[name][0] for name in sorted(metrics) if name != "learning_rate"]
    return np.array([*losses, jax.jit(_summarize_tree)(change)[0]], np.float32)


def _select_comparable(name: str, values: Any, has_equal_steps: bool) -> np.ndarray:
    """With another number of steps a schedule may differ, so later updates are compared only by their direction."""
    values = np.asarray(values, float)
    if name != "optimizer" or has_equal_steps:
        return values
    norms, distances = values.T
    return np.append(norms[0], distances / np.where(norms > 0, norms, np.nan))


def create_record(values: Mapping[str, Any], step_count: int) -> Fingerprints:
    """Return the fingerprints `values` as JSON data, with what their comparison depends on."""
    lists = {name: np.nan_to_num(np.asarray(array, float)).tolist() for name, array in values.items()}
    return {"environment": f"{jax.__version__} {jax.default_backend()}", "steps": step_count, "values": lists}


def check_fingerprints(saved: Fingerprints | None, current: Fingerprints, run_directory: object) -> None:
    """Raise `TrainingError` if a function differs from the one that was `saved`."""
    if not saved:
        return
    is_same_environment = saved["environment"] == current["environment"]
    tolerance = _SAME_ENVIRONMENT_TOLERANCE if is_same_environment else _OTHER_ENVIRONMENT_TOLERANCE
    for name in ("loss", "optimizer", "transform", "train_step"):
        if name not in saved["values"] and name not in current["values"]:
            continue
        if name in saved["values"] and name in current["values"]:
            old, new = (
                _select_comparable(name, record["values"][name], saved["steps"] == current["steps"])
                for record in (saved, current)
            )
            if old.shape == new.shape and not (abs(new - old) > tolerance * abs(old) + 1e-12).any():
                continue
        raise TrainingError(
            f"{run_directory} was trained with another {name}; pass the same {name}= to resume, or use a new directory"
        )
