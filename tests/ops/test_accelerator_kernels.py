"""The accelerator's kernels, run on the default device, give the results of stock Flax layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import generate_dem

from dem_jax import ops
from dem_jax.models import DSRFB, UNet
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.models.super_resolution.fcnd import FCND

HEIGHTS = generate_dem((10, 12))[None, :, :, None] / 30 - 16


def generate_variables(module):
    return NetworkAdapter(module, 1).create_random_variables(8, np.random.default_rng(0))


@pytest.mark.parametrize(
    "module",
    [DSRFB(4, 2, 2), DSRFB(4, 6, 2), DSRFB(4, 4, 2, remat=True), UNet((4, 4))],
    ids=["two-units", "six-units", "remat", "unet"],
)
def test_values_and_gradients_match_stock_layers(module):
    def compute_gradients(kernels):
        with ops.use_kernels(kernels):
            gradient = jax.jit(jax.value_and_grad(lambda *inputs: jnp.sin(module.apply(*inputs)).sum(), (0, 1)))
            return jax.tree.leaves(gradient(generate_variables(module), HEIGHTS))

    for actual, expected in zip(compute_gradients("accelerator"), compute_gradients("stock"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


def test_lowering_selects_the_kernels_of_the_platform():
    module = DSRFB(4, 4, 3)
    traced = jax.jit(module.apply).trace(generate_variables(module), HEIGHTS)
    cpu, cuda = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
    assert "stablehlo.while" in cpu
    assert "stablehlo.while" not in cuda
    assert "dynamic_update_slice" in cuda


@pytest.mark.parametrize("kernels", ["cpu", "accelerator"])
@pytest.mark.parametrize("module", [DSRFB(4, 2, 1), FCND(4, 1)], ids=["dsrfb", "fcnd"])
def test_first_layer_keeps_heights_in_float32_under_bfloat16(module, kernels):
    """At 2,500 m, bfloat16 has a step of 16 m. A first layer whose taps sum to zero must not see that level."""
    variables = generate_variables(module)
    layer = variables["params"]["extract"]["conv"]
    layer["kernel"] -= layer["kernel"].mean((0, 1), keepdims=True)
    heights = generate_dem((32, 32))[None, :, :, None] / 30 - 16
    with ops.use_kernels(kernels):
        apply = jax.jit(lambda x: module.clone(dtype=jnp.bfloat16).apply(variables, x).reshape(32, 32) - x[0, ..., 0])
        low, high = (apply(heights + level)[8:-8, 8:-8] for level in (0, 2500))
    np.testing.assert_allclose(high, low, atol=0.05 * np.abs(low).max())
