"""`prepare`: a compressed cache for training on another machine."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.api.config_loading import ConfigSource, load_config
from dem_jax.data import cache
from dem_jax.tasks import registry


def prepare(config: ConfigSource, data: StrPath, out: StrPath, *, settings: Sequence[str] = ()) -> Path:
    """Write a compressed cache of a config's data, and return its directory. `train` reads it without GDAL."""
    loaded_config = load_config(config, settings)
    spec = registry.get_task(loaded_config.task).get_dataset_spec(loaded_config)
    cache_directory = expand_path(out)
    cache_directory.parent.mkdir(parents=True, exist_ok=True)
    with open_output_transaction() as transaction:
        temporary_directory = transaction.reserve_directory(cache_directory)
        uncompressed_directory = temporary_directory.with_name(f"{temporary_directory.name}.plain")
        cache.CacheBuilder(expand_path(data), spec).write(uncompressed_directory)
        cache.copy_cache(uncompressed_directory, temporary_directory, compress=True)
        shutil.rmtree(uncompressed_directory)
    return cache_directory
