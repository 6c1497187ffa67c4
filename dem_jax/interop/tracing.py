"""Runs a Flax or a PyTorch network once, without dropout, and records the layers that it calls. Arrays are NHWC."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch
from flax import nnx

from dem_jax import ops
from dem_jax.models.adapter import NetworkAdapter, Variables
from dem_jax.models.nnx_adapter import NNXAdapter

# `interceptor(name, layer, method, args, kwargs)` replaces the call `method(*args, **kwargs)` of a Flax layer.
type _Interceptor = Callable[[str, Any, Callable[..., Any], Any, Any], Any]

# `torch.nn.MultiheadAttention` has no layers for its input projections. Traces name them as Flax does.
INPUT_PROJECTIONS = ("query", "key", "value")
FLAX_ATTENTION_CLASSES = (nn.MultiHeadDotProductAttention, nnx.MultiHeadAttention)


@dataclass
class LayerCall:
    """The first call of a layer. `input` or `output` is None if it is not a concrete array, as inside a scan."""

    layer: Any
    input: np.ndarray | None
    output: np.ndarray | None = None


@dataclass
class Trace:
    """The record of one forward pass.

    Attributes:
        calls: The layers by dotted name, in order of first use.
        dropout_rates: The nonzero rates that training would apply.
        output: The network's output.
    """

    calls: dict[str, LayerCall] = field(default_factory=dict)
    dropout_rates: set[float] = field(default_factory=set)
    output: Any = None


def _convert_to_numpy(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        return (value.movedim(-3, -1) if value.ndim >= 4 else value).detach().numpy().copy()
    return np.asarray(value) if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) else None


def join_names(parent: str, child: str) -> str:
    """Return the dotted name of `child` in the layer `parent`, which is "" for the network itself."""
    return f"{parent}.{child}" if parent else child


def _intercept_nnx_layer(name: str, layer: Any, interceptor: _Interceptor) -> None:
    """Route the calls of `layer` through `interceptor`. NNX has no hooks, so the layer gets its own subclass."""
    layer_class = type(layer)

    def call_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        return interceptor(name, self, layer_class.__call__.__get__(self), args, kwargs)

    object.__setattr__(layer, "__class__", type(layer_class.__name__, (layer_class,), {"__call__": call_layer}))


def _intercept_nnx_layers(adapter: NNXAdapter, interceptor: _Interceptor) -> NNXAdapter:
    """Return a copy of `adapter` whose NNX layers call `interceptor`. The user's module is not modified."""

    class InterceptedAdapter(NNXAdapter):
        @nn.nowrap
        def merge(self, variables: Variables, key: jax.Array | None = None) -> nnx.Module:
            module = super().merge(variables, key)
            for path, layer in list(nnx.iter_modules(module)):
                if path and callable(layer):
                    _intercept_nnx_layer(".".join(map(str, path)), layer, interceptor)
            return module

    names = [entry.name for entry in dataclasses.fields(adapter) if entry.name != "parent"]
    return InterceptedAdapter(**{name: getattr(adapter, name) for name in names})


def trace_flax(network: NetworkAdapter, variables: Variables, image: np.ndarray, train: bool) -> Trace:
    """Return the trace of a linen or NNX network on `image` [B, H, W, C], computed on the CPU with stock kernels."""
    trace = Trace()

    def record_call(name: str, layer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if isinstance(layer, nn.Dropout | nnx.Dropout):
            if train and layer.rate:
                trace.dropout_rates.add(layer.rate)
            return args[0] if args else kwargs["inputs"]
        if isinstance(layer, FLAX_ATTENTION_CLASSES) and layer.dropout_rate:
            if train:
                trace.dropout_rates.add(layer.dropout_rate)
            object.__setattr__(layer, "dropout_rate", 0.0)  # `layer` is a copy that `apply` made
        call = LayerCall(layer, _convert_to_numpy(args[0]) if args else None)
        trace.calls.setdefault(name, call)
        output = method(*args, **kwargs)
        call.output = _convert_to_numpy(output)
        return output

    def intercept_linen_method(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        return record_call(".".join(context.module.path), context.module, method, args, kwargs)

    if isinstance(network.module, NNXAdapter):
        network = dataclasses.replace(network, module=_intercept_nnx_layers(network.module, record_call))
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu), ops.use_kernels("stock"), nn.intercept_methods(intercept_linen_method):
        x = jax.numpy.asarray(image)
        output = network.apply_training(variables, x, jax.random.key(0))[0] if train else network.apply(variables, x)
    trace.output = np.asarray(output)
    return trace


def _convert_torch_activation(layer: torch.nn.Module, value: Any) -> np.ndarray | None:
    """Convert an input or an output of `layer`. Attention's becomes [B, L, C], without the attention weights."""
    if not isinstance(layer, torch.nn.MultiheadAttention):
        return _convert_to_numpy(value)
    tokens = value[0] if isinstance(value, tuple) else value
    return _convert_to_numpy(tokens if layer.batch_first else tokens.movedim(0, -2))


def _get_torch_dropout_rate(layer: torch.nn.Module) -> float:
    if isinstance(layer, torch.nn.MultiheadAttention):
        return layer.dropout
    return layer.p if isinstance(layer, torch.nn.Dropout | torch.nn.Dropout2d) else 0


def trace_torch(twin: torch.nn.Module, image: np.ndarray, train: bool) -> Trace:
    """Return the trace of `twin` on `image` [B, H, W, C]. Its buffers are restored, but its mode is not."""
    trace = Trace()
    layer_names = {layer: name for name, layer in twin.named_modules()}
    initial_buffers = {name: buffer.clone() for name, buffer in twin.named_buffers()}

    def record_input(layer: torch.nn.Module, args: Any) -> None:
        name = layer_names[layer]
        trace.calls.setdefault(name, LayerCall(layer, _convert_torch_activation(layer, args[0]) if args else None))
        if isinstance(layer, torch.nn.MultiheadAttention):  # it applies its projections without calling a layer
            for projection in (*INPUT_PROJECTIONS, "out_proj"):
                trace.calls.setdefault(join_names(name, projection), LayerCall(layer, None))

    def record_output(layer: torch.nn.Module, args: Any, output: Any) -> None:
        call = trace.calls[layer_names[layer]]
        if call.output is None:
            call.output = _convert_torch_activation(layer, output)

    hooks = []
    for layer in twin.train(train).modules():
        hooks += [layer.register_forward_pre_hook(record_input), layer.register_forward_hook(record_output)]
        dropout_rate = _get_torch_dropout_rate(layer)
        if train and dropout_rate:
            trace.dropout_rates.add(dropout_rate)
            layer.eval()
    try:
        with torch.no_grad():
            trace.output = _convert_to_numpy(twin(torch.tensor(image).permute(0, 3, 1, 2).contiguous()))
    finally:
        for hook in hooks:
            hook.remove()
        twin.load_state_dict(initial_buffers, strict=False)
    return trace
