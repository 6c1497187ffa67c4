"""The built-in networks in idiomatic PyTorch, NCHW, with the layer names of their Flax originals."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.torch_names import TORCH_NAMES
from dem_jax.interop.twins import buildings, compact, dino, terrain

Module = nn.Module
_TWIN_CLASSES: dict[str, Any] = {
    "dsrfb": terrain.DSRFB,
    "fcnd": terrain.FCN,
    "fcn": terrain.FCN,
    "compact": compact.Compact,
    "unet": buildings.UNet,
    "resunet": buildings.ResUNet,
    "hed": functools.partial(buildings.VGG, decoder=False),
    "ma_fcn": functools.partial(buildings.VGG, decoder=True),
    "dinounet": dino.DinoUNet,
}
_LEAF_NAMES = TORCH_NAMES | {"slope": "prelu.weight"}


def convert_to_state_dict(twin: nn.Module, variables: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the Flax `variables` as a state dict for `twin`, with PyTorch's names and layouts."""
    from flax import traverse_util  # imported here, so that a process that only runs a twin does not load JAX

    state = {}
    layers = dict(twin.named_modules())
    for (collection, *path, leaf), value in traverse_util.flatten_dict(variables).items():
        path = [collection, *path[1:]] if collection == "backbone" else path
        if leaf == "kernel" and isinstance(layers[".".join(path[:-1])], nn.ConvTranspose2d):
            path = path[:-1]
            value = value.reshape(value.shape[2], 2, 2, -1).transpose(0, 3, 1, 2)
        elif leaf == "kernel":
            value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        state[".".join([*path, _LEAF_NAMES.get(leaf, leaf)])] = torch.tensor(np.atleast_1d(value).copy())
    return state


def create_twin(name: str, fields: Mapping[str, Any], bands: int, variables: Mapping[str, Any]) -> nn.Module:
    """Return the twin of the built-in network `name`, with its Flax `fields`, `bands` input channels and weights."""
    twin = _TWIN_CLASSES[name](bands=bands, **fields)
    twin.load_state_dict(convert_to_state_dict(twin, variables))
    return twin


def load(path: StrPath, role: str = "model") -> nn.Module:
    """Return the network `role`, in evaluation mode, from a `.pt` file that `dem-jax convert` wrote."""
    saved = torch.load(expand_path(path), weights_only=True)[role]
    twin = _TWIN_CLASSES[saved["name"]](**saved["fields"])
    twin.load_state_dict(saved["state_dict"])
    return twin.eval()
