"""The directory of a run: its lock, the config and the data that it belongs to, its cache and its model."""

import contextlib
import functools
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util

from dem_jax._internal import files
from dem_jax._internal.atomic_write import open_output_transaction, write_text
from dem_jax._internal.text import format_json
from dem_jax.config import Config, Stage, parse_config
from dem_jax.data import cache
from dem_jax.data.scenes import Scenes
from dem_jax.data.sources import DatasetSpec
from dem_jax.errors import TrainingError
from dem_jax.models.adapter import Variables
from dem_jax.serialization.model_file import FILE_NAME, Model, compute_checksum, save_model
from dem_jax.training import distributed
from dem_jax.training.checkpoints import get_saved_step

_CONFIG_FILE = "config.json"
_DATA_FILE = "data.json"
_CACHE_DIRECTORY = "cache"
# A change to any other key would make it a different run.
_RESUME_MUTABLE_KEYS = {"card", "init", "parallel", "microbatches", "workers", "steps_per_call", "fast", "remat"}
_RESUME_MUTABLE_KEYS |= {"unroll", "log_every", "checkpoint_every", "validate_every"}
_RESUME_MUTABLE_KEYS |= {"teacher"}  # its file may move, because `teacher_sha256` identifies it

_log = logging.getLogger("dem_jax")


@dataclass(frozen=True)
class RunDirectory:
    """An open run directory, with the cached scenes of each split. There are none if the data is Grain datasets."""

    path: Path
    config: Config
    scenes: dict[str, Scenes]

    def save_model(self, variables: dict[str, Variables], directory: Path | None = None) -> Model:
        """Write the model file in `directory`, or else in the run's own, and return the model."""
        model = Model(self.config, variables)
        if jax.process_index() == 0:
            save_model(model, (directory or self.path) / FILE_NAME)
        return model

    def archive_stages(self, stages: Sequence[Stage]) -> None:
        """Move each started stage to `<name>.old`, so that it restarts after an earlier stage has changed."""
        for stage in stages:
            distributed.run_on_first_process(functools.partial(self._archive_stage, stage))

    def _archive_stage(self, stage: Stage) -> None:
        stage_directory = self.path / stage.name
        if not get_saved_step(stage_directory):
            return
        archive = stage_directory.with_name(f"{stage.name}.old")
        files.remove_path(archive)
        stage_directory.rename(archive)
        if (self.path / FILE_NAME).exists():
            shutil.copy(self.path / FILE_NAME, archive)
        _log.warning(f"{stage.name} starts again, since an earlier stage trains on; its last state is in {archive}")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise TrainingError(f"{path} is damaged ({error}); restore it, or delete it to resume unchecked") from None


def _get_immutable_settings(config: Config) -> dict[str, Any]:
    raw = config.model_dump(mode="json")
    raw["stages"] = {str(index): stage for index, stage in enumerate(raw.get("stages", []))}
    return {
        ".".join(key): value
        for key, value in traverse_util.flatten_dict(raw).items()
        if not _RESUME_MUTABLE_KEYS & set(key) and not (key[-1] == "steps" and key[0] in ("train", "stages"))
    }


