import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

from dem_jax import ops
from dem_jax.models import accelerated
from dem_jax.models.layers import Conv
from dem_jax.ops import overlapping_max_pool
from dem_jax.ops.cpu import matmul, winograd


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs", "size"),
    [
        ((2, 37, 41), [16], 24, 3),  # Winograd with tiles of 4, and sides that they do not divide
        ((1, 200, 230), [24], 8, 3),  # narrow and large, so transformed only down the rows
        ((1, 7, 3), [8], 20, 3),  # tiles of 2
        ((2, 5, 3), [24], 16, 3),  # too few pixels for Winograd
        ((1, 1, 1), [8], 8, 3),
        ((2, 9, 7), [1], 16, 3),
        ((2, 9, 7), [16], 2, 3),
        ((1, 8, 8), [8, 4], 8, 3),
        ((2, 5, 7), [3] * 6, 5, 1),
    ],
)
def test_values_and_gradients_match_lax(shape, inputs, outputs, size):
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal((*shape, channels), np.float32) for channels in inputs]
    kernel = rng.standard_normal((size, size, sum(inputs), outputs), np.float32)
    cotangent = rng.standard_normal((*shape, outputs), np.float32)

    def convolve_with_layer(xs, kernel):
        return Conv(outputs, size, use_bias=False).apply({"params": {"kernel": kernel}}, *xs)

    def convolve_with_lax(xs, kernel):
        x = jax.numpy.concatenate(xs, -1)
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def compute_value_and_gradients(function):
        value, backward = jax.vjp(function, xs, kernel)
        return jax.tree.leaves((value, backward(cotangent)))

    for actual, expected in zip(
        *jax.jit(
            lambda: (compute_value_and_gradients(convolve_with_layer), compute_value_and_gradients(convolve_with_lax))
        )(),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(8, (3, 3), padding="VALID"),
        nn.Conv(8, (3, 3), padding="REFLECT"),
        nn.Conv(8, (3, 3), 2),
        nn.Conv(8, (1, 1), 2),
        nn.Sequential([nn.Dense(3), nn.Conv(8, (7, 4), (2, 3), padding=((3, 3), (0, 2)))]),  # strided and thin
        nn.Conv(5, (4, 2), (1, 3), padding=((2, 0), (1, 1))),
        nn.Conv(8, (3, 3), kernel_dilation=2),
        nn.Conv(8, (3, 3), feature_group_count=8),
        nn.Conv(6, (3, 3), feature_group_count=2),
        nn.Conv(4, (5, 2), kernel_dilation=(1, 3)),
        nn.ConvTranspose(4, (2, 2), (2, 2)),
        nn.ConvTranspose(4, (4, 3), (2, 2), transpose_kernel=True),
        nn.ConvTranspose(4, (5, 2), (2, 3), "VALID", use_bias=False),
    ],
)
def test_accelerated_convolution_matches_stock_with_fast_layouts(layer):
    rng = np.random.default_rng(0)
    layer = nn.Sequential([layer])
    x = rng.standard_normal((2, 11, 14, 8), np.float32)
    variables = jax.tree.map(
        lambda s: rng.standard_normal(s.shape, np.float32), jax.eval_shape(layer.init, jax.random.key(0), x)
    )

    def create_gradient_function(layer):
        return jax.jit(jax.value_and_grad(lambda *inputs: jax.numpy.sin(layer.apply(*inputs) / 9).sum(), (0, 1)))

    accelerated_gradient = create_gradient_function(accelerated(layer))
    for actual, expected in zip(
        *(jax.tree.leaves(f(variables, x)) for f in (accelerated_gradient, create_gradient_function(layer))),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    layouts = re.findall(r"dim_numbers = (\[b.*?|\[f.*?), window", accelerated_gradient.lower(variables, x).as_text())
    assert set(layouts) <= {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


def test_convolution_in_strips_matches_full_image():
    rng = np.random.default_rng(0)
    x, kernel = (jax.numpy.asarray(rng.standard_normal(shape, np.float32)) for shape in [(2, 70, 9, 8), (3, 3, 8, 5)])
    np.testing.assert_allclose(
        jax.jit(winograd.correlate_strips)(x, kernel), winograd.convolve_with_xla(x, kernel), atol=1e-4
    )


def test_resnets_pooling_keeps_its_values_and_gradients():
    x = jax.numpy.asarray(np.random.default_rng(0).standard_normal((2, 6, 10, 3), np.float32))
    results = []
    for on in (True, False):
        with ops.use_kernels("cpu" if on else "stock"):
            results.append(jax.jit(jax.value_and_grad(lambda x: jax.numpy.sin(overlapping_max_pool(x)).sum()))(x))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_large_tiles_match_xla():
    random = np.random.default_rng(0)
    x = random.normal(size=(1, 170, 181, 8)).astype(np.float32)
    kernel = random.normal(size=(3, 3, 8, 8)).astype(np.float32) / 9
    assert winograd._choose_tile_size(x) == 6
    expected, backpropagate = jax.vjp(winograd.convolve_with_xla, x, kernel)
    actual = jax.jit(winograd.correlate_tiles)(x, kernel), *jax.jit(winograd.compute_gradients)(x, kernel, x[:, ::-1])
    for actual_array, expected_array in zip(actual, (expected, *backpropagate(x[:, ::-1])), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=3e-5 * np.abs(expected_array).max())


@pytest.mark.parametrize(("pixel_count", "input_count", "output_count"), [(1000, 5, 3), (1000, 3, 5), (1009, 4, 4)])
def test_chunked_weight_gradient_matches_product(pixel_count, input_count, output_count):
    random = np.random.default_rng(0)
    x = random.normal(size=(pixel_count, input_count)).astype(np.float32)
    dy = random.normal(size=(pixel_count, output_count)).astype(np.float32)
    _, backpropagate = jax.vjp(matmul.multiply_pixels, x, np.ones((input_count, output_count), np.float32))
    np.testing.assert_allclose(backpropagate(dy)[1], x.T @ dy, atol=1e-3)
