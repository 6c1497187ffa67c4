"""3×3 convolution by Winograd's minimal filtering, F(m×m, 3×3), written for XLA:CPU.

The image is split into m×m tiles. In the transformed domain a convolution is (m+2)² independent
matrix products, which at m=4 take a quarter of the multiplications, and at m=6 a fifth.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")

# The finite interpolation points for each m. Pairs near ±1 minimize the float32 rounding error.
_INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}
_STRIP_HEIGHT = 32
# m=6 has four times the rounding error of m=4 and compiles more slowly, so only inputs that exceed the cache use it.
_MIN_LARGE_TILE_PIXELS = 30_000


class _Transforms(NamedTuple):
    data: np.ndarray  # [m+2, m+2]
    kernel: np.ndarray  # [m+2, 3]
    output: np.ndarray  # [m, m+2]


@functools.cache
def _compute_transforms(m: int) -> _Transforms:
    """Return the Toom-Cook matrices, for which correlate(d, g) = output @ ((kernel @ g) * (data @ d))."""

    def create_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(_INTERPOLATION_POINTS[m], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])  # the last row is the point at infinity

    data = np.linalg.inv(create_vandermonde(m + 2)).T
    row_scales = np.abs(data).max(axis=1, keepdims=True)
    return _Transforms((data / row_scales).round(12), create_vandermonde(3) * row_scales, create_vandermonde(m).T)


def convolve_with_xla(x: Array, kernel: Array) -> Array:
    """Return XLA's stride-1 convolution of `x` (NHWC) with `kernel` (HWIO), with zero padding."""
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=DIMENSION_NUMBERS)


def add_data_dependency(dependency: Array, x: Array) -> Array:
    """Return the values of `x`, which XLA cannot schedule until it has computed `dependency`.

    Otherwise XLA transforms the operands of every layer first, and keeps them all in memory.
    """
    return x + 0 * (dependency[(0,) * dependency.ndim] > 0).astype(x.dtype)


def _sum_weighted(weights: np.ndarray, arrays: Sequence[Array]) -> Array:
    terms = [float(weight) * array for weight, array in zip(weights, arrays, strict=True) if weight]
    return functools.reduce(jnp.add, terms)


def _apply_matrix(matrix: np.ndarray, arrays: Sequence[Array], axis: int) -> Array:
    """Stack `matrix @ arrays` along a new `axis`. Unlike a dot, XLA fuses this into one pass."""
    return jnp.stack([_sum_weighted(row, arrays) for row in matrix], axis)


def _transform_leading_axes(matrix: np.ndarray, x: Array) -> Array:
    """Multiply axes 0 and 1 of `x` by `matrix`."""
    for axis in (0, 1):
        x = _apply_matrix(matrix, jnp.unstack(x, axis=axis), axis)
    return x


def _transform_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    """Transform a kernel [3, 3, inputs, outputs] to [(m+2)², inputs, outputs]."""
    return _transform_leading_axes(matrix, kernel).reshape(-1, *kernel.shape[2:])


def _slice_tiles(x: Array, axis: int, tile_size: int, m: int) -> list[Array]:
    """Return, for each offset below `tile_size`, that row or column of every tile. Tiles start `m` apart."""
    return [lax.slice_in_dim(x, i, i + x.shape[axis] - tile_size + 1, m, axis) for i in range(tile_size)]


def _pad_with_barrier(x: Array, row_padding: tuple[int, int], column_padding: tuple[int, int]) -> Array:
    """Zero-pad `x`. The barrier stops XLA from fusing the previous layer into the transform, once for every tap."""
    return lax.optimization_barrier(jnp.pad(x, ((0, 0), row_padding, column_padding, (0, 0))))


def _transform_padded_tiles(padded: Array, matrix: np.ndarray, m: int) -> Array:
    x = _apply_matrix(matrix, _slice_tiles(padded, 1, matrix.shape[1], m), 0)
    x = _apply_matrix(matrix, _slice_tiles(x, 3, matrix.shape[1], m), 1)
    return x.reshape((m + 2) ** 2, -1, x.shape[-1])


def _transform_input_tiles(x: Array, matrix: np.ndarray, m: int) -> Array:
    """Transform each tile, with the halo that the width of `matrix` implies, to [(m+2)², tiles, channels]."""
    _, height, width, _ = x.shape
    halo = (matrix.shape[1] - m) // 2
    padded = _pad_with_barrier(x, (halo, halo + -height % m), (halo, halo + -width % m))
    return _transform_padded_tiles(padded, matrix, m)


