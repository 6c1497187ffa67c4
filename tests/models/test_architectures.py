import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import create_random_variables, generate_dem

from dem_jax.models import DSRFB, Compact, UNet
from dem_jax.models.segmentation.resunet import ResUNet

SMALL_DSRFB = DSRFB(features=4, units=4, steps=3)


def get_init_shapes(network, shape):
    return jax.eval_shape(lambda: network.init_with_output(jax.random.key(0), jnp.zeros(shape)))


def count_parameters(variables):
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def test_dsrfb_matches_published_size():
    output, variables = get_init_shapes(DSRFB(), (2, 20, 30, 1))
    assert output.shape == (4, 2, 20, 30, 1)
    assert count_parameters(variables) == 976_100
    assert DSRFB().radius == 67


def test_dsrfb_default_initializers():
    layer = jax.jit(DSRFB(units=2, steps=1).init)(jax.random.key(0), jnp.zeros((1, 4, 4, 1)))["params"]["reconstruct"]
    assert layer["slope"] == np.float32(0.2)
    assert layer["conv"]["kernel"].std() == pytest.approx((2 / 576) ** 0.5, rel=0.02)


def test_dsrfb_feedback_uses_rolled_scan():
    program = str(jax.make_jaxpr(SMALL_DSRFB.apply)(create_random_variables(SMALL_DSRFB), jnp.zeros((1, 8, 8, 1))))
    assert "scan[" in program
    assert "length=3" in program
    assert "unroll=1" in program


@pytest.mark.parametrize("options", [{"unroll": True}, {"remat": True}, {"fast": False}])
@pytest.mark.slow
def test_dsrfb_options_preserve_gradients(options):
    variables = create_random_variables(SMALL_DSRFB)
    x = jnp.asarray(generate_dem((9, 11))[None, :, :, None] / 30 - 16)

    def compute_gradient(network):
        return jax.tree.leaves(jax.jit(jax.grad(lambda v: network.apply(v, x).sum()))(variables))

    for actual, expected in zip(
        compute_gradient(SMALL_DSRFB.clone(**options)), compute_gradient(SMALL_DSRFB), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_dsrfb_stock_layers_support_jvp():
    variables = create_random_variables(SMALL_DSRFB)
    x = jnp.ones((1, 4, 4, 1))
    apply = jax.jit(lambda x: SMALL_DSRFB.clone(fast=False).apply(variables, x))
    np.testing.assert_allclose(jax.jvp(apply, (x,), (x,))[1], (apply(1.001 * x) - apply(x)) * 1000, atol=0.02)


def test_dsrfb_bfloat16_keeps_float32_heights():
    network = SMALL_DSRFB.clone(dtype=jnp.bfloat16, zero_init=True)
    x = jnp.full((1, 8, 8, 1), 2500.37)
    output, variables = jax.jit(network.init_with_output)(jax.random.key(0), x)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("float32")}
    np.testing.assert_array_equal(output[-1], x)


@pytest.mark.parametrize(
    "network", [SMALL_DSRFB, Compact(4, 2, context=3), Compact(4, 2, "feedback", context=3), UNet((4, 4, 4))], ids=str
)
def test_radius_bounds_receptive_field(network):
    x = generate_dem((64, 8))[None, :, :, None].repeat(2, 0) / 30 - 16
    x[1, 32] += 1
    output = np.asarray(jax.jit(network.apply)(create_random_variables(network), x)).reshape(
        -1, 2, 64, 8 * getattr(network, "scale", 1) ** 2
    )
    changed = np.flatnonzero(np.abs(output[-1, 1] - output[-1, 0]).max(1) > 1e-6)
    assert 1 < np.abs(changed - 32).max() <= network.radius


def test_unet_matches_published_size():
    output, variables = get_init_shapes(UNet(), (1, 37, 50, 3))
    assert output.shape == (1, 37, 50, 1)
    assert count_parameters(variables) == 31_037_633


def test_unet_fast_layers_match_stock_gradients():
    network = UNet((8, 16))
    x = jnp.asarray(np.random.default_rng(0).normal(1, 2, (2, 10, 14, 3)))
    variables = create_random_variables(network, 3)

    def compute_training_step(network):
        def compute_loss(params):
            logits, changed = network.apply(variables | {"params": params}, x, True, mutable=["batch_stats"])
            return jnp.square(logits).mean(), changed

        return jax.tree.leaves(jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(variables["params"]))

    for actual, expected in zip(
        compute_training_step(network), compute_training_step(network.clone(fast=False)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_resunet_accepts_any_size_and_band_count():
    assert get_init_shapes(ResUNet(), (2, 33, 70, 5))[0].shape == (2, 33, 70, 1)
