import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
from helpers import generate_dem

from dem_jax.models import DSRFB, accelerated
from dem_jax.models.adapter import NetworkAdapter


@pytest.mark.cpu_backend
def test_accelerated_preserves_parameters_and_gradients():
    stock = networks.Stock()
    x = jnp.asarray(generate_dem((2, 12, 12, 8)) / 30 - 16)
    variables = NetworkAdapter(stock, 8).create_random_variables(12, np.random.default_rng(0))
    keys = {"dropout": jax.random.key(1)}

    def create_gradient_function(network):
        def compute_loss(params):
            outputs, changed = network.apply(
                variables | {"params": params}, x, True, rngs=keys, mutable=["batch_stats"]
            )
            return jnp.square(outputs).mean(), changed

        return jax.jit(jax.grad(compute_loss, has_aux=True))

    fast = create_gradient_function(accelerated(stock))
    plain = create_gradient_function(stock)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), fast(variables["params"]), plain(variables["params"])
    )
    assert ["[f, 0, 1, b]" in f.lower(variables["params"]).as_text() for f in (fast, plain)] == [False, True]
    shapes = (jax.eval_shape(lambda n=n: n.init(jax.random.key(0), x, False)) for n in (stock, accelerated(stock)))
    assert next(shapes) == next(shapes)


@pytest.mark.cpu_backend
def test_nested_builtin_network_uses_cpu_kernels():
    outer = nn.Sequential([DSRFB(8, 2, 1)])
    x = jnp.zeros((1, 8, 8, 1))
    variables = jax.eval_shape(outer.init, jax.random.key(0), x)
    assert "dot_general" in jax.jit(outer.apply).lower(variables, x).as_text()
