"""Fixed input features of the compact network: a local plane fit, and the normalized residuals around it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dem_jax import ops
from dem_jax.ops.shifts import list_shifted_views

_FIT_RADIUS = 2  # cells; the window of the plane fit
_VARIANCE_RADIUS = 3  # cells; the window over which the residual variance is averaged
FEATURE_RADIUS = _FIT_RADIUS + _VARIANCE_RADIUS

# The row and column offset of each of the 25 cells in the window of the plane fit.
_DY, _DX = np.mgrid[-_FIT_RADIUS : _FIT_RADIUS + 1, -_FIT_RADIUS : _FIT_RADIUS + 1].reshape(2, -1).astype(np.float32)
_GAUSSIAN_WEIGHTS = np.exp(-(_DY**2 + _DX**2) / 4)


def _create_band_filters() -> np.ndarray:
    """Return 22 band-pass filters [22, 25] of unit norm, whose response to a plane is zero.

    Each is the outer product of two binomial filters, which are repeated sums and differences of adjacent cells.
    """
    max_order = 2 * _FIT_RADIUS
    binomials = [np.poly([1] * order + [-1] * (max_order - order)) for order in range(max_order + 1)]
    filters = np.array(
        [np.outer(a, b).ravel() for i, a in enumerate(binomials) for j, b in enumerate(binomials) if i + j > 1]
    )
    return filters / np.linalg.norm(filters, axis=1, keepdims=True)


_BAND_FILTERS = _create_band_filters()


class TerrainFeatures(NamedTuple):
    """Local statistics of a DEM. The surface in a cell is `height + slope · offset + amplitude * network output`.

    Attributes:
        features: The network's input, of order 1, and zero in voids.
        valid: 1 in valid cells, and 0 in voids.
        slope: The height change per cell along y and x.
        amplitude: In height units. It is zero where the whole window is planar, as on a lake.
        roughness: The RMS residual of the plane fit, averaged with that of the neighbourhood, in height units.
        band_energy: The input of `compute_spectrum`.
    """

    features: Float[Array, "b h w 30"]
    valid: Float[Array, "b h w 1"]
    slope: Float[Array, "b h w 2"]
    amplitude: Float[Array, "b h w 1"]
    roughness: Float[Array, "b h w 1"]
    band_energy: Float[Array, "b h w 25"]


def _sum_weighted(windows: Array, *weights: np.ndarray) -> Array:
    """Return one weighted sum over the last axis for each of `weights`. A matmul is 10× as fast as a reduction."""
    sums = jnp.dot(windows.reshape(-1, windows.shape[-1]), np.array(weights, np.float32).T, precision="highest")
    return sums.reshape(*windows.shape[:3], -1)


def _fit_plane(differences: Array, neighbour_mask: Array) -> tuple[Array, Array, Array]:
    """Return the weighted least-squares slopes along y and x, and the number of valid cells in each window."""
    weights = _GAUSSIAN_WEIGHTS
    moments = _sum_weighted(
        neighbour_mask, weights * _DY**2, weights * _DX**2, weights * _DY * _DX, np.ones_like(weights)
    )
    yy, xx, yx, valid_count = jnp.split(moments, 4, -1)
    # Ridge regularization: a strip one cell wide determines only one of the two slopes.
    yy = yy + 1e-5
    xx = xx + 1e-5
    yz, xz = jnp.split(_sum_weighted(differences, weights * _DY, weights * _DX), 2, -1)
    y_slope = (xx * yz - yx * xz) / (yy * xx - yx**2)
    x_slope = (yy * xz - yx * yz) / (yy * xx - yx**2)
    return y_slope, x_slope, valid_count


def compute_terrain_features(heights: Float[Array, "b h w 1"]) -> TerrainFeatures:
    """Fit a plane through each cell to its valid neighbours, and normalize the residuals by the local roughness.

    Returns:
        Arrays on the grid of `heights`, in which NaN marks voids. None depends on a constant added to `heights`.
    """
    differences = jnp.concatenate(list_shifted_views(heights, _FIT_RADIUS, jnp.nan), -1) - heights
    neighbour_mask = (~jnp.isnan(differences)).astype(jnp.float32)
    valid = (~jnp.isnan(heights)).astype(jnp.float32)
    differences = jnp.where(jnp.isnan(differences), 0, differences)

    y_slope, x_slope, valid_count = _fit_plane(differences, neighbour_mask)
    residual = neighbour_mask * (differences - y_slope * _DY[None, None, None] - x_slope * _DX[None, None, None])

    sum_of_squares = _sum_weighted(residual**2, _GAUSSIAN_WEIGHTS)
    variance = sum_of_squares / _GAUSSIAN_WEIGHTS.sum()
    variance_sum = ops.sum_windows(variance, _VARIANCE_RADIUS)
    mean_variance = variance_sum / jnp.maximum(ops.sum_windows(valid, _VARIANCE_RADIUS), 1)
    residual_rms = jnp.sqrt(variance)
    roughness = jnp.sqrt((variance + mean_variance) / 2 + 1e-12)
    amplitude = roughness * residual_rms / (residual_rms + 0.1 * roughness)

    slope = jnp.concatenate([y_slope, x_slope], -1)
    normalized_slope = slope / jnp.sqrt(y_slope**2 + x_slope**2 + 4 * roughness**2)
    # The indicator is 1 where the differences are integers and not planar: the heights were rounded to whole units.
    rounding_error = _sum_weighted((differences - jnp.round(differences)) ** 2, _GAUSSIAN_WEIGHTS)
    quantization_indicator = jnp.maximum(0, 1 - 20 * rounding_error) * jnp.minimum(1, sum_of_squares)
    features = jnp.concatenate(
        [
            residual / roughness,
            normalized_slope,
            quantization_indicator,
            quantization_indicator / (1 + roughness),
            valid,
        ],
        -1,
    )

    confidence = (valid_count == _GAUSSIAN_WEIGHTS.size) * amplitude / roughness
    energy = (_sum_weighted(residual, *_BAND_FILTERS) / roughness) ** 2
    statistics = [energy, residual_rms / roughness, quantization_indicator / (1 + roughness), valid]
    band_energy = jnp.concatenate(statistics, -1) * confidence
    return TerrainFeatures(features * valid, valid, slope, amplitude, roughness, band_energy)


def compute_spectrum(terrain: TerrainFeatures, radius: int, margin: int = 0) -> Float[Array, "b _ _ 26"]:
    """Average the band energies within `radius` cells, which indicates a DEM's sampling method and noise level.

    Returns:
        Array [B, H - 2 * margin, W - 2 * margin, 26]. Its channels are the 22 log energies less their mean, that
        mean, the uniformity of the roughness, the quantization indicator, and the root of the valid fraction.
    """
    sums = ops.sum_windows(terrain.band_energy, radius, margin)
    total_confidence = sums[..., -1:]
    log_energy = jnp.log((sums[..., :-3] + 0.1) / (total_confidence + 1))
    mean_log_energy = _sum_weighted(log_energy, np.full(len(_BAND_FILTERS), 1 / len(_BAND_FILTERS)))
    uniformity = sums[..., -3:-2] / (total_confidence + 1)
    quantization = sums[..., -2:-1] / (total_confidence + 1)
    coverage = jnp.sqrt(total_confidence) / (2 * radius + 1)
    return jnp.concatenate(
        [(log_energy - mean_log_energy) / 2, mean_log_energy / 2 + 1, 10 * uniformity - 9, quantization, coverage], -1
    )
