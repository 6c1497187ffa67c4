"""Resolves the models, directories of seeds and directories of predictions that `evaluate` scores."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

import jax
import numpy as np

from dem_jax._internal.files import StrPath, expand_path
from dem_jax.errors import InputError, ModelError
from dem_jax.serialization.model_file import Model, find_model_file

ModelSource = StrPath | Model
type NamedModels = list[tuple[str, ModelSource]]

_SEED_DIRECTORY_NAME = re.compile(r"seed-(\d+)")


def name_models(models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> NamedModels:
    """Return each model with its name in the rows: its key, its path, or "model" and a number."""
    if isinstance(models, Mapping):
        return [(str(name), source) for name, source in models.items()]
    sources = [models] if isinstance(models, str) or not isinstance(models, Sequence) else models
    loaded_count = sum(isinstance(source, Model) for source in sources)
    names = iter(["model"] if loaded_count == 1 else [f"model {index + 1}" for index in range(loaded_count)])
    return [(next(names) if isinstance(source, Model) else str(source), source) for source in sources]


def _has_model_file(source: StrPath) -> bool:
    with contextlib.suppress(ModelError):
        return bool(find_model_file(source))
    return False


def _list_seed_directories(source: ModelSource) -> list[Path]:
    if isinstance(source, Model) or _has_model_file(source):
        return []
    paths = [path for path in expand_path(source).glob("seed-*/") if _SEED_DIRECTORY_NAME.fullmatch(path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("seed-")))


def expand_seed_directory(name: str, source: ModelSource) -> dict[str, ModelSource]:
    """Return a model's entries by name: `<name>/seed-N` for each run in a directory of seeds, or else the model."""
    return {f"{name.rstrip('/')}/{path.name}": path for path in _list_seed_directories(source)} or {name: source}


def resolve_baseline(
    baseline: ModelSource, models: NamedModels, prediction_names: Iterable[str]
) -> tuple[str, NamedModels]:
    """Return the name of `baseline`, and `models` with it appended if it is a model that they lack."""
    if isinstance(baseline, Model):
        name = next((name for name, source in models if source is baseline), None)
        return (name, models) if name else ("baseline", [*models, ("baseline", baseline)])
    if str(baseline) in (*dict(models), *prediction_names):
        return str(baseline), models
    for name, source in models:
        if not isinstance(source, Model) and expand_path(source).resolve() == expand_path(baseline).resolve():
            return name, models
    is_model = _has_model_file(baseline) or _list_seed_directories(baseline)
    return str(baseline), [*models, (str(baseline), baseline)] if is_model else models


def check_unique_names(names: Sequence[str]) -> None:
    """Raise InputError if a name occurs twice."""
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"the name {name} is given twice")


def count_parameters(name: str, seeds: Sequence[Model]) -> int:
    """Return the number of trained parameters, after checking that all `seeds` of the model `name` share a network."""
    if any(seed.config.model != seeds[0].config.model for seed in seeds[1:]):
        raise InputError(f"the runs in {name} differ in their config's `model`, so they are not seeds of one model")
    parameters = [variables.get("params", {}) for variables in seeds[0].variables.values()]
    return sum(map(np.size, jax.tree.leaves(parameters)))


def get_output_directories(root: Path, entries: Mapping[str, Model | Path]) -> dict[str, Path]:
    """Return the directory under `root` for the predictions of each model: its name, less any root and ".."."""
    directories = {}
    for name, entry in entries.items():
        if isinstance(entry, Model):
            path = PurePath(name)
            directories[name] = root.joinpath(*(part for part in path.parts if part not in (path.anchor, "..")))
    if not directories:
        raise InputError("save_predictions requires a model; only directories of predictions are given")
    check_unique_names([str(path.relative_to(root)) for path in directories.values()])
    return directories