def _check_config(directory: Path, config: Config, is_resumed: bool) -> None:
    path = directory / _CONFIG_FILE
    has_foreign_cache = (directory / _CACHE_DIRECTORY).exists() and not path.exists()
    if is_resumed and path.exists():
        old = _get_immutable_settings(parse_config(_read_json(path), path))
        new = _get_immutable_settings(config)
        old_digest = old.get("teacher_sha256")
        new_digest = new.get("teacher_sha256")
        if old_digest and new_digest and old_digest != new_digest:
            raise TrainingError(
                f"the teacher has changed since {directory} was started (teacher_sha256 was {old_digest[:12]}, is "
                f"{new_digest[:12]}); name the earlier model's file in the config key teacher, or use a new directory"
            )
        changes = [
            f"{key} was {old.get(key, 'unset')}, is {new.get(key, 'unset')}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]
        if changes:
            raise TrainingError(
                f"{directory} belongs to another config ({'; '.join(changes[:3])}); to resume it, pass {path} as the "
                "config, or else use a new directory"
            )
    elif not is_resumed and ((directory / FILE_NAME).exists() or has_foreign_cache):
        raise TrainingError(f"{directory} holds a model or cache that is not from a run here; use a new directory")


def _check_data(directory: Path, source: Path, previous: dict[str, Any], current: dict[str, Any]) -> None:
    old = previous.get("digests", {})
    new = current["digests"]
    changed = {*previous["scenes"]} ^ {*current["scenes"]} or {key for key in old.keys() & new if old[key] != new[key]}
    if changed:
        raise TrainingError(
            f"{directory} was started on other data than {source} holds, such as {min(changed).rpartition(' ')[0]}; "
            f"to continue from its weights, use a new directory with the setting train.init={directory}"
        )
    if not (old and new):
        _log.warning(
            f"{directory} trains on the cache that it began with, and cannot tell whether {source} has changed"
        )


def _get_cache_directory(directory: Path, spec: DatasetSpec, shared_directory: Path | None) -> Path:
    """Runs that share a directory share a cache if their recipes are equal."""
    if not shared_directory:
        return directory / _CACHE_DIRECTORY
    return shared_directory / f"{_CACHE_DIRECTORY}-{compute_checksum({}, spec.cache_parameters)[:8]}"


def _initialize_directory(
    directory: Path, config: Config, source: Path | None, spec: DatasetSpec, cache_directory: Path
) -> None:
    """Check that a resumed run has its config and its data, and write the cache unless it can be reused."""
    is_resumed = any(map(get_saved_step, [directory, *directory.glob("*/")]))
    data_path = directory / _DATA_FILE
    has_cache = cache_directory.exists()
    _check_config(directory, config, is_resumed)
    previous = None
    if is_resumed and (data_path.exists() or has_cache):
        previous = (
            _read_json(data_path) if data_path.exists() else cache.read_index(cache_directory, spec.cache_parameters)
        )
    if previous and not source:
        raise TrainingError(f"{directory} was started on files, not on Grain datasets; use a new directory")
    origin = None
    if source and (source.exists() or not (is_resumed and has_cache)):
        origin = cache.CacheBuilder(source, spec, previous["scenes"] if previous else ())
        if previous:
            _check_data(directory, source, previous, origin.description)
    write_text(directory / _CONFIG_FILE, config.model_dump_json(indent=1))
    if not (source and origin):
        return
    if not has_cache:
        is_cache_current = False
    elif cache_directory.parent == directory:
        is_cache_current = is_resumed
    else:
        is_cache_current = cache.CacheBuilder(cache_directory, spec).description == origin.description
    if is_cache_current and is_resumed:
        return
    with open_output_transaction([source]) as transaction:
        if not is_cache_current:
            origin.write(transaction.reserve_directory(cache_directory, overwrite=True))
        transaction.reserve_file(data_path, overwrite=True).write_text(format_json(origin.description), "utf-8")


@contextlib.contextmanager
def open_run_directory(
    directory: Path, config: Config, source: Path | None, spec: DatasetSpec, shared_directory: Path | None = None
) -> Iterator[RunDirectory]:
    """Lock `directory` and cache the data set `source`. With several processes, the first does both.

    Args:
        source: None if the data is Grain datasets.
        shared_directory: The parent of several runs, which holds their cache and is locked too.
    """
    cache_directory = _get_cache_directory(directory, spec, shared_directory)
    with contextlib.ExitStack() as stack:

        def lock_and_initialize() -> None:
            for locked_directory in filter(None, [shared_directory, directory]):
                stack.enter_context(files.lock_directory(locked_directory))
            _initialize_directory(directory, config, source, spec, cache_directory)

        distributed.run_on_first_process(lock_and_initialize)
        yield RunDirectory(
            directory, config, cache.open_cache(cache_directory, spec.cache_parameters) if source else {}
        )
