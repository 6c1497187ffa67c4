"""What the trainer needs of the terrain task."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from dem_jax.config import Stage
from dem_jax.config.terrain import TerrainConfig
from dem_jax.data.loader import Batch, Sampler
from dem_jax.data.scenes import Scenes
from dem_jax.models.adapter import Variables
from dem_jax.tasks.terrain.dataset_spec import get_dataset_spec as get_dataset_spec
from dem_jax.tasks.terrain.landscapes import load_landscapes
from dem_jax.tasks.terrain.losses import LOSSES
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter
from dem_jax.tasks.terrain.transforms import TerrainSampler
from dem_jax.training.spec import TrainingSpec


def _accumulate_statistics(heights: Array, batch: Batch) -> dict[str, Array]:
    """Return the summed squared errors of the network and, if the batch holds it, of cubic upsampling."""
    statistics = {"validation_rmse": jnp.square(jnp.where(batch["valid"], heights - batch["target"], 0)).sum()}
    if "cubic_error" in batch:
        statistics["cubic_rmse"] = (batch["cubic_error"] * batch["valid"].sum((1, 2, 3))).sum()
    return statistics


def _compute_metrics(statistics: Mapping[str, float], pixel_count: float) -> dict[str, float]:
    return {name: (statistics[name] / pixel_count) ** 0.5 for name in sorted(statistics, reverse=True)}


def resolve_config(config: TerrainConfig) -> TerrainConfig:
    """Return `config` unchanged, because no other model supplies terrain targets."""
    return config


def create_samplers(
    config: TerrainConfig, stage: Stage, scenes: Mapping[str, Scenes], variables: Mapping[str, Variables]
) -> dict[str, Sampler]:
    """Return the samplers of "train" and "val", which both apply the degradations of `stage`."""
    data = config.get_stage_data(stage)
    draw_sample = TerrainSampler(data, get_grid_adapter(config), config.is_guided)
    landscapes = load_landscapes() if data.synthetic else None
    sizes = draw_sample.window_size, draw_sample.target_size, draw_sample.adapter.scale
    return {split: Sampler([(scenes[split], 1)], draw_sample, *sizes, landscapes) for split in ("train", "val")}


def get_training_spec(config: TerrainConfig, stage: Stage, scenes: Mapping[str, Scenes]) -> TrainingSpec:
    """Return the losses and the validation metrics."""
    return TrainingSpec(LOSSES, _accumulate_statistics, _compute_metrics)
