"""The compiled function that predicts a batch of terrain tiles."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dem_jax.config.terrain import TerrainConfig, get_sampling_code
from dem_jax.inference.precision import build_network, use_matmul_precision
from dem_jax.inference.test_time_augmentation import average_over_dihedral_group
from dem_jax.models.adapter import NetworkAdapter, Variables, get_step_predictions
from dem_jax.models.layers import crop_margin
from dem_jax.serialization.model_file import Model, Precision
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter

type Tiles = dict[str, Any]  # "heights" [B, H, W, 1], and for a guided network "guide"

MIN_STANDARD_DEVIATION = 1e-4


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _predict_tiles(
    network: NetworkAdapter,
    precision: Precision,
    scale: int,
    options: UpscaleOptions,
    halo: int,
    sampling: int,
    variables: Variables,
    tiles: Tiles,
) -> Array:
    def predict_batch(tiles: Tiles) -> Array:
        heights = tiles["heights"]
        kwargs = {name: x for name, x in tiles.items() if name != "heights"}
        kwargs |= {
            "sampling": jnp.full(len(heights), sampling),
            "trim": halo > 0,
            "heights_only": not options.deviation,
        }
        with use_matmul_precision(precision):
            prediction = network.apply(variables, heights, **kwargs)
        steps = get_step_predictions(prediction)
        if options.deviation:
            log_deviations = jnp.log(jnp.abs(get_step_predictions(prediction[..., 1:])) + MIN_STANDARD_DEVIATION)
            steps = jnp.concatenate([steps, log_deviations], -1)
        result = steps.mean(0) if options.ensemble == "steps" else steps[options.step]
        return crop_margin(result, (result.shape[1] - (heights.shape[1] - 2 * halo) * scale) // 2)

    return average_over_dihedral_group(predict_batch, tiles) if options.ensemble == "flips" else predict_batch(tiles)


def create_terrain_forward(model: Model, options: UpscaleOptions, halo: int) -> Callable[[Variables, Tiles], Array]:
    """Return `forward(variables, tiles)` for tiles with `halo` cells on each side.

    Its result is [B, H, W, layers] on the network's output grid, without the halo. The layers are the heights, and
    with `options.deviation` the logarithm of their standard deviation, which stays valid when it is resampled.
    """
    assert isinstance(model.config, TerrainConfig)
    network = build_network(model, "model")
    # The options that are reset here do not change the program.
    static_options = replace(options, tile=None, stitch="halo", sampling=None, fill_voids=False)
    scale = get_grid_adapter(model.config).scale
    return functools.partial(
        _predict_tiles, network, model.precision, scale, static_options, halo, get_sampling_code(options.sampling)
    )
