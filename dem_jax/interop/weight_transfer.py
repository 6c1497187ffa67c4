"""Copies any Flax network's weights into its PyTorch twin, and checks that the two compute the same function."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
import torch
from flax import nnx, traverse_util

from dem_jax._internal.torch_names import TORCH_NAMES
from dem_jax.errors import InputError
from dem_jax.interop.tracing import (
    FLAX_ATTENTION_CLASSES,
    INPUT_PROJECTIONS,
    Trace,
    join_names,
    trace_flax,
    trace_torch,
)
from dem_jax.models.adapter import NetworkAdapter, Variables

_TOLERANCE = 2e-3  # relative to the largest absolute value


class _Weight(NamedTuple):
    layer: str
    leaf: str
    value: Any
    is_buffer: bool = False

    @property
    def qualified_name(self) -> str:
        return join_names(self.layer, self.leaf)

    def __str__(self) -> str:
        return f"{self.qualified_name} {list(self.value.shape)}"


def _flatten_feature_axes(weight: _Weight, flax_layer: Any) -> _Weight:
    """Return the weight of a general dense layer, as in attention, with one input axis and one output axis."""
    if not isinstance(flax_layer, nn.DenseGeneral | nnx.LinearGeneral):
        return weight
    features = flax_layer.features if isinstance(flax_layer, nn.DenseGeneral) else flax_layer.out_features
    shape = (-1, math.prod(np.atleast_1d(features).tolist())) if weight.leaf == "kernel" else (-1,)
    return weight._replace(value=np.reshape(weight.value, shape))


def _list_flax_weights(variables: Variables, trace: Trace) -> list[_Weight]:
    weights = []
    for path, value in traverse_util.flatten_dict(variables).items():
        weight = _Weight(".".join(path[1:-1]), path[-1], value)
        call = trace.calls.get(weight.layer)
        weights.append(_flatten_feature_axes(weight, call.layer if call else None))
    return weights


def _split_input_projections(weight: _Weight) -> list[_Weight]:
    """Return views of a weight of `MultiheadAttention`, as the weights of a linear layer for each projection."""
    if weight.leaf in ("in_proj_weight", "in_proj_bias"):
        leaf = weight.leaf.removeprefix("in_proj_")
        parts = zip(INPUT_PROJECTIONS, weight.value.chunk(3), strict=True)
        return [_Weight(join_names(weight.layer, name), leaf, part) for name, part in parts]
    for name in INPUT_PROJECTIONS:
        if weight.leaf == f"{name[0]}_proj_weight":  # not packed, because `kdim` or `vdim` is set
            return [_Weight(join_names(weight.layer, name), "weight", weight.value)]
    return [weight]


def _list_torch_weights(twin: torch.nn.Module) -> list[_Weight]:
    """Return the floating-point state of `twin`. The values share its memory."""
    parameter_names = dict(twin.named_parameters()).keys()
    weights = []
    for key, value in twin.state_dict().items():
        if not value.is_floating_point():
            continue
        layer, _, leaf = key.rpartition(".")
        weight = _Weight(layer, leaf, value, is_buffer=key not in parameter_names)
        is_attention = isinstance(twin.get_submodule(layer), torch.nn.MultiheadAttention)
        weights += _split_input_projections(weight) if is_attention else [weight]
    return weights


def _sort_by_first_use(weights: list[_Weight], trace: Trace) -> list[_Weight]:
    """Sort by the layers' call order, and then by descending rank, because a kernel identifies its layer best."""
    call_order = {name: index for index, name in enumerate(trace.calls)}
    return sorted(weights, key=lambda weight: (call_order.get(weight.layer, len(call_order)), -weight.value.ndim))


def _convert_weight_layout(
    weight: _Weight, flax_layer: Any, target: _Weight, twin: torch.nn.Module
) -> np.ndarray | None:
    """Return the Flax `weight` in the layout of the PyTorch weight `target`, or None if they are incompatible."""
    if TORCH_NAMES.get(weight.leaf, target.leaf) != target.leaf:
        return None
    value = np.asarray(weight.value)
    target_shape = tuple(target.value.shape)
    if weight.leaf == "kernel" and value.ndim == 4:
        is_transposed = isinstance(flax_layer, nn.ConvTranspose | nnx.ConvTranspose)
        if is_transposed != isinstance(twin.get_submodule(target.layer), torch.nn.ConvTranspose2d):
            return None
        needs_flip = is_transposed and not flax_layer.transpose_kernel
        value = value[::-1, ::-1].transpose(2, 3, 0, 1) if needs_flip else value.transpose(3, 2, 0, 1)
    elif weight.leaf == "kernel":
        value = value.T
    elif value.ndim >= 3 and np.squeeze(value).shape != np.squeeze(target.value.detach().numpy()).shape:
        value = np.moveaxis(value, -1, -3)  # HWC to CHW, as for a position embedding
    is_compatible = [n for n in value.shape if n > 1] == [n for n in target_shape if n > 1]
    return value.reshape(target_shape) if is_compatible else None


def _normalize_name(name: str) -> str:
    """Drop case and separators, so that `Layers_0` equals `layers.0`."""
    return re.sub(r"[\W_]", "", name).lower()


