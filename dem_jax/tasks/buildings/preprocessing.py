"""Normalizes and stacks the inputs of the footprint networks, for both training and prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dem_jax.config.buildings import Band, BuildingsConfig
from dem_jax.errors import ModelError
from dem_jax.models.adapter import NetworkAdapter, Variables, get_step_predictions

# ImageNet's channel statistics, which a pretrained encoder expects.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Extra bands are stretched as colour is, so they use the averages of those statistics.
_EXTRA_BAND_MEAN = 0.449
_EXTRA_BAND_STD = 0.226


def get_band_statistics(band_count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the standard deviation that normalize RGB and then any extra bands, from 0 to 1."""
    return IMAGENET_MEAN + (_EXTRA_BAND_MEAN,) * (band_count - 3), IMAGENET_STD + (_EXTRA_BAND_STD,) * (band_count - 3)


def _normalize_band(band: Band, values: Any, height_range: float) -> Array:
    if band == "colour":
        mean, std = get_band_statistics(values.shape[-1])
        return jnp.nan_to_num((values - jnp.array([[[mean]]])) / jnp.array([[[std]]]))
    if band == "height":  # The square root expands the first few metres, which distinguish sheds from cars.
        return jnp.nan_to_num(3 * jnp.sqrt(jnp.clip(values / height_range, 0, 1)), nan=-1)
    return 2 * values.astype(jnp.float32)


def create_network_input(bands: Sequence[Band], height_range: float, layers: Mapping[str, Any]) -> Array:
    """Normalize the `layers` that `bands` names, and concatenate them in that order.

    Args:
        bands: The keys of `layers` to use.
        height_range: The height in metres at which heights are clipped.
        layers: Arrays [B, H, W, C] with NaN for nodata. "colour" holds RGB and then any extra bands, from 0 to 1;
            "height" holds metres above the ground; "edges" holds probabilities.

    Returns:
        Finite array [B, H, W, channels].
    """
    return jnp.concatenate([_normalize_band(band, layers[band], height_range) for band in bands], -1)


def get_edge_logits(outputs: Array) -> Array:
    """Return channel 1 of the last side output of a network, [B, H, W, 1]."""
    if outputs.shape[-1] < 2:
        raise ModelError(f"edge_output needs a network with two output channels; got {outputs.shape[-1]}")
    return get_step_predictions(outputs[..., 1:])[-1]


@dataclass(frozen=True)
class SegmentationModel:
    """A segmentation network with the settings of its input and output. It is hashable, for use in `jax.jit`."""

    network: NetworkAdapter
    bands: tuple[Band, ...]
    height_range: float
    edge_output: bool

    @classmethod
    def from_config(cls, config: BuildingsConfig, role: str, **overrides: Any) -> "SegmentationModel":
        """Build the network `role`, which is "model" or "edge_model", with `overrides` for its fields."""
        network = config.get_network(role, **overrides)
        return cls(network, config.get_input_bands(role), config.data.height_range, config.edge_output)

    def predict_probabilities(self, variables: Variables, layers: Mapping[str, Any]) -> Array:
        """Run the network on unnormalized `layers` of shape [B, H, W, C].

        Returns:
            Probabilities [B, H, W, 1] of the network's target, or with `edge_output` [B, H, W, 2], with edges last.
        """
        outputs = self.network.apply(variables, create_network_input(self.bands, self.height_range, layers))
        logits = get_step_predictions(outputs)[-1]
        if self.edge_output:
            logits = jnp.concatenate([logits, get_edge_logits(outputs)], -1)
        return nn.sigmoid(logits)
