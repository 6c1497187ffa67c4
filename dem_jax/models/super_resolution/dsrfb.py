"""DSRFB: DEM super-resolution with a feedback network, as its authors released it."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax.models.layers import Conv, ConvPReLU, kaiming_normal
from dem_jax.models.super_resolution.feedback import FeedbackLoop


class DSRFB(nn.Module):
    """Maps heights that are already upsampled, [B,H,W,1], to each step's estimate, [T,B,H,W,1].

    Heights are in metres, less the tile's mean. The result is `outputs[-1]`, and the paper's
    ensemble is `outputs.mean(0)`. The defaults are the paper's size: 976,100 parameters.

    Attributes:
        features: The paper's m.
        units: The paper's n.
        steps: The paper's T.
        zero_init: Start the last layer at zero, so that training starts from the input.
        unroll: Unroll the loop over time steps on a CPU too. An accelerator always unrolls up to 8 steps.
        remat: Recompute each step in the backward pass, to save memory.
        fast: False uses stock `nn.Conv` throughout.
        dtype: The layers' compute dtype. Weights and heights stay float32.
    """

    features: int = 64
    units: int = 16
    steps: int = 4
    zero_init: bool = False
    unroll: bool = False
    remat: bool = False
    fast: bool = True
    dtype: Any = jnp.float32

    scale: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.units < 2 or self.units % 2:
            raise ValueError(f"units must be even, since F_out is computed from L2, L4, ..., Ln; got {self.units}")
        super().__post_init__()

    @property
    def radius(self) -> int:
        """The radius of the receptive field, in pixels."""
        return self.steps * self.units + 3

    @nn.compact
    def __call__(self, heights: Float[Array, "b h w 1"]) -> Float[Array, "t b h w 1"]:
        m = self.features
        conv = functools.partial(ConvPReLU, dtype=self.dtype, fast=self.fast)

        # Feature extraction. The first layer reads heights, which bfloat16 and TF32 would round.
        with jax.default_matmul_precision("float32"):
            f_in = conv(4 * m, 3, dtype=jnp.float32, name="extract")(heights)
        f_in = conv(m, 1, name="extract_compress")(f_in)

        # The feedback block, T times under `linen.scan`.
        loop = FeedbackLoop(self.units, self.steps, self.unroll, self.remat, self.dtype, self.fast, name="feedback")
        f_outs = loop(f_in)

        # Reconstruction: each step's residual is added to the input.
        reconstruct = conv(m, 3, name="reconstruct")
        kernel_init = nn.initializers.zeros if self.zero_init else kaiming_normal
        project = Conv(1, 3, kernel_init=kernel_init, fast=self.fast, dtype=self.dtype, name="residual")
        residuals = jnp.stack([project(reconstruct(f_out)) for f_out in f_outs])
        return heights[None] + residuals.astype(jnp.float32)


NETWORK = DSRFB
