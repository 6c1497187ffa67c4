"""Builds the optax optimizer of a config, and reads the weights and the learning rate out of any optimizer's state."""

from typing import Any, NamedTuple

import jax
import optax

from dem_jax._internal.imports import import_object
from dem_jax.config import TrainingConfig
from dem_jax.errors import ConfigError


def create_schedule(settings: TrainingConfig) -> optax.Schedule:
    """Return the learning rate as a function of the number of steps taken."""
    rate = settings.learning_rate
    decay_steps = max(settings.steps - settings.warmup, 1)
    halvings = {round(fraction * settings.steps) - settings.warmup: 0.5 for fraction in settings.halve_at}
    schedule = {
        "linear": lambda: optax.linear_schedule(rate, 0, decay_steps),
        "cosine": lambda: optax.cosine_decay_schedule(rate, decay_steps),
        "halve": lambda: optax.piecewise_constant_schedule(rate, halvings),
        "constant": lambda: optax.constant_schedule(rate),
    }[settings.schedule]()
    if not settings.warmup:
        return schedule
    warmup = optax.linear_schedule(rate / settings.warmup, rate, settings.warmup)
    return optax.join_schedules([warmup, schedule], [settings.warmup])


def _mask_kernels(params: Any) -> Any:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def _get_muon_dimensions(params: Any) -> Any:
    """Muon treats an HWIO kernel as a matrix from HWI to O. Thin layers and vectors get Adam."""
    dimensions = optax.contrib.MuonDimensionNumbers((0, 1, 2), (3,))
    return jax.tree.map(lambda param: dimensions if param.ndim == 4 and min(param.shape[2:]) >= 8 else None, params)


def create_optimizer(settings: TrainingConfig) -> optax.GradientTransformation:
    """Return `settings.optimizer` with the schedule, the weight decay and the clipping."""
    schedule = create_schedule(settings)
    decay = settings.weight_decay
    if settings.optimizer == "muon":
        optimizer = optax.contrib.muon(
            schedule, weight_decay=decay, consistent_rms=0.2, muon_weight_dimension_numbers=_get_muon_dimensions
        )
    elif settings.optimizer == "adam":
        optimizer = optax.adamw(schedule, weight_decay=decay, mask=_mask_kernels)
    else:
        try:
            optimizer = import_object(settings.optimizer)(schedule, **{"weight_decay": decay} if decay else {})
        except TypeError as error:
            raise ConfigError(
                f"train.optimizer: cannot call {settings.optimizer} with the schedule: {error}"
            ) from error
        check_optimizer(optimizer)
    return optax.chain(optax.clip_by_global_norm(settings.clip), optimizer) if settings.clip else optimizer


def check_optimizer(optimizer: Any) -> None:
    """Raise `ConfigError` unless `optimizer` has the methods `init` and `update`."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ConfigError(f"optimizer must be an optax transformation, such as optax.adamw(1e-3); got {optimizer!r}")


class _LookaheadState(NamedTuple):
    inner_state: optax.LookaheadState
    slow_params: Any


def adapt_optimizer(optimizer: Any, params: Any) -> optax.GradientTransformation:
    """Return `optimizer`, or for `optax.lookahead` a transformation of plain parameters that holds the slow ones."""
    if not isinstance(jax.eval_shape(optimizer.init, params), optax.LookaheadState):
        return optimizer

    def init(params: Any) -> _LookaheadState:
        return _LookaheadState(optimizer.init(optax.LookaheadParams.init_synced(params)), params)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, _LookaheadState]:
        updates, inner_state = optimizer.update(
            grads, state.inner_state, optax.LookaheadParams(params, state.slow_params)
        )
        return updates.fast, _LookaheadState(inner_state, optax.apply_updates(state.slow_params, updates.slow))

    return optax.GradientTransformation(init, update)


def get_evaluation_params(opt_state: optax.OptState, params: Any) -> Any:
    """Return the parameters to validate and save: lookahead's slow ones, a schedule-free average, or `params`."""
    types = (_LookaheadState, optax.contrib.ScheduleFreeState)
    for state in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, types)):
        if isinstance(state, _LookaheadState):
            return state.slow_params
        if isinstance(state, optax.contrib.ScheduleFreeState):
            return jax.jit(optax.contrib.schedule_free_eval_params)(state, params)
    return params


def get_injected_learning_rate(opt_state: optax.OptState) -> float | None:
    """Return the learning rate that `optax.inject_hyperparams` keeps in the state, or None."""
    matches = optax.tree.get_all_with_path(opt_state, "learning_rate", lambda _, value: isinstance(value, jax.Array))
    return float(matches[0][1]) if matches else None
