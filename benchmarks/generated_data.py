"""Writes a training cache of generated scenes for any config, with no data files and no GDAL."""

from pathlib import Path
from typing import Any

import numpy as np

from dem_jax.config import Config
from dem_jax.data import cache, sources
from dem_jax.geo.noise import generate_gaussian_field
from dem_jax.tasks import registry
from dem_jax.tasks.buildings.town import generate_town
from dem_jax.windows import Window, crop_array, get_full_window


def _generate_source(task: str, seed: int) -> sources.SceneSource:
    town = generate_town(2, seed)
    shape = town.buildings.shape
    if task == "terrain":
        layers = {
            "fine": 500 + 20 * generate_gaussian_field(np.random.default_rng(seed), shape, 6),
            "guide": town.colour,
        }
    else:
        layers = {"colour": town.colour, "label": town.buildings.astype(np.uint8)}
    layers["valid"] = np.ones(shape, bool)

    def read_window(window: Window) -> dict[str, np.ndarray]:
        return {name: crop_array(layer, window) for name, layer in layers.items()}

    no_grid: Any = None
    return sources.SceneSource(str(seed), "", no_grid, get_full_window(shape), read_window, ())


def write_generated_cache(config: Config, cache_directory: Path) -> None:
    """Create `cache_directory` with the same two scenes in each split of each set that `config` names."""
    spec = registry.get_task(config.task).get_dataset_spec(config)
    scenes = [_generate_source(config.task, seed) for seed in range(2)]
    splits = {prefix + split: scenes for prefix in spec.sets for split in ("train", "val")}
    cache.write_cache(splits, cache_directory, spec.cache_parameters, sources.describe_splits(splits))
