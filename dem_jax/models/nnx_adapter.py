"""Presents an NNX module as a linen module, so that every command calls both in one way."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array, lax

from dem_jax import ops
from dem_jax.errors import ConfigError
from dem_jax.models.adapter import Variables
from dem_jax.ops.cpu.convolution import convolve_on_cpu

_COLLECTION_FILTERS = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "state": ...}
_DECLARED_ATTRIBUTES = ("radius", "stride", "scale", "fast")
_MODE_KEYWORDS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def _flatten_state(state: Any) -> dict[tuple[str, ...], Any]:
    """Return the arrays of `state` by path, in tree order."""
    leaves = jax.tree.leaves_with_path(state)
    return {tuple(str(entry.key) for entry in path if hasattr(entry, "key")): leaf for path, leaf in leaves}


def _extract_variables(module: nnx.Module) -> Variables:
    """Return the linen collections of `module`. Its random state is not among them."""
    _, *states = nnx.state(module, nnx.RngState, *_COLLECTION_FILTERS.values())
    collections = zip(_COLLECTION_FILTERS, map(_flatten_state, states), strict=True)
    return {name: traverse_util.unflatten_dict(arrays) for name, arrays in collections if arrays}


@dataclass(frozen=True)
class _Instance:
    """A module that the user built. Two are equal if their graphs are, whatever their weights."""

    module: nnx.Module = field(compare=False)
    graphdef: Any


class NNXAdapter(nn.Module):
    """A linen module whose variables are those of an NNX module.

    Attributes:
        source_class: The NNX class.
        arguments: The keyword arguments of its constructor other than `rngs`, as (name, value) pairs.
        instance: A built module, which supplies the graph and the initial weights in place of the constructor.
        dtype: If set, the constructor's argument `dtype`.
    """

    source_class: type
    arguments: tuple[tuple[str, Any], ...] = ()
    instance: _Instance | None = None
    dtype: Any = None
    radius: int | None = None
    stride: int = 1
    scale: int = 1
    fast: bool = True

    @nn.nowrap
    def _construct_module(self, key: Array) -> nnx.Module:
        parameters = inspect.signature(self.source_class.__init__).parameters  # type: ignore[misc]
        if self.dtype and (self.instance or "dtype" not in parameters):
            raise ConfigError(
                f"dtype={self.dtype!r} requires an NNX class whose constructor takes `dtype`; "
                f"{self.source_class.__name__} is {'an instance' if self.instance else 'not one'}"
            )
        if self.instance:
            return self.instance.module
        arguments = dict(self.arguments) | ({"dtype": self.dtype} if self.dtype else {})
        return self.source_class(**arguments, **{"rngs": nnx.Rngs(key)} if "rngs" in parameters else {})

    @nn.nowrap
    def merge(self, variables: Variables, key: Array | None = None) -> nnx.Module:
        """Return the NNX module with `variables` as its weights, and with its random streams derived from `key`."""
        template = (
            self._construct_module(jax.random.key(0))
            if self.instance
            else nnx.eval_shape(self._construct_module, jax.random.key(0))
        )
        parts: Any = nnx.split(template, nnx.RngState, *_COLLECTION_FILTERS.values())
        graphdef, rng_state, *states = parts
        key = jax.random.key(0) if key is None else key
        rng_leaves = [
            jax.random.fold_in(key, index) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else jnp.zeros_like(leaf)
            for index, leaf in enumerate(jax.tree.leaves(rng_state))
        ]
        rng_leaves = [
            jax.random.split(new, old.shape) if new.shape != old.shape else new
            for new, old in zip(rng_leaves, jax.tree.leaves(rng_state), strict=True)
        ]
        filled_states = [jax.tree.unflatten(jax.tree.structure(rng_state), rng_leaves)]
        for name, state in zip(_COLLECTION_FILTERS, states, strict=True):
            arrays = traverse_util.flatten_dict(variables.get(name, {}))
            leaves = [jnp.asarray(arrays[path]) for path in _flatten_state(state)]
            filled_states.append(jax.tree.unflatten(jax.tree.structure(state), leaves))
        return nnx.merge(graphdef, *filled_states)

    def _store_variables(self, variables: Variables) -> None:
        for collection, entries in variables.items():
            for name, value in entries.items() if self.is_mutable_collection(collection) else ():
                self.put_variable(collection, name, value)

    def __call__(self, image: Array, train: bool = False, **kwargs: Any) -> Any:
        if self.is_initializing():
            self._store_variables(_extract_variables(self._construct_module(self.make_rng("params"))))
        module = self.merge(dict(self.variables), self.make_rng("dropout") if self.has_rng("dropout") else None)
        if train:
            module.train()
        else:
            module.eval()
        for _, layer in nnx.iter_modules(module) if ops.get_kernels() == "cpu" else ():
            if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is lax.conv_general_dilated:
                layer.conv_general_dilated = convolve_on_cpu
        parameters = inspect.signature(self.source_class.__call__).parameters
        kwargs |= {name: value == train for name, value in _MODE_KEYWORDS.items()}
        if "rngs" in parameters:
            kwargs["rngs"] = nnx.Rngs(self.make_rng("dropout") if self.has_rng("dropout") else 0)
        outputs = module(image, **{name: value for name, value in kwargs.items() if name in parameters})
        nnx.pop(module, nnx.Intermediate)
        if train:
            self._store_variables({name: x for name, x in _extract_variables(module).items() if name != "params"})
        return outputs


def list_constructor_defaults(module_class: type) -> dict[str, Any]:
    """Return the default of each constructor parameter that has one, other than `rngs` and `dtype`."""
    parameters = inspect.signature(module_class.__init__).parameters.values()  # type: ignore[misc]
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in ("rngs", "dtype")}


def adapt_nnx_module(source: Any, arguments: Mapping[str, Any] | None = None) -> NNXAdapter:
    """Return the adapter of an NNX instance, or of an NNX class with its constructor's `arguments`."""
    if isinstance(source, type):
        adapter = NNXAdapter(source, tuple((arguments or {}).items()))
        source = nnx.eval_shape(adapter._construct_module, jax.random.key(0))
    else:
        adapter = NNXAdapter(type(source), instance=_Instance(source, nnx.graphdef(source)))
    declared: dict[str, Any] = {name: getattr(source, name, None) for name in _DECLARED_ATTRIBUTES}
    return adapter.clone(**{name: declared[name] for name in declared if type(declared[name]) in (int, bool)})


def has_default_graph(adapter: NNXAdapter) -> bool:
    """Return whether the constructor's defaults rebuild the adapter's instance, so that its class identifies it."""
    assert adapter.instance
    try:
        rebuilt = nnx.eval_shape(NNXAdapter(adapter.source_class)._construct_module, jax.random.key(0))
    except TypeError:  # the constructor has a required argument
        return False
    shapes = [jax.tree.map(jnp.shape, _extract_variables(module)) for module in (rebuilt, adapter.instance.module)]
    return shapes[0] == shapes[1] and nnx.graphdef(rebuilt) == adapter.instance.graphdef
