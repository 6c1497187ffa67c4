"""Maps the network names that configs and model files store to the built-in classes."""

import importlib
import pkgutil

import flax.linen as nn

_PACKAGES = ("dem_jax.models.super_resolution", "dem_jax.models.segmentation", "dem_jax.models")


def find_network_class(name: str) -> type[nn.Module] | None:
    """Return the class `NETWORK` of the built-in module whose file stem is `name`, or None if there is none."""
    for package in _PACKAGES:
        modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
        if name in (module.name for module in modules):
            return getattr(importlib.import_module(f"{package}.{name}"), "NETWORK", None)
    return None
