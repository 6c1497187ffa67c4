"""Initializes a network from a pretrained ResNet-18 or VGG-16, or from the matching layers of a footprint model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from dem_jax._internal import hub
from dem_jax._internal.files import expand_path
from dem_jax._internal.torch_names import TORCH_NAMES
from dem_jax.config.buildings import BuildingsConfig
from dem_jax.errors import ModelError
from dem_jax.models.adapter import Variables
from dem_jax.serialization.model_file import WEIGHTS_DIRECTORY, read_model

type _FlatArrays = dict[str, np.ndarray]

_FIRST_KERNEL = "params/conv1/conv/kernel"
# The commits that are downloaded for these repositories unless `encoder` names a revision.
_PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}


def _locate_weights(source: str) -> Path:
    for path in expand_path(source), WEIGHTS_DIRECTORY / f"{source}.safetensors":
        if path.is_file():
            return path
    if source.endswith(".safetensors"):
        raise ModelError(f"encoder: {source}: no such file")
    repository, _, revision = source.partition("@")
    try:
        return hub.download_weights(repository, revision or _PINNED_REVISIONS.get(repository))
    except ModelError as error:
        raise ModelError(f"encoder: {error}") from error


def _read_weights(path: Path) -> _FlatArrays:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise ModelError(f"encoder: {path}: damaged, or not a safetensors file ({error})") from None


def _remap_extra_bands(kernel: np.ndarray, source_bands: Sequence[int], target_bands: Sequence[int]) -> np.ndarray:
    """Replace the input channels of `source_bands` in an HWIO `kernel` by those of `target_bands`, or by zeros."""
    colour, extra, others = np.split(kernel, [3, 3 + len(source_bands)], axis=2)
    band_kernels = {band: extra[:, :, index : index + 1] for index, band in enumerate(source_bands)}
    zeros = np.zeros_like(kernel[:, :, :1])
    return np.concatenate([colour, *(band_kernels.get(band, zeros) for band in target_bands), others], axis=2)


def _select_model_weights(
    initial_arrays: _FlatArrays, weights: _FlatArrays, path: Path, extra_bands: Sequence[int]
) -> _FlatArrays:
    """Return the `weights` that match in name and shape. Surplus input channels of the first kernel are dropped."""
    config = read_model(path, "buildings").config
    assert isinstance(config, BuildingsConfig)
    selected_arrays = {}
    for name, initial in initial_arrays.items():
        pretrained = weights.get(f"model/{name}")
        if pretrained is None:
            continue
        if name == _FIRST_KERNEL:
            pretrained = _remap_extra_bands(pretrained, config.data.extra_bands, extra_bands)[:, :, : initial.shape[2]]
        if pretrained.shape == initial.shape:
            selected_arrays[name] = pretrained.astype(initial.dtype)
    return selected_arrays


def _get_torchvision_name(name: str) -> str:
    """Return the name of a Flax variable in torchvision's ResNet or VGG.

    >>> _get_torchvision_name("batch_stats/layer2.0.downsample.0/norm/var")
    'layer2.0.downsample.1.running_var'
    >>> _get_torchvision_name("params/features.5/kernel")
    'features.5.weight'
    """
    _, layer, *submodules, leaf = name.split("/")
    if submodules == ["norm"]:
        layer = layer.replace("conv", "bn").replace("downsample.0", "downsample.1")
    return f"{layer}.{TORCH_NAMES.get(leaf, leaf)}"


def _select_torchvision_weights(initial_arrays: _FlatArrays, weights: _FlatArrays, source: str) -> _FlatArrays:
    """Return `weights` under Flax's names and in its layout, with zeros for the input channels after RGB."""
    selected_arrays = {}
    for name, initial in initial_arrays.items():
        pretrained = weights.get(_get_torchvision_name(name))
        if pretrained is None:
            continue
        if pretrained.ndim == 4:
            pretrained = pretrained.transpose(2, 3, 1, 0)
            if pretrained.shape[2] == 3:
                pretrained = np.pad(pretrained, [(0, 0), (0, 0), (0, max(initial.shape[2] - 3, 0)), (0, 0)])
        if pretrained.shape != initial.shape:
            raise ModelError(
                f"encoder: {source} is not a ResNet-18 or VGG-16 of this size; {name} has shape {pretrained.shape}, "
                f"expected {initial.shape}"
            )
        selected_arrays[name] = pretrained
    if not selected_arrays:
        raise ModelError(f"encoder: {source} has none of this model's layers; it suits `resunet`, `hed` or `ma_fcn`")
    return selected_arrays


def load_encoder(variables: Variables, source: str, extra_bands: Sequence[int] = ()) -> Variables:
    """Copy pretrained weights into the `variables` of a network whose first input channels are RGB.

    Args:
        variables: The network's initial variables.
        source: A footprint model; or weights with torchvision's names, as a safetensors file, a Hugging Face
            `repository`, or `repository@revision`.
        extra_bands: The network's `data.extra_bands`.

    Returns:
        Variables of the same structure. Layers that `source` lacks keep their initial values.
    """
    path = _locate_weights(source)
    weights = _read_weights(path)
    arrays = traverse_util.flatten_dict(variables, sep="/")
    if f"model/{_FIRST_KERNEL}" in weights:
        arrays |= _select_model_weights(arrays, weights, path, extra_bands)
    else:
        arrays |= _select_torchvision_weights(arrays, weights, source)
    return traverse_util.unflatten_dict(arrays, sep="/")
