"""The state that a training step takes and returns."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import optax
from flax import struct
from jax import Array

from dem_jax.models.acceleration import accelerated
from dem_jax.models.adapter import Variables
from dem_jax.training.objective import Objective


class TrainState(struct.PyTreeNode):
    """The state of a run, like Flax's `TrainState`. It is a pytree, and `replace` returns a modified copy.

    Attributes:
        step: The number of steps taken.
        params: The network's parameters.
        collections: Its other variables, such as "batch_stats".
        opt_state: The state of `tx`.
        extra: The `extra_state` that was passed to `train`. It is checkpointed.
        ema_params: The moving average of `params` if `train.ema_decay` is set. The trainer updates it.
        frozen: Collections that are neither trained nor checkpointed, such as DINOv2's weights.
        apply_fn: The network's `apply`.
        tx: The optax optimizer.
        objective: The network and the loss, for the default step.
        microbatch_count: The number of parts over which the default step accumulates the gradient.
        axis_name: The mapped axis under `pmap`, and otherwise None.
    """

    step: Array
    params: Any
    collections: Variables
    opt_state: optax.OptState
    extra: Any
    ema_params: Any
    frozen: Variables
    apply_fn: Callable[..., Any] = struct.field(pytree_node=False)
    tx: optax.GradientTransformationExtraArgs = struct.field(pytree_node=False)
    objective: Objective = struct.field(pytree_node=False)
    microbatch_count: int = struct.field(pytree_node=False, default=1)
    axis_name: str | None = struct.field(pytree_node=False, default=None)

    def apply_gradients(self, *, grads: Any, extra_args: dict[str, Any] | None = None, **changes: Any) -> Self:
        """Return the state after one update by `grads`, with `changes` to its other fields.

        `extra_args` go to `tx.update`, for optimizers that need the loss.
        """
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params, **extra_args or {})
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **changes)


def init_train_state(
    objective: Objective,
    variables: Variables,
    optimizer: optax.GradientTransformation,
    *,
    extra: Any = None,
    has_ema: bool = False,
    microbatch_count: int = 1,
    axis_name: str | None = None,
) -> TrainState:
    """Return the state at step 0, with NumPy arrays as leaves."""
    params = variables["params"]
    state = TrainState(
        step=np.int32(0),  # type: ignore[arg-type]
        params=params,
        collections={name: collection for name, collection in variables.items() if name != "params"},
        opt_state=jax.jit(optimizer.init)(params),
        extra=jax.tree.map(jax.numpy.asarray, extra),
        ema_params=params if has_ema else None,
        frozen=objective.network.load_frozen_variables(),
        apply_fn=accelerated(objective.network.module).apply,
        tx=optax.with_extra_args_support(optimizer),
        objective=objective,
        microbatch_count=microbatch_count,
        axis_name=axis_name,
    )
    return jax.device_get(state)
