import jax
import jax.numpy as jnp
import numpy as np

from dem_jax.geo.resampling import kernels

DISTANCES = [-2.5, -1.5, -1.0, 0.0, 0.5, 1.0, 2.0]
EXPECTED_WEIGHTS = [0.0, -0.0625, 0.0, 1.0, 0.5625, 0.0, 0.0]


def test_cubic_kernel_returns_numpy_weights():
    weights = kernels.evaluate_cubic_kernel(np.array(DISTANCES))
    assert isinstance(weights, np.ndarray)
    np.testing.assert_array_equal(weights, EXPECTED_WEIGHTS)


def test_cubic_kernel_runs_under_jit():
    weights = jax.jit(kernels.evaluate_cubic_kernel)(jnp.array(DISTANCES))
    np.testing.assert_array_equal(weights, EXPECTED_WEIGHTS)