def _choose_tile_size(x: Array) -> int:
    """Return the m with the fewest multiplications. Transforming the kernel costs about as much as 64 tiles."""
    batch_size, height, width, _ = x.shape
    candidates = (4, 6) if batch_size * height * width >= _MIN_LARGE_TILE_PIXELS else (2, 4)
    return min(candidates, key=lambda m: (m + 2) ** 2 * (batch_size * -(-height // m) * -(-width // m) + 64))


def _transform_output_tiles(products: Array, m: int, shape: tuple[int, ...]) -> Array:
    """Transform [(m+2)², tiles, channels] back to an image with the batch size, height and width of `shape`."""
    batch_size, height, width, _ = shape
    row_count = -(-height // m)
    column_count = -(-width // m)
    matrix = _compute_transforms(m).output
    y = products.reshape(m + 2, m + 2, batch_size, row_count, column_count, -1)
    y = lax.optimization_barrier(_apply_matrix(matrix, jnp.unstack(y), 0))
    # The second pass broadcasts the weights. Unlike a stack, that fuses with the bias and the activation that follow.
    columns = jnp.unstack(jnp.moveaxis(y, 0, 3)[..., None, :])
    weights = matrix.T.astype(np.float32).reshape(m + 2, 1, 1, 1, 1, m, 1)
    y = functools.reduce(jnp.add, [column * weight for column, weight in zip(columns, weights, strict=True)])
    return y.reshape(batch_size, row_count * m, column_count * m, -1)[:, :height, :width]


def correlate_tiles(x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 i o"]) -> Float[Array, "b h w o"]:
    """Return the zero-padded cross-correlation of `x` with `kernel`, transforming all tiles at once."""
    m = _choose_tile_size(x)
    transforms = _compute_transforms(m)
    tiles = _transform_input_tiles(x, transforms.data, m)
    weights = _transform_kernel(transforms.kernel, add_data_dependency(x, kernel))
    return _transform_output_tiles(tiles @ weights, m, x.shape)


def correlate_strips(x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 i o"]) -> Float[Array, "b h w o"]:
    """Compute `correlate_tiles` one strip of rows at a time, for an image whose transform far exceeds the cache."""
    m = 4
    batch_size, height, width, _ = x.shape
    transforms = _compute_transforms(m)
    strip_count = -(-height // _STRIP_HEIGHT)
    weights = _transform_kernel(transforms.kernel, kernel)
    padded = _pad_with_barrier(x, (1, 1 + -height % _STRIP_HEIGHT), (1, 1 + -width % m))

    def correlate_strip(index: Array) -> Array:
        start = (index // strip_count, index % strip_count * _STRIP_HEIGHT, 0, 0)
        strip = lax.dynamic_slice(padded, start, (1, _STRIP_HEIGHT + 2, *padded.shape[2:]))
        tiles = _transform_padded_tiles(lax.optimization_barrier(strip), transforms.data, m)
        return _transform_output_tiles(tiles @ weights, m, (1, _STRIP_HEIGHT, width, -1))

    strips = lax.map(correlate_strip, jnp.arange(batch_size * strip_count))
    return strips.reshape(batch_size, -1, width, kernel.shape[-1])[:, :height]


def correlate_rows(x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 i o"]) -> Float[Array, "b h w o"]:
    """Compute `correlate_tiles` with a 1-D transform along y, for more multiplications and less memory traffic."""
    m = 6
    batch_size, height, width, _ = x.shape
    transforms = _compute_transforms(m)
    rows = _slice_tiles(_pad_with_barrier(x, (1, 1 + -height % m), (0, 0)), 1, m + 2, m)
    row_kernels = [_sum_weighted(weights, list(add_data_dependency(x, kernel)))[None] for weights in transforms.kernel]
    products = [
        convolve_with_xla(_sum_weighted(weights, rows), row_kernel)
        for weights, row_kernel in zip(transforms.data, row_kernels, strict=True)
    ]
    return _apply_matrix(transforms.output, products, 2).reshape(batch_size, -1, width, kernel.shape[-1])[:, :height]


def compute_gradients(
    x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 i o"], dy: Float[Array, "b h w o"]
) -> tuple[Float[Array, "b h w i"], Float[Array, "3 3 i o"]]:
    """Return the gradients of `correlate_tiles` with respect to `x` and `kernel`, for the cotangent `dy`.

    The tiles of `dy` carry the halo, not those of `x`, so that both gradients share one transform of `dy`.
    """
    m = _choose_tile_size(x)
    transforms = _compute_transforms(m)
    dy_tiles = _transform_input_tiles(dy, transforms.data, m)
    flipped_weights = _transform_kernel(transforms.kernel[:, ::-1], add_data_dependency(dy, kernel))
    # The einsum reads the weights transposed, because a transposed copy of a wide kernel costs more than the product.
    dx = _transform_output_tiles(jnp.einsum("kpo,kio->kpi", dy_tiles, flipped_weights), m, x.shape)
    products = jnp.einsum("kpi,kpo->kio", _transform_input_tiles(x, transforms.output.T, m), dy_tiles)
    return dx, _transform_leading_axes(transforms.kernel.T[::-1], products.reshape(m + 2, m + 2, *products.shape[1:]))
