"""Saves and loads a model: weights, config, card, format version and checksum in one safetensors file."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.config import Card, Config, NetworkConfig, parse_config
from dem_jax.errors import ModelError
from dem_jax.models.adapter import Variables

FORMAT = 2
FILE_NAME = "model.safetensors"
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"

Precision = Literal["float32", "tf32", "bfloat16"]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model. `model.network().apply(model.variables["model"], x)` runs it bare.

    Attributes:
        config: The config that it was trained with.
        variables: Flax variables under the config's key for each network: `model`, `edge_model`.
        precision: That of prediction. It is not stored.
    """

    config: Config
    variables: dict[str, Variables]
    precision: Precision = "float32"

    @property
    def card(self) -> Card:
        return self.config.card

    def network(self, role: str = "model", **overrides: Any) -> nn.Module:
        return self.config.get_network(role, **overrides).module

    def load_all_variables(self, role: str = "model") -> Variables:
        """Return the variables of `role`, with the frozen ones that a built-in network downloads."""
        return self.variables[role] | self.config.get_network(role).load_frozen_variables()

    @functools.cached_property
    def digest(self) -> str:
        """Changes whenever the weights or the config do."""
        return compute_checksum(_flatten_variables(self.variables), self.config.model_dump(mode="json"))


def compute_checksum(arrays: Arrays, header: Any = None) -> str:
    """Return the SHA-256 of `header` as JSON, then of each array's name, dtype, shape and bytes, sorted by name."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _flatten_variables(variables: dict[str, Variables]) -> Arrays:
    """Return the arrays by path. A slash in a name, such as SpectralNorm's, is written as %2F."""
    return {
        "/".join(part.replace("/", "%2F") for part in path): _convert_to_float32(np.array(value, order="C"))
        for path, value in traverse_util.flatten_dict(variables).items()
    }


def _unflatten_variables(arrays: Arrays) -> dict[str, Variables]:
    paths = {tuple(part.replace("%2F", "/") for part in key.split("/")): x for key, x in arrays.items()}
    return traverse_util.unflatten_dict({path: _convert_to_float32(x) for path, x in paths.items()})


def _convert_to_float32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _check_variables(model: Model) -> None:
    """Raise ModelError unless `model.variables` has the variables of each network in `model.config`."""
    config = model.config
    roles = list(config.get_channel_counts())
    if not isinstance(model.variables, Mapping) or set(model.variables) != set(roles):
        keys = list(model.variables) if isinstance(model.variables, Mapping) else type(model.variables).__name__
        raise ModelError(
            f"Model.variables must have the keys {roles}, as in {{'model': {{'params': ...}}}}; got {keys}"
        )
    for role in roles:
        network = config.get_network(role)
        if not have_equal_shapes(flax.core.unfreeze(model.variables[role]), network.infer_shapes(config.data.crop)[1]):
            raise ModelError(f"Model.variables[{role!r}] does not fit the layers of {network.name}")


def save_model(model: Model, path: StrPath, half: bool = False) -> None:
    """Write a model file. `half` stores the kernels as float16.

    Raises:
        ModelError: The variables do not fit the config's networks, or are not finite. Nothing is written.
    """
    _check_variables(model)
    arrays = _flatten_variables(model.variables)
    config = model.config.model_dump(mode="json")
    parse_config(config, expand_path(path))  # `model_copy` does not validate, and `load_model` does
    if half:
        kernels = {key: array for key, array in arrays.items() if array.ndim > 1 and array.dtype == np.float32}
        with np.errstate(over="ignore"):
            arrays |= {key: array.astype(np.float16) for key, array in kernels.items()}
    for key, array in arrays.items():
        if not np.isfinite(array).all():
            raise ModelError(f"cannot save {path}: {key} has values that are not finite in {array.dtype}")
    header = {"format": FORMAT, "config": config, "checksum": compute_checksum(arrays, config)}
    with open_output_transaction(overwrite=True) as transaction:
        transaction.reserve_file(path).write_bytes(safetensors.numpy.save(arrays, {"dem_jax": json.dumps(header)}))


def find_model_file(source: StrPath) -> Path:
    """Return the model file of a shipped name, a run directory or a path."""
    shipped = {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob("*.safetensors"))}
    if isinstance(source, str) and source in shipped:
        return shipped[source]
    path = expand_path(source)
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise ModelError(f"{path}: no such model file (the shipped models are {', '.join(shipped)})")
    return path


def list_model_files(source: StrPath | Model) -> list[Path]:
    """Return the files that `source` is read from, which an output must not replace."""
    return [] if isinstance(source, Model) else [find_model_file(source)]


def _read_file(path: Path) -> Model:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["dem_jax"])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT:
            raise ModelError(f"{path}: model format {header['format']} is newer than {FORMAT}; upgrade dem-jax")
        config = header["config"]
        if (header["format"] > 1 or "checksum" in header) and header["checksum"] != compute_checksum(arrays, config):
            raise ModelError(f"{path} is damaged: its content does not match its checksum")
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{path}: damaged, or not a dem-jax model file ({error})") from None
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ModelError(f"{path}: some weights are not finite")
    return Model(parse_config(config, path), _unflatten_variables(arrays))


def read_model(source: StrPath | Model, task: str | None = None) -> Model:
    """Return a model's config and weights, without building its networks."""
    model = source if isinstance(source, Model) else _read_file(find_model_file(source))
    if task and model.config.task != task:
        name = "the model" if isinstance(source, Model) else source
        raise ModelError(f"{name} is a {model.config.task} model; this needs a {task} model")
    return model


def have_equal_shapes(variables: Variables | None, expected: Variables) -> bool:
    """Return whether two variable trees have the same structure and shapes."""
    return jax.tree.map(np.shape, variables) == jax.tree.map(np.shape, expected)


def load_model(source: StrPath | Model, task: str | None = None, *, model: Any = None) -> Model:
    """Load a shipped model by name, a model file, or a run directory's model. This never imports code.

    Args:
        source: `"terrain"`, a path, or a model, which is passed through.
        task: Refuse a model for any other task.
        model: The linen or NNX network, where the file cannot say how to build it.
    """
    loaded = read_model(source, task)
    config = loaded.config
    if model is not None:
        config = config.model_copy(update={"model": NetworkConfig.model_validate(model)})
        loaded = replace(loaded, config=config)
    for role in config.get_channel_counts():
        network = config.get_network(role)
        may_differ = model is not None or not getattr(config, role).is_builtin  # its code may have changed since
        if may_differ and not have_equal_shapes(loaded.variables.get(role), network.infer_shapes(config.data.crop)[1]):
            name = "the model" if isinstance(source, Model) else source
            raise ModelError(f"the weights of {name} do not fit the layers of {network.name}")
    return loaded
