"""`dataset`: the batches of a config, for a custom training loop."""

import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from dem_jax._internal.files import StrPath, expand_path
from dem_jax.api.config_loading import ConfigSource, load_config
from dem_jax.data import cache
from dem_jax.data.loader import Batch, PoolLoader
from dem_jax.errors import InputError
from dem_jax.serialization.model_file import read_model
from dem_jax.tasks import registry


def dataset(
    config: ConfigSource,
    data: StrPath,
    split: Literal["train", "val"] = "train",
    *,
    model: Any = None,
    settings: Sequence[str] = (),
) -> grain.IterDataset:
    """Return the batches that `train` gives the network `model` in its last stage. The arguments are those of `train`.

    The data is cached in a temporary directory, which is removed with the dataset.

    Returns:
        `train.steps` batches, or `train.validation_batches` for "val". Each is a dict of NumPy arrays: the NHWC
        "input", "target" and "valid", and the other keys that a loss receives.
    """
    if split not in ("train", "val"):
        raise InputError(f"split must be 'train' or 'val'; got {split!r}")
    loaded = load_config(config, settings, model=model)
    loaded = registry.get_task(loaded.task).resolve_config(loaded)
    stage = loaded.get_stages()[-1]
    training = loaded.get_stage_settings(stage)
    dataset_spec = registry.get_task(loaded.task).get_dataset_spec(loaded)
    temporary_directory = tempfile.TemporaryDirectory(prefix="dem-jax-")
    cache_directory = Path(temporary_directory.name, "cache")
    cache.CacheBuilder(expand_path(data), dataset_spec).write(cache_directory)
    scenes = cache.open_cache(cache_directory, dataset_spec.cache_parameters)
    variables = read_model(training.init, loaded.task).variables if training.init else {}
    samplers = registry.get_task(loaded.task).create_samplers(loaded, stage, scenes, variables)
    loader = PoolLoader(samplers, training, loaded.data.pool_size_bytes, Mesh(jax.local_devices()[:1], ("batch",)))
    weakref.finalize(loader, temporary_directory.cleanup)
    lock = threading.Lock()  # the loader holds one pool, and iterators may run side by side

    def load_batch(step: int) -> Batch:
        with lock:
            return {name: np.array(x)[0] for name, x in loader.load_batches(step).items()}

    def convert_batch(batch: Batch) -> Batch:
        return jax.tree.map(np.asarray, batch) | {"target": np.array(batch["target"], np.float32)}

    if split == "val":
        batches = grain.MapDataset.source(loader.load_validation_batches())
    else:
        batches = grain.MapDataset.range(1, training.steps + 1).map(load_batch)
    return batches.map(convert_batch).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))
