"""DSRFB's feedback block, and the `linen.scan` that repeats it with shared weights."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.models.layers import CONVOLUTION_OUTPUT, ConvPReLU
from dem_jax.ops.feedback_units import apply_feedback_units

Features = Float[Array, "b h w m"]

# A rolled scan stacks and slices every residual. Above this many steps, unrolling costs too much compilation time.
_MAX_AUTOMATICALLY_UNROLLED_STEPS = 8


class FeedbackBlock(nn.Module):
    """One time step (the paper's Fig. 3): from F_out(t-1) and F_in to F_out(t), as the scan's carry and output."""

    units: int
    dtype: Any = jnp.float32
    fast: bool = True

    @nn.compact
    def __call__(self, f_out: Features, f_in: Features) -> tuple[Features, Features]:
        conv = functools.partial(ConvPReLU, f_in.shape[-1], dtype=self.dtype, fast=self.fast)
        levels = [conv(1, name="compress_in")(f_in, f_out)]  # L0
        for i in range(1, self.units + 1):
            skips = levels[i - 1 :: -2]  # L(i-1), L(i-3), ...
            x = conv(1, name=f"compress_{i}")(*skips) if i > 2 else skips[0]
            levels.append(conv(3, name=f"unit_{i}")(x))
        f_out = conv(1, name="compress_out")(*levels[2::2])  # L2, L4, ..., Ln
        return f_out, f_out


class _FusedFeedbackBlock(FeedbackBlock):
    """The same function of the same parameters, by `apply_feedback_units`. It cannot initialize them."""

    @nn.compact
    def __call__(self, f_out: Features, f_in: Features) -> tuple[Features, Features]:
        level_0 = ConvPReLU(f_in.shape[-1], 1, self.dtype, name="compress_in")(f_in, f_out)
        params = {name: layer for name, layer in self.variables["params"].items() if name != "compress_in"}
        f_out = apply_feedback_units(params, level_0)
        return f_out, f_out


class FeedbackLoop(nn.Module):
    """Maps F_in [B, H, W, m] to F_out of every time step, [T, B, H, W, m]. The first step takes F_in as F_out(t-1).

    Attributes:
        units: The paper's n.
        steps: The paper's T.
        unroll: Unroll the scan on a CPU too.
        remat: Store only each step's carry for the backward pass.
    """

    units: int
    steps: int
    unroll: bool = False
    remat: bool = False
    dtype: Any = jnp.float32
    fast: bool = True

    @nn.nowrap
    def _create_scan(self, block_class: Any, unroll: bool, remat_policy: Any = None, **options: Any) -> nn.Module:
        if self.remat:
            block_class = nn.remat(block_class, prevent_cse=unroll)
        elif remat_policy:
            block_class = nn.remat(block_class, prevent_cse=False, policy=remat_policy)
        scan_class = nn.scan(
            block_class,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=nn.broadcast,
            length=self.steps,
            unroll=self.steps if unroll else 1,
            check_constancy_invariants=self.is_initializing(),  # the check traces the block a second time
        )
        return scan_class(self.units, self.dtype, self.fast, **options)

    @nn.compact
    def __call__(self, f_in: Features) -> Float[Array, "t b h w m"]:
        if self.is_initializing() or not self.fast:
            scan = self._create_scan(FeedbackBlock, self.unroll)
            nn.share_scope(self, scan)
            return scan(f_in, f_in)[1]

        def run_scan(params: Any, f_in: Array, **options: Any) -> Any:
            return self._create_scan(parent=None, **options).apply({"params": params}, f_in, f_in)[1]

        save_convolutions = jax.checkpoint_policies.save_only_these_names(CONVOLUTION_OUTPUT)
        is_short = self.steps <= _MAX_AUTOMATICALLY_UNROLLED_STEPS
        run_block = functools.partial(run_scan, block_class=FeedbackBlock, unroll=self.unroll)
        run_fused = functools.partial(run_scan, block_class=_FusedFeedbackBlock, unroll=self.unroll or is_short)
        return ops.dispatch(
            self.variables["params"],
            f_in,
            cpu=functools.partial(run_block, remat_policy=save_convolutions),
            accelerator=run_fused if self.units % 2 == 0 else run_block,
            stock=run_block,
        )