def _copy_weights(variables: Variables, twin: torch.nn.Module, flax_trace: Trace, torch_trace: Trace) -> dict[str, str]:
    """Copy `variables` into `twin`, matching by name, and the remainder by order of first use.

    Returns:
        The name of the PyTorch layer for each Flax layer.
    """
    flax_weights = _sort_by_first_use(_list_flax_weights(variables, flax_trace), flax_trace)
    torch_weights = _sort_by_first_use(_list_torch_weights(twin), torch_trace)
    layer_mapping: dict[str, str] = {}

    def assign_weight(weight: _Weight, is_candidate: Callable[[_Weight], bool]) -> bool:
        """Copy `weight` into the first compatible candidate, and return whether there was one."""
        call = flax_trace.calls.get(weight.layer)
        flax_layer = call.layer if call else None
        for index, target in enumerate(torch_weights):
            value = _convert_weight_layout(weight, flax_layer, target, twin) if is_candidate(target) else None
            if value is not None:
                target.value.copy_(torch.tensor(value.astype(np.float32)))
                del torch_weights[index]
                layer_mapping.setdefault(weight.layer, target.layer)
                return True
        return False

    def assign_by_name(weight: _Weight) -> bool:
        name = _normalize_name(weight.layer + TORCH_NAMES.get(weight.leaf, weight.leaf))
        return assign_weight(weight, lambda target: _normalize_name(target.qualified_name) == name)

    def assign_by_order(weight: _Weight) -> bool:
        # The weights of a stock layer all go to one layer, so that a missing bias is not matched in the next layer.
        torch_layer = layer_mapping.get(weight.layer) if weight.leaf in TORCH_NAMES else None
        return assign_weight(weight, lambda target: torch_layer in (None, target.layer))

    flax_weights = [weight for weight in flax_weights if not assign_by_name(weight)]
    flax_weights = [weight for weight in flax_weights if not assign_by_order(weight)]
    torch_parameters = [weight for weight in torch_weights if not weight.is_buffer]
    unmatched = [
        f"{framework}'s {weights[0]}"
        for framework, weights in (("Flax", flax_weights), ("PyTorch", torch_parameters))
        if weights
    ]
    if unmatched:
        raise InputError(f"the two networks have different weights: nothing matches {' or '.join(unmatched)}")
    for name, call in flax_trace.calls.items():
        torch_layer = layer_mapping.get(join_names(name, "query"), "").rpartition(".")[0]
        if torch_layer and isinstance(call.layer, FLAX_ATTENTION_CLASSES):
            layer_mapping[name] = torch_layer
    return layer_mapping


def _describe_difference(flax_value: np.ndarray | None, torch_value: np.ndarray | None) -> str:
    """Return how the two values differ, or "" if they agree within the tolerance or either is None."""
    if flax_value is None or torch_value is None:
        return ""
    if torch_value.ndim == 4 and torch_value.shape != flax_value.shape == np.moveaxis(torch_value, -1, 1).shape:
        torch_value = np.moveaxis(torch_value, -1, 1)  # the tensor was already NHWC, so undo the trace's transpose
    if flax_value.squeeze().shape != torch_value.squeeze().shape:
        return f"in shape, {list(flax_value.shape)} against {list(torch_value.shape)}"
    error = np.abs(flax_value.squeeze() - torch_value.squeeze()).max() / max(np.abs(flax_value).max(), 1e-30)
    return "" if error <= _TOLERANCE else f"by {error:.1%}"


def _find_first_divergence(flax_trace: Trace, torch_trace: Trace, layer_mapping: dict[str, str]) -> str:
    """Return a phrase that names the first layer whose inputs or outputs differ between the traces."""
    previous_label = "the input"
    for name, flax_call in flax_trace.calls.items():
        if not name or layer_mapping.get(name) not in torch_trace.calls:
            continue
        torch_call = torch_trace.calls[layer_mapping[name]]
        label = f"Flax's {name} (PyTorch's {layer_mapping[name]})"
        input_difference = _describe_difference(flax_call.input, torch_call.input)
        if input_difference:
            return f"between {previous_label} and {label}, whose inputs differ {input_difference}"
        output_difference = _describe_difference(flax_call.output, torch_call.output)
        if output_difference:
            return f"at {label}, whose outputs differ {output_difference}"
        previous_label = label
    output_difference = _describe_difference(flax_trace.output, torch_trace.output)
    return f"after {previous_label}, and their outputs differ {output_difference}"


def transfer_weights(
    network: NetworkAdapter, variables: Variables, twin: torch.nn.Module, image: np.ndarray, train: bool
) -> bool:
    """Copy `variables` into `twin` in place, and check that both networks agree on `image` [B, H, W, C].

    Returns:
        Whether the networks use dropout.

    Raises:
        InputError: If their weights, outputs or dropout rates differ.
    """
    flax_trace = trace_flax(network, variables, image, train)
    try:
        initial_trace = trace_torch(twin, image, train)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the PyTorch network fails on an NCHW input of {image.shape[-1]} channels: {error}"
        ) from error
    if initial_trace.output is None:
        raise InputError(f"the PyTorch network {type(twin).__name__} must return one tensor")
    layer_mapping = _copy_weights(variables, twin, flax_trace, initial_trace)
    torch_trace = trace_torch(twin, image, train)
    if _describe_difference(flax_trace.output, torch_trace.output):
        divergence = _find_first_divergence(flax_trace, torch_trace, layer_mapping)
        raise InputError(f"the two networks compute different things: they diverge {divergence}")
    if flax_trace.dropout_rates != torch_trace.dropout_rates:
        raise InputError(
            f"the two networks differ in their dropout: {sorted(flax_trace.dropout_rates) or 'none'} in Flax, "
            f"and {sorted(torch_trace.dropout_rates) or 'none'} in PyTorch"
        )
    return bool(flax_trace.dropout_rates)
