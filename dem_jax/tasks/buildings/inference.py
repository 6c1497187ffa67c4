"""The compiled function that predicts buildings and edges for a batch of tiles."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.inference.precision import build_network, use_matmul_precision
from dem_jax.inference.test_time_augmentation import average_over_flips
from dem_jax.models.adapter import Variables
from dem_jax.serialization.model_file import Model, Precision
from dem_jax.tasks.buildings.preprocessing import SegmentationModel

# `looks: 2` adds a 180° rotation, which stabilizes the outlines. More orientations add little.
_FLIPS = [(False, False), (True, True)]


def predict_buildings_and_edges(
    buildings: SegmentationModel,
    edges: SegmentationModel | None,
    variables: Mapping[str, Variables],
    layers: dict[str, Array],
) -> Array:
    """Run the networks of one model on the unnormalized "colour" and "height" of `layers`, each [B, H, W, C].

    Returns:
        The probabilities of a building and of an edge, [B, H, W, 2]. The latter is 0 if no network predicts it.
    """
    edge = edges.predict_probabilities(variables["edge_model"], layers) if edges else jnp.zeros_like(layers["height"])
    probabilities = buildings.predict_probabilities(variables["model"], layers | {"edges": edge})
    return probabilities if buildings.edge_output else jnp.concatenate([probabilities, edge], -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _predict_tiles(
    buildings: SegmentationModel,
    edges: SegmentationModel | None,
    orientation_count: int,
    precision: Precision,
    variables: dict[str, Variables],
    tiles: Array,
) -> Array:
    def predict_batch(tiles: Array) -> Array:
        layers = {"colour": tiles[..., :-1], "height": tiles[..., -1:]}
        with use_matmul_precision(precision):
            return predict_buildings_and_edges(buildings, edges, variables, layers)

    return average_over_flips(predict_batch, tiles, _FLIPS[:orientation_count])


def create_building_forward(model: Model) -> Callable[[dict[str, Variables], Array], Array]:
    """Return `forward(variables, tiles)`, where `variables` has an entry for each network.

    It maps color, any extra bands, and height, [B, H, W, 4 + extra bands], to the probabilities of a building and of
    an edge, [B, H, W, 2].
    """
    config = model.config
    assert isinstance(config, BuildingsConfig)
    networks = {
        role: replace(SegmentationModel.from_config(config, role), network=build_network(model, role))
        for role in config.get_channel_counts()
    }
    return functools.partial(
        _predict_tiles, networks["model"], networks.get("edge_model"), config.looks, model.precision
    )
