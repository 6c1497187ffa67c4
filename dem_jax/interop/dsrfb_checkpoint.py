"""Reads a checkpoint of the DSRFB authors' code, without running anything that is in it."""

import io
import itertools
import pickle
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flax import traverse_util

from dem_jax.config import parse_config
from dem_jax.errors import ModelError
from dem_jax.serialization.model_file import Model

_CARD = {
    "description": "DSRFB, converted from a checkpoint of its authors' code.",
    "licence": "That of the checkpoint.",
    "limits": "The paper trains it on mountains, from 15 m to 2 m. On other DEMs it can be worse than cubic.",
}


class _IgnoredObject:
    """Replaces the NumPy values in the training records, so that NumPy does not unpickle them."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_NUMPY_GLOBALS = ["numpy.dtype", "numpy.ndarray"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")
]
_ALLOWED_GLOBALS = (
    "collections.OrderedDict",
    "_codecs.encode",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
)
# A file in the format before PyTorch 1.6 starts with its magic number, pickled. These bytes follow the protocol number.
_LEGACY_SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:]
_PARAMETER_SUFFIXES = {"kernel": "0.weight", "bias": "0.bias", "slope": "1.weight"}


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the globals that build a state dict. `torch.load` resolves the storage types itself."""

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name in _NUMPY_GLOBALS:
            return _IgnoredObject
        if qualified_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the global {qualified_name} is not allowed")
        return super().find_class(module, name)


def _load_checkpoint(content: bytes) -> Any:
    # From a buffer, `torch.load` does not try to extract the file as a tar archive.
    buffer = io.BytesIO(content)
    if not content.startswith(_LEGACY_SIGNATURE, 2):
        with torch.serialization.safe_globals([(_IgnoredObject, name) for name in _NUMPY_GLOBALS]):
            return torch.load(buffer, "cpu", weights_only=True)
    # `weights_only` rejects the legacy format, so every pickle in the file goes through `_RestrictedUnpickler`.
    restricted_pickle = types.SimpleNamespace(
        __name__="restricted_pickle",
        Unpickler=_RestrictedUnpickler,
        load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
    )
    return torch.load(buffer, "cpu", pickle_module=restricted_pickle, weights_only=False)


def _read_state_dict(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    content = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = _load_checkpoint(content)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} holds more than weights, is damaged, or is no PyTorch checkpoint; nothing in it was run"
        ) from None
    except Exception as error:  # a damaged archive may raise any exception
        raise ModelError(f"{path} is damaged, or is no PyTorch checkpoint ({type(error).__name__})") from None
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, Mapping) else {}
    if not isinstance(state, Mapping):
        return {}
    return {
        str(key).removeprefix("module."): value.detach().float().numpy()
        for key, value in state.items()
        if torch.is_tensor(value)
    }


def _list_layers(unit_count: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the name of each layer in the checkpoint, with its path in the Flax parameters."""
    yield from [("conv_in", ("extract",)), ("feat_in", ("extract_compress",)), ("out", ("reconstruct",))]
    yield "conv_out", ("residual",)
    yield from ((f"block.{name}", ("feedback", name)) for name in ("compress_in", "compress_out"))
    for index in range(unit_count):
        direction = "down" if index % 2 else "up"
        yield f"block.{direction}Blocks.{index // 2}", ("feedback", f"unit_{index + 1}")
        if index >= 2:
            yield f"block.{direction}tranBlocks.{index // 2 - 1}", ("feedback", f"compress_{index + 1}")


def read_checkpoint(path: Path) -> Model:
    """Return a DSRFB model with the width, depth and weights of the checkpoint, and the paper's number of steps."""
    state = _read_state_dict(path)
    unit_count = 2 * next(index for index in itertools.count() if f"block.upBlocks.{index}.0.weight" not in state)
    if not unit_count or state.get("feat_in.0.bias", np.empty(())).ndim != 1:
        raise ModelError(f"{path} is not a checkpoint of the DSRFB authors' network")
    network: dict[str, Any] = {"name": "dsrfb", "features": len(state["feat_in.0.bias"]), "units": unit_count}
    config = parse_config({"task": "terrain", "model": network, "data": {"ratio": [7.5, 7.5]}, "card": _CARD}, path)
    params = traverse_util.flatten_dict(config.get_network().infer_shapes(8)[1]["params"])
    for torch_layer, flax_path in _list_layers(unit_count):
        for key in [key for key in params if key[: len(flax_path)] == flax_path]:
            name = f"{torch_layer}.{_PARAMETER_SUFFIXES[key[-1]]}"
            shape = params[key].shape[::-1] or (1,)
            value = state.pop(name, None)
            if value is None or value.shape != shape or not np.isfinite(value).all():
                raise ModelError(
                    f"{path} does not fit DSRFB: {name} must hold finite numbers in the shape {list(shape)}"
                )
            if "tran" in torch_layer and value.ndim == 4:
                # The checkpoint concatenates the oldest level first, and the Flax module the newest.
                value = value.reshape(len(value), -1, len(value))[:, ::-1].reshape(shape)
            params[key] = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.reshape(params[key].shape)
    unused_names = [name for name in state if not name.startswith("interpolate_conv.")]
    if unused_names:
        raise ModelError(f"{path} does not fit DSRFB, which has no parameter for {unused_names[0]}")
    return Model(config, {"model": {"params": traverse_util.unflatten_dict(params)}})
