"""The built-in networks, as Flax modules on NHWC arrays."""

from dem_jax.models.acceleration import accelerated
from dem_jax.models.segmentation.unet import UNet
from dem_jax.models.super_resolution.compact import Compact
from dem_jax.models.super_resolution.dsrfb import DSRFB

__all__ = ["DSRFB", "Compact", "UNet", "accelerated"]
