"""The default training step, and the compiled function that runs several steps of any `train_step`."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from dem_jax import ops
from dem_jax.config import TrainingConfig
from dem_jax.data.loader import Batch
from dem_jax.errors import ConfigError
from dem_jax.models.adapter import NetworkAdapter, Variables
from dem_jax.training.objective import Metrics
from dem_jax.training.sharding import DataParallel
from dem_jax.training.state import TrainState
from dem_jax.windows import compute_balanced_chunk_size

type TrainStep = Callable[[TrainState, Batch, Array], tuple[TrainState, Metrics]]

# Training steps per jitted call on a GPU or TPU. Scanning over them amortizes the dispatch overhead.
DEFAULT_ACCELERATOR_STEPS_PER_CALL = 10
_MIN_MICROBATCH_PIXELS_PER_CORE = 3000


def _list_float_leaves(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def compute_gradients(state: TrainState, batch: Batch, key: Array) -> tuple[Array, Any, Metrics, Variables]:
    """Differentiate the loss, averaged over the valid pixels of the global batch.

    Returns:
        The loss, its gradient, the loss's auxiliary scalars, and the updated collections.
    """

    def compute_microbatch_gradients(collections: Variables, microbatch: Batch, key: Array) -> tuple[Variables, Any]:
        def compute_loss(params: Any) -> Any:
            return state.objective.compute_training_loss(
                {"params": params, **collections}, microbatch, key, state.frozen
            )

        (total, (auxiliary, new_collections)), grads = jax.value_and_grad(compute_loss, has_aux=True)(state.params)
        return new_collections, ((total, grads), auxiliary)

    def accumulate_gradients(carry: Any, item: Any) -> tuple[Any, Metrics]:
        collections, (sums, auxiliary) = compute_microbatch_gradients(carry[0], *item)
        return (collections, jax.tree.map(jnp.add, carry[1], sums)), auxiliary

    count = state.microbatch_count
    if state.axis_name:
        key = jax.random.fold_in(key, lax.axis_index(state.axis_name))
    if count == 1:
        collections, (sums, auxiliary) = compute_microbatch_gradients(state.collections, batch, key)
    else:
        # A microbatch takes every `count`-th sample, so that it is spread over all the devices.
        microbatches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        carry = (state.collections, jax.tree.map(jnp.zeros_like, (jnp.float32(0), state.params)))
        (collections, sums), auxiliary = lax.scan(
            accumulate_gradients, carry, (microbatches, jax.random.split(key, count))
        )
        auxiliary = jax.tree.map(jnp.mean, auxiliary)
    pixel_count = batch["valid"].sum(dtype=jnp.float32)
    if state.axis_name:
        sums, pixel_count = lax.psum((sums, pixel_count), state.axis_name)
        auxiliary, collections = jax.tree.map(
            lambda x: lax.pmean(x, state.axis_name) if _list_float_leaves(x) else x, (auxiliary, collections)
        )
    loss, grads = jax.tree.map(lambda x: (x / jnp.maximum(pixel_count, 1)).astype(x.dtype), sums)
    return loss, grads, auxiliary, collections


def train_step(state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Metrics]:
    """Take one optimizer step on the global batch. This is the default of `train(train_step=)`.

    If the loss, the gradient or a collection is not finite, only `state.step` changes.

    Returns:
        The new state, and the scalars "loss", "gradient_norm" and "is_finite" with the loss's auxiliary ones.
    """
    loss, grads, auxiliary, collections = compute_gradients(state, batch, key)
    gradient_norm = optax.tree.norm(grads)
    is_finite = jnp.isfinite(loss + gradient_norm + optax.tree.norm(_list_float_leaves(collections)))

    @jax.custom_gradient
    def compute_value(params: Any) -> Any:
        """Compute the loss at other parameters, for an optimizer with a line search."""
        value, value_grads, _, _ = compute_gradients(state.replace(params=params), batch, key)
        return value, lambda cotangent: (optax.tree.scale(cotangent, value_grads),)

    extra_args = {"value": loss, "grad": grads, "value_fn": compute_value}
    new_state = ops.select_branch(
        is_finite,
        lambda: state.apply_gradients(grads=grads, extra_args=extra_args, collections=collections),
        lambda: state.replace(step=state.step + 1),
    )
    return new_state, auxiliary | {"loss": loss, "gradient_norm": gradient_norm, "is_finite": is_finite}


def _check_step_result(result: Any, state: TrainState) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState)):
        raise ConfigError(f"train_step must return (state, metrics), with a TrainState; got {type(result).__name__}")
    new_state, metrics = result
    if not isinstance(metrics, Mapping) or "loss" not in metrics or any(jnp.ndim(x) for x in metrics.values()):
        shapes = jax.tree.map(jnp.shape, metrics)
        raise ConfigError(f"the metrics of train_step must be a dict of scalars that includes 'loss'; got {shapes}")
    for name in ("params", "collections", "opt_state", "extra"):
        before, after = (
            jax.tree.map(lambda x: jax.typeof(x).str_short(), getattr(s, name)) for s in (state, new_state)
        )
        shapes = [jax.tree.map(jnp.shape, getattr(s, name)) for s in (state, new_state)]
        if shapes[0] != shapes[1]:
            raise ConfigError(f"train_step must keep the structure and shapes of state.{name}, {before}; got {after}")


def _run_step(
    step_function: TrainStep, settings: TrainingConfig, state: TrainState, item: tuple[Batch, Array | bool]
) -> tuple[TrainState, Metrics]:
    """Call `step_function`, update the moving average, and discard the result unless it is active and finite."""
    batch, is_active = item
    step = state.step + 1
    result = step_function(state, batch, jax.random.fold_in(jax.random.key(settings.seed), step))
    _check_step_result(result, state)
    new_state, metrics = result
    new_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_state.replace(step=step), state)
    if step_function is train_step and not settings.ema_decay:
        is_finite: Array | bool = True  # the default step has guarded its own update
    else:
        updated = _list_float_leaves((new_state.params, new_state.collections))
        is_finite = jnp.isfinite(metrics["loss"] + optax.tree.norm(updated)) & metrics.get("is_finite", True)
        metrics = {**metrics, "is_finite": is_finite}
    if settings.ema_decay:
        # This weight corrects the bias towards the initial parameters, as Adam does for its moments.
        weight = (1 - settings.ema_decay) / (1 - settings.ema_decay**step)
        new_state = new_state.replace(ema_params=optax.incremental_update(new_state.params, state.ema_params, weight))
    kept_state = ops.select_branch(is_active & is_finite, lambda: new_state, lambda: state)
    return kept_state.replace(step=state.step + is_active), dict(metrics)


def compile_steps(step_function: TrainStep, settings: TrainingConfig, parallel: DataParallel) -> Any:
    """Return the compiled `run_steps(state, batches, count) -> (state, metrics)`, which donates `state`.

    The arrays of `batches` are [steps, samples, ...], and those of `metrics` are [steps]. Only the first `count`
    steps change the state, so one program serves calls of any length.
    """
    run_step = functools.partial(_run_step, step_function, settings)

    def run_steps(state: TrainState, batches: Batch, count: Array) -> tuple[TrainState, Metrics]:
        length = len(batches["valid"])
        if length > 1:
            return lax.scan(run_step, state, (batches, jnp.arange(length) < count))
        # No scan, because XLA:CPU's own convolution has a slow gradient inside a loop.
        state, metrics = run_step(state, (jax.tree.map(lambda x: x[0], batches), True))
        return state, jax.tree.map(lambda x: jnp.asarray(x)[None], metrics)

    return parallel.compile_function(run_steps, sample_axis=1, donate=True)


def choose_microbatch_count(
    settings: TrainingConfig, network: NetworkAdapter, size: tuple[int, int], parallel: DataParallel
) -> int:
    """Return `settings.microbatches` if it is set. On a CPU, small microbatches stay in the cache and run faster."""
    if settings.microbatches or not parallel.is_cpu:
        return settings.microbatches or 1
    local_batch_size = settings.batch // parallel.mesh.size
    min_sample_count = _MIN_MICROBATCH_PIXELS_PER_CORE * (os.cpu_count() or 1) / np.prod(size)
    counts = [
        count
        for count in range(2, local_batch_size + 1)
        if local_batch_size % count == 0 and local_batch_size // count >= min_sample_count
    ]
    return counts[-1] if counts and network.supports_cpu_microbatches(size) else 1


def choose_steps_per_call(settings: TrainingConfig, parallel: DataParallel) -> int:
    """Return the length of a call that divides the shortest interval between interruptions most evenly."""
    max_count = settings.steps_per_call or (1 if parallel.is_cpu else DEFAULT_ACCELERATOR_STEPS_PER_CALL)
    return compute_balanced_chunk_size(
        min(settings.steps, settings.validate_every, settings.checkpoint_every), max_count, 1
    )
