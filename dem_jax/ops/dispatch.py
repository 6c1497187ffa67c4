"""Selects between the CPU, accelerator and stock implementations of an operation."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

type Kernels = Literal["cpu", "accelerator", "stock"]

# A user context is part of the key of JAX's tracing cache, so a jitted function is retraced when it changes.
_kernels = jax.make_user_context(default_value=None)


def use_kernels(kernels: Kernels | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which operations trace only the implementation `kernels`. "stock" is plain Flax and XLA."""
    return _kernels(kernels)


def get_kernels() -> Kernels | None:
    """Return the value of the enclosing `use_kernels`, or None if the platform is chosen at lowering."""
    return _kernels.value


def get_device_kernels(device: Any = None) -> Kernels:
    """Return the kernels for `device`, or for the default backend, unless an enclosing `use_kernels` overrides it."""
    platform = device.platform if device else jax.default_backend()
    return get_kernels() or ("cpu" if platform == "cpu" else "accelerator")


def dispatch[T](
    *operands: Any, cpu: Callable[..., T], accelerator: Callable[..., T], stock: Callable[..., T] | None = None
) -> T:
    """Call one implementation with `operands`. `stock` defaults to `accelerator`.

    Outside `use_kernels`, a traced call holds both `cpu` and `accelerator`, and lowering keeps the platform's own.
    """
    implementations = {"cpu": cpu, "accelerator": accelerator, "stock": stock or accelerator}

    def call_with_kernels(kernels: Kernels, *operands: Any) -> T:
        with use_kernels(kernels):
            return implementations[kernels](*operands)

    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands))
    if get_kernels() or not is_traced:
        return call_with_kernels(get_device_kernels(), *operands)
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(call_with_kernels, "cpu"),
        default=functools.partial(call_with_kernels, "accelerator"),
    )


def select_branch[T](predicate: Array | bool, on_true: Callable[[], T], on_false: Callable[[], T]) -> T:
    """Return `on_true()` where the scalar `predicate` holds, and else `on_false()`.

    A CPU runs only the selected branch, with `lax.cond`. An accelerator runs both and selects, because `lax.cond`
    transfers the predicate to the host, and under `vmap` broadcasts every array that a branch reads.
    A Python bool selects at trace time.
    """
    if isinstance(predicate, bool):
        return on_true() if predicate else on_false()
    return dispatch(
        predicate,
        cpu=lambda predicate: lax.cond(predicate, on_true, on_false),
        accelerator=lambda predicate: jax.tree.map(functools.partial(_select_leaf, predicate), on_true(), on_false()),
    )


def _select_leaf(predicate: Array, on_true: Array, on_false: Array) -> Array:
    return on_true if on_true is on_false else jnp.where(predicate, on_true, on_false)


def map_batch[T](function: Callable[[Array], T], items: Array) -> T:
    """Apply `function` along the first axis: in a loop on a CPU, where `select_branch` skips work, else by `vmap`."""
    return dispatch(items, cpu=functools.partial(lax.map, function), accelerator=jax.vmap(function))
