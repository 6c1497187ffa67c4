"""A network as a config names it: a built-in one, or the user's linen or NNX module. This imports no user code."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pydantic

from dem_jax.config.values import REFERENCE, Section
from dem_jax.errors import ConfigError, ModelError
from dem_jax.models import acceleration
from dem_jax.models.registry import find_network_class

UNSET = "<none>"
# Limits on the integer fields of a built-in network.
_MAX_FIELD_VALUES = {"units": 256, "layers": 256, "guide_layers": 256, "steps": 256, "context": 256, "scale": 64}
_MAX_WIDTH = 16_384
_MAX_LEVEL_COUNT = 12
_RUNTIME_FIELDS = ("dtype", "axis_name")  # set by the trainer, and not stored for a built-in network


def _get_script_name() -> str:
    """Return the name under which another process would import the running script."""
    main = sys.modules["__main__"]
    return main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", "__main__")).stem


def find_imported_object(reference: str) -> Any:
    """Return the object `module:name` if its module is already imported, or None. No lazy import is triggered."""
    module, _, name = reference.partition(":")
    value: Any = sys.modules.get(module) or (sys.modules["__main__"] if module == _get_script_name() else None)
    for part in name.split("."):
        value = inspect.getattr_static(value, part, None)
    return value


def is_nnx_module(value: Any) -> bool:
    """Return whether `value` is an NNX module or a class of one, without importing NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(value if isinstance(value, type) else type(value), nnx.Module)


def convert_to_linen(value: Any) -> nn.Module:
    """Return a linen module unchanged, and an NNX module or class behind an `NNXAdapter`."""
    if is_nnx_module(value):
        return _construct_nnx_module(value, {})
    if not isinstance(value, nn.Module):
        raise ConfigError(f"model must be an instance of flax.linen.Module, or an NNX module or class; got {value!r}")
    return value


def _construct_nnx_module(source: Any, arguments: Mapping[str, Any]) -> nn.Module:
    from dem_jax.models.nnx_adapter import adapt_nnx_module

    try:
        return adapt_nnx_module(source, arguments)
    except TypeError as error:
        raise ConfigError(f"cannot build {source.__name__}: {error}") from error


def _list_fields(network: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(network) if field.init and field.name not in ("parent", "name")]


def _convert_to_json(value: Any) -> Any:
    """Return a field's value as JSON data, or raise TypeError."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if type(value) in (list, tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, np.dtype | type) and jnp.issubdtype(value, jnp.floating):
        return jnp.dtype(value).name
    raise TypeError


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _validate_builtin_settings(network_class: Any, raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return `raw` with every default filled in, so that a saved model survives a change of default."""
    fields: dict[str, Any] = {
        field.name: (field.type, field.default)
        for field in _list_fields(network_class)
        if field.name not in _RUNTIME_FIELDS
    }
    settings = dict(pydantic.create_model("Settings", __base__=Section, name=(str, ...), **fields)(**raw))
    for key, (_, default) in fields.items():
        numbers = settings[key] if isinstance(settings[key], tuple) else [settings[key]]
        min_value = 1 if default else 0
        max_value = _MAX_FIELD_VALUES.get(key, _MAX_WIDTH)
        if not 0 < len(numbers) <= _MAX_LEVEL_COUNT:
            raise ValueError(f"{key} must hold from 1 to {_MAX_LEVEL_COUNT} numbers; got {len(numbers)}")
        if any(type(number) is int and not min_value <= number <= max_value for number in numbers):
            raise ValueError(f"{key} must be from {min_value} to {max_value:,}; got {settings[key]}")
    network_class(**{key: settings[key] for key in fields})  # runs the class's own checks
    return settings


