"""Segmentation losses. Each is summed over the valid pixels, and the training step divides by their count."""

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

from dem_jax.data.loader import Batch
from dem_jax.models.adapter import get_step_predictions
from dem_jax.tasks.buildings.preprocessing import get_edge_logits

# The Dice term is down-weighted in crops with fewer target pixels, or empty crops would drive all predictions to 0.
_DICE_MIN_TARGET_PIXELS = 100.0
_EDGE_WEIGHT = 0.7
_WALL_WEIGHT = 3.0  # Party walls are rare, and a missed one merges two buildings.
_SAMPLE_AXES = (1, 2, 3)


def compute_segmentation_loss(logits: Array, target: Array, valid: Array, weight: Array | float = 1) -> Array:
    """Compute binary cross-entropy plus Dice loss for arrays of shape [B, H, W, 1].

    Dice is computed for each crop and weighted by its valid pixel count, so the loss is additive over microbatches.
    `weight` multiplies the cross-entropy only. `target` is a mask, or probabilities from a teacher.

    Returns:
        The scalar sum over the pixels where `valid` is true.
    """
    target = jnp.where(valid, target, 0).astype(jnp.float32)
    cross_entropy = jnp.where(valid, weight * optax.sigmoid_binary_cross_entropy(logits, target), 0).sum()
    probability = jnp.where(valid, nn.sigmoid(logits), 0)
    # For a mask, the minimum equals the product. For a soft target, only the minimum is optimal at that target.
    intersection = jnp.minimum(probability, target).sum(_SAMPLE_AXES)
    predicted_count = probability.sum(_SAMPLE_AXES)
    target_count = target.sum(_SAMPLE_AXES)
    valid_count = valid.sum(_SAMPLE_AXES)
    dice = 1 - (2 * intersection + 1) / (predicted_count + target_count + 1)
    return cross_entropy + (dice * valid_count * target_count / (target_count + _DICE_MIN_TARGET_PIXELS)).sum()


def compute_entropy_dice_loss(outputs: Array, batch: Batch) -> Array:
    """Average cross-entropy plus Dice over the side outputs, and add that of the edges if `batch` has "outlines".

    Args:
        outputs: Logits [B, H, W, C], or [side outputs, B, H, W, C]. Channel 1 holds the edges.
        batch: "target" and "valid", and optionally "outlines" and "walls", each [B, H, W, 1].

    Returns:
        The scalar sum over the valid pixels.
    """
    valid = batch["valid"]
    total = jnp.mean(
        jnp.array(
            [compute_segmentation_loss(logits, batch["target"], valid) for logits in get_step_predictions(outputs)]
        )
    )
    if "outlines" not in batch:
        return total
    edges = jnp.maximum(batch["outlines"], batch["walls"])
    weight = jnp.where(batch["walls"], _WALL_WEIGHT, 1)
    return total + _EDGE_WEIGHT * compute_segmentation_loss(get_edge_logits(outputs), edges, valid, weight)


def compute_balanced_loss(outputs: Array, batch: Batch) -> Array:
    """Compute HED's class-balanced cross-entropy, in which each class is weighted by the other's fraction of a crop.

    Returns:
        The scalar sum over the valid pixels and over the side outputs of the logits `outputs`.
    """
    valid = batch["valid"]
    target = jnp.where(valid, batch["target"], 0).astype(jnp.float32)
    positive_fraction = target.sum(_SAMPLE_AXES, keepdims=True) / jnp.maximum(valid.sum(_SAMPLE_AXES, keepdims=True), 1)
    positive_weight = target * (1 - positive_fraction)
    negative_weight = valid * (1 - target) * positive_fraction
    losses = (
        -positive_weight * nn.log_sigmoid(logits) - negative_weight * nn.log_sigmoid(-logits)
        for logits in get_step_predictions(outputs)
    )
    return sum(losses, jnp.zeros(())).sum()


LOSSES = {"entropy_dice": compute_entropy_dice_loss, "balanced": compute_balanced_loss}
