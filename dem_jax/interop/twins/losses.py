"""The twins of the losses. Each is a mean over the valid pixels."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F


def summed_l1(outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the mean absolute error of `outputs` [T, B, 1, H, W], summed over the time steps."""
    return ((outputs - batch["target"]) * batch["valid"]).abs().sum() / batch["valid"].sum()


def _compute_mask_loss(logits: Tensor, target: Tensor, valid: Tensor, weight: Tensor | float = 1) -> Tensor:
    target = target * valid
    probabilities = logits.sigmoid() * valid
    entropy = F.binary_cross_entropy_with_logits(logits, target, weight * valid, reduction="sum")
    intersection, predicted_area, target_area, valid_count = (
        x.sum((1, 2, 3)) for x in (probabilities * target, probabilities, target, valid)
    )
    dice = 1 - (2 * intersection + 1) / (predicted_area + target_area + 1)
    return (entropy + (dice * valid_count * target_area / (target_area + 100)).sum()) / valid_count.sum()


def compute_entropy_dice_loss(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the cross-entropy plus the Dice loss of `logits` [B, C, H, W]. Channel 1 holds the edges, if any."""
    valid = batch["valid"].float()
    total = _compute_mask_loss(logits[:, :1], batch["target"], valid)
    if "outlines" not in batch:
        return total
    edges = batch["outlines"] | batch["walls"]
    weight = 1 + 2.0 * batch["walls"]
    return total + 0.7 * _compute_mask_loss(logits[:, 1:2], edges, valid, weight)


def compute_squared_error(outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the mean squared error of `outputs`, summed over the channels and time steps."""
    return ((outputs - batch["target"]) * batch["valid"]).square().sum() / batch["valid"].sum()


LOSSES = {"summed_l1": summed_l1, "entropy_dice": compute_entropy_dice_loss, "squared_error": compute_squared_error}
