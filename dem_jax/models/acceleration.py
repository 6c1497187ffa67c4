"""Runs the stock Flax layers of any network with this package's CPU kernels, by method interception."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax

from dem_jax import ops
from dem_jax.ops.batch_norm import apply_batch_norm
from dem_jax.ops.cpu.convolution import convolve_on_cpu
from dem_jax.ops.cpu.transposed import apply_conv_transpose


def _intercept_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if ops.get_kernels() != "cpu" or context.method_name != "__call__" or layer.is_initializing():
        return call(*args, **kwargs)
    if type(layer) is nn.BatchNorm:
        return apply_batch_norm(layer, call, *args, **kwargs)
    if type(layer) is nn.ConvTranspose:
        return apply_conv_transpose(layer, call, *args, **kwargs)
    if not isinstance(layer, nn.Conv) or layer.conv_general_dilated:
        return call(*args, **kwargs)
    object.__setattr__(layer, "conv_general_dilated", convolve_on_cpu)  # a Flax module is frozen
    try:
        return call(*args, **kwargs)
    finally:
        object.__setattr__(layer, "conv_general_dilated", None)


@contextlib.contextmanager
def _intercept_layers(module: nn.Module) -> Iterator[None]:
    kernels = ops.get_device_kernels() if getattr(module, "fast", True) else "stock"
    with ops.use_kernels(kernels), nn.intercept_methods(_intercept_layer):
        yield


@functools.cache
def _create_accelerated_class(network_class: Any) -> type:
    @functools.wraps(network_class.__call__)
    def call_intercepted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _intercept_layers(module):
            return network_class.__call__(module, *args, **kwargs)

    @nn.nowrap
    def apply(module: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
        def apply_intercepted(_: Any) -> Any:
            with _intercept_layers(module):  # for a `method` other than `__call__`
                return network_class.apply(module, variables, *args, **kwargs)

        arrays = [leaf for leaf in jax.tree.leaves((variables, args)) if isinstance(leaf, jax.Array)]
        return ops.dispatch(arrays, cpu=apply_intercepted, accelerator=apply_intercepted)

    return type(
        network_class.__name__, (network_class,), {"__call__": call_intercepted, "apply": apply, "__module__": __name__}
    )


def accelerated[Module: nn.Module](network: Module) -> Module:
    """Return `network` with the same parameters, whose convolutions and batch norms use the CPU kernels on a CPU.

    Those kernels have no forward-mode derivatives. On an accelerator, the layers are unchanged.
    """
    if type(network).__module__ == __name__:
        return network
    clone = network.clone()
    object.__setattr__(clone, "__class__", _create_accelerated_class(type(network)))  # type: ignore[arg-type]
    return clone
