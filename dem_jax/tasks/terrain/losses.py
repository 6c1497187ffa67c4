"""Terrain losses. Each is summed over the valid pixels, and the training step divides by their count."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dem_jax.data.loader import Batch
from dem_jax.models.adapter import get_step_predictions

_BASELINE_MSE_OFFSET_M2 = 0.03**2  # added to the cubic baseline's MSE, so that flat crops do not dominate
_SLOPE_WEIGHT = 0.5
_BASELINE_HINGE_WEIGHT = 2.0
_OVERSHOOT_WEIGHT = 2.0
_OVERSHOOT_RADIUS = 4  # in pixels
_COVERAGE_QUANTILE = 0.954  # the fraction of normal errors within two standard deviations


def _compute_errors(outputs: Array, batch: Batch) -> Array:
    """Return the signed errors [steps, B, H, W, 1], which are 0 at invalid pixels."""
    valid = batch["valid"][None]
    return jnp.where(valid, get_step_predictions(outputs), 0) - jnp.where(valid, batch["target"][None], 0)


def compute_summed_l1_loss(outputs: Array, batch: Batch) -> Array:
    """Compute the absolute error of every time step, as in equation 2 of the DSRFB paper.

    Args:
        outputs: Heights in metres, [B, H, W, C] or [steps, B, H, W, C]. Only channel 0 is used.
        batch: "target" and "valid", each [B, H, W, 1].

    Returns:
        The scalar sum over the steps and the valid pixels.
    """
    return jnp.abs(_compute_errors(outputs, batch)).sum()


def _compute_overshoot(error: Array, batch: Batch) -> Array:
    """Return each prediction's distance outside the local range of the target, or 0 in a crop without structures."""

    def compute_excess(target: Array, heights: Array) -> Array:
        local_maximum = jnp.where(batch["valid"], target, -jnp.inf)
        for window_shape in (2 * _OVERSHOOT_RADIUS + 1, 1), (1, 2 * _OVERSHOOT_RADIUS + 1):
            local_maximum = nn.max_pool(local_maximum, window_shape, padding="SAME")
        return nn.relu(jnp.where(batch["valid"], heights - local_maximum, 0))

    target = batch["target"]
    heights = target + error
    overshoot = compute_excess(target, heights) + compute_excess(-target, -heights)
    return overshoot * batch["abrupt"][:, None, None, None]


def _compute_quantile_loss(standard_deviation: Array, error: Array, valid: Array) -> Array:
    """Return the pinball loss that is minimal when two standard deviations cover `_COVERAGE_QUANTILE` of the errors.

    It is computed on logarithms, so it is insensitive to outliers and to the scale of the relief.
    """
    log_error = jnp.log(jnp.abs(error) + 1e-4)
    residual = log_error - jnp.log(2 * jnp.abs(jnp.where(valid, standard_deviation, 1)) + 1e-4)
    return jnp.where(valid, jnp.maximum(_COVERAGE_QUANTILE * residual, (_COVERAGE_QUANTILE - 1) * residual), 0).sum()


def compute_relative_loss(outputs: Array, batch: Batch) -> Array:
    """Compute each crop's RMSE relative to that of cubic interpolation, so that plains count as much as mountains.

    Further terms penalize a ratio near or above 1, errors in slope, which show as steps between cells, and overshoot.

    Args:
        outputs: Heights in metres, [B, H, W, C] or [steps, B, H, W, C], of which only the last step is used.
            Channel 1, if present, is trained as the standard deviation of the error.
        batch: "target" and "valid" [B, H, W, 1]; "cubic_error" [B], the baseline's MSE; and "abrupt" [B], whether
            the crop has generated structures.

    Returns:
        The scalar sum over the crops, each weighted by its valid pixel count.
    """
    error = _compute_errors(outputs, batch)[-1]
    valid = batch["valid"]
    valid_count = valid.sum((1, 2, 3))

    def compute_relative_mse(values: Array) -> Array:
        mse = (values**2).sum((1, 2, 3)) / jnp.maximum(valid_count, 1)
        return mse / (batch["cubic_error"] + _BASELINE_MSE_OFFSET_M2)

    y_slope_error = jnp.diff(error, axis=1) * (valid[:, 1:] & valid[:, :-1])
    x_slope_error = jnp.diff(error, axis=2) * (valid[:, :, 1:] & valid[:, :, :-1])
    rmse_ratio = jnp.sqrt(compute_relative_mse(error) + 1e-6)
    slope_ratio = jnp.sqrt(compute_relative_mse(y_slope_error) + compute_relative_mse(x_slope_error) + 1e-6)
    overshoot_ratio = jnp.sqrt(compute_relative_mse(_compute_overshoot(error, batch)) + 1e-6)
    hinge = nn.relu(rmse_ratio - 0.97)
    crop_losses = (
        rmse_ratio + _BASELINE_HINGE_WEIGHT * hinge + _SLOPE_WEIGHT * slope_ratio + _OVERSHOOT_WEIGHT * overshoot_ratio
    )
    total = (crop_losses * valid_count).sum()
    if outputs.shape[-1] < 2:
        return total
    standard_deviation = get_step_predictions(outputs[..., 1:])[-1]
    return total + _compute_quantile_loss(standard_deviation, jax.lax.stop_gradient(error), valid)


LOSSES = {"l1": compute_summed_l1_loss, "relative": compute_relative_loss}