def _describe_module(module: Any) -> tuple[type, dict[str, Any], bool]:
    """Return the user's class, the arguments that JSON can store, and whether those suffice to rebuild `module`."""
    if hasattr(module, "source_class"):
        from dem_jax.models.nnx_adapter import has_default_graph, list_constructor_defaults

        network_class = module.source_class
        defaults = list_constructor_defaults(network_class)
        is_complete = not module.instance or has_default_graph(module)
        arguments = defaults | dict(module.arguments) if is_complete else {}
    else:
        network_class = next(base for base in type(module).__mro__ if base.__module__ != acceleration.__name__)
        defaults = {field.name: field.default for field in _list_fields(module)}
        is_complete = True
        arguments = {name: getattr(module, name) for name in defaults}
    settings = {}
    for name, value in arguments.items():
        try:
            settings[name] = _convert_to_json(value)
        except TypeError:
            is_complete &= value is defaults.get(name)
    return network_class, settings, is_complete


class NetworkConfig(Section, extra="allow", frozen=True):
    """A network's name, and values for its fields. A name in angle brackets cannot be rebuilt from a file."""

    name: str
    _module: nn.Module | None = None  # kept once it is given or built, so that a pickled model includes it

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _parse_network(cls, raw: Any, parse: Any) -> Self:
        if isinstance(raw, nn.Module) or is_nnx_module(raw):
            return cls.from_module(convert_to_linen(raw))
        name = raw.get("name") if isinstance(raw, Mapping) else None
        if isinstance(name, str) and not (REFERENCE.fullmatch(name) or name.startswith("<")):
            network_class = find_network_class(name)
            if not network_class:
                raise ValueError(f"there is no network named {name!r}; name one of your own as module:Class")
            raw = _validate_builtin_settings(network_class, raw)
        return parse(raw)

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """Describe `module` as far as a file can, and keep the module itself."""
        network_class, settings, is_complete = _describe_module(module)
        module_name = network_class.__module__
        file_stem = module_name.rpartition(".")[2]
        if is_complete and find_network_class(file_stem) is network_class:
            name = file_stem
            settings = {key: value for key, value in settings.items() if key not in _RUNTIME_FIELDS}
        else:
            name = f"{_get_script_name() if module_name == '__main__' else module_name}:{network_class.__qualname__}"
            if not (is_complete and REFERENCE.fullmatch(name) and find_imported_object(name) is network_class):
                name = f"<{network_class.__name__}>"
        config = cls.model_validate({**settings, "name": name})
        config._module = module  # type: ignore[misc]
        return config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkConfig) and self.model_dump(mode="json") == other.model_dump(mode="json")

    @property
    def is_builtin(self) -> bool:
        """Whether the network is built in."""
        return self.name.isidentifier()

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def _find_class(self) -> Any:
        if self.is_builtin:
            return find_network_class(self.name)
        if self.name == UNSET:
            raise ConfigError("model: the config names no network; add that key, set train.init, or pass model=")
        if self.name.startswith("<"):
            raise ModelError(f"the network {self.name[1:-1]} cannot be rebuilt from a file; in Python, pass model=")
        network_class = find_imported_object(self.name)
        if network_class is None:
            module = self.name.partition(":")[0]
            raise ModelError(f"the network {self.name} is not loaded; pass --import {module}, or in Python model=")
        if not (
            isinstance(network_class, type) and (issubclass(network_class, nn.Module) or is_nnx_module(network_class))
        ):
            raise ModelError(f"{self.name} is not a class of flax.linen.Module or flax.nnx.Module")
        return network_class

    def _construct_module(self) -> nn.Module:
        network_class = self._find_class()
        settings = {key: _convert_lists_to_tuples(value) for key, value in self.settings.items()}
        if is_nnx_module(network_class):
            return _construct_nnx_module(network_class, settings)
        for field in _list_fields(network_class):
            if field.type in (bool, int, float) and isinstance(settings.get(field.name), str):
                raise ConfigError(f"{self.name}: {field.name} must be of the type {field.type.__name__}")  # type: ignore[union-attr]
        try:
            return network_class(**settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"cannot build {self.name}: {error}") from error

    def build_module(self, **overrides: Any) -> nn.Module:
        """Return the linen module, with those of `overrides` for which it has a field."""
        if self._module is None:
            self._module = self._construct_module()  # type: ignore[misc]
        field_names = {field.name for field in _list_fields(self._module)}
        changes = {key: value for key, value in overrides.items() if key in field_names}
        return self._module.clone(**changes) if changes else self._module
