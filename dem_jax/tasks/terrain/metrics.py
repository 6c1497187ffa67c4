"""Terrain metrics: errors of height and of surface shape, as statistics that add up over rasters."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dem_jax.evaluation.bootstrap import divide_or_nan
from dem_jax.geo.resampling.nodata_fill import NEIGHBOR_OFFSETS

_MIN_ASPECT_SLOPE_DEGREES = 2  # aspect is not scored on flatter ground
_DEGREES_PER_RADIAN = 180 / math.pi
_NMAD_FACTOR = 1.4826  # the standard deviation of a normal distribution over its median absolute deviation

# Histogram bins are uniform in arcsinh(error / 1 mm), and span errors of up to 1.6 km. The bootstrap uses bins that
# are 1.5% wide. The quantiles of a region use bins that are 100 times narrower.
_BIN_COUNT = 2000
_BIN_REFINEMENT = 100
_BIN_UNIT_METERS = 1e-3
_BIN_RANGE = 15


class _Sums(NamedTuple):
    """The leading values of a statistics vector. The histogram of the errors follows them."""

    cell_count: float
    error: float
    absolute_error: float
    squared_error: float
    cubic_squared_error: float
    squared_peak: float
    interior_count: float
    squared_slope_error: float
    squared_curvature_error: float
    sloping_count: float
    aspect_error: float
    pit_count: float
    area_km2: float
    covered_count: float  # errors within two standard deviations, or NaN if the model predicts none


STATISTIC_COUNT = len(_Sums._fields) + _BIN_COUNT


class RasterErrors(NamedTuple):
    """The errors of one estimate on one raster.

    Attributes:
        statistics: Additive statistics, [values], for a peak height of 1. `compute_metrics` reads their sums.
        histogram: The counts of the height errors in narrow bins, for `compute_quantiles`.
    """

    statistics: np.ndarray
    histogram: np.ndarray


def _compute_derivatives(z: np.ndarray, cell_size: tuple[float, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return slope and aspect in degrees and the Laplacian per 100 m, [H - 2, W - 2], by central differences."""
    y_size, x_size = cell_size
    center = z[1:-1, 1:-1]
    north, south = z[:-2, 1:-1], z[2:, 1:-1]
    west, east = z[1:-1, :-2], z[1:-1, 2:]
    dy = (south - north) / (2 * y_size)
    dx = (east - west) / (2 * x_size)
    curvature = (north - center + (south - center)) / y_size**2 + (west - center + (east - center)) / x_size**2
    slope = _DEGREES_PER_RADIAN * np.arctan(np.sqrt(dy * dy + dx * dx))
    return slope, _DEGREES_PER_RADIAN * np.arctan2(dy, dx), 100 * curvature


def _find_pits(z: np.ndarray) -> np.ndarray:
    """Return the mask of the cells that are lower than all eight neighbours, none of which is a void or an edge."""
    padded = np.pad(z, 1, constant_values=np.nan)
    height, width = z.shape
    return functools.reduce(
        np.logical_and, (z < padded[i : i + height, j : j + width] for i, j in NEIGHBOR_OFFSETS + 1)
    )


def _sum_squares(values: np.ndarray) -> float:
    return float(np.square(values, dtype=float).sum())


class Reference:
    """The true heights of one raster, in metres, against which estimates are compared.

    The scored cells are those in which both `heights` and `cubic` have a value. They are the same for every estimate.

    Attributes:
        is_scored: The mask of the scored cells, [H, W].
        slope: The true slope in degrees, [H - 2, W - 2].
        height_range: The lowest and the highest scored height, which are infinite if no cell is scored.
    """

    def __init__(self, heights: np.ndarray, cubic: np.ndarray, cell_size: tuple[float, float]) -> None:
        self.heights = heights
        self._cubic = cubic
        self.cell_size = cell_size
        self.is_scored = ~np.isnan(heights + cubic)
        self._cubic_squared_error = _sum_squares((cubic - heights)[self.is_scored])
        self.slope, self._aspect, self._curvature = _compute_derivatives(heights, cell_size)
        self._is_near_pit = ndimage.maximum_filter(_find_pits(heights), 5)
        self.height_range = (
            float(heights.min(initial=np.inf, where=self.is_scored)),
            float(heights.max(initial=-np.inf, where=self.is_scored)),
        )

    def fill_gaps(self, estimate: np.ndarray) -> np.ndarray:
        """Return `estimate`, [H, W], with cubic's heights in its gaps and NaN in the cells that are not scored."""
        filled = np.where(np.isnan(estimate), self._cubic, estimate)
        filled[~self.is_scored] = np.nan
        return filled

    def compute_errors(self, estimate: np.ndarray, deviation: np.ndarray | None = None) -> RasterErrors:
        """Compare `estimate`, [H, W] in metres. Where it is NaN in a scored cell, cubic's height is scored."""
        estimate = self.fill_gaps(estimate)
        errors = (estimate - self.heights)[self.is_scored]
        slope, aspect, curvature = _compute_derivatives(estimate, self.cell_size)
        is_interior = ~np.isnan(curvature)
        aspect_errors = np.abs(aspect - self._aspect)[is_interior & (self.slope > _MIN_ASPECT_SLOPE_DEGREES)]
        covered_count = np.nan if deviation is None else np.sum(np.abs(errors) <= 2 * deviation[self.is_scored])
        sums = _Sums(
            cell_count=errors.size,
            error=errors.sum(dtype=float),
            absolute_error=np.abs(errors).sum(dtype=float),
            squared_error=_sum_squares(errors),
            cubic_squared_error=self._cubic_squared_error,
            squared_peak=errors.size,
            interior_count=int(is_interior.sum()),
            squared_slope_error=_sum_squares((slope - self.slope)[is_interior]),
            squared_curvature_error=_sum_squares((curvature - self._curvature)[is_interior]),
            sloping_count=aspect_errors.size,
            aspect_error=np.minimum(aspect_errors, 360 - aspect_errors).sum(dtype=float),
            pit_count=np.sum(_find_pits(estimate) & ~self._is_near_pit),
            area_km2=errors.size * math.prod(self.cell_size) / 1e6,
            covered_count=float(covered_count),
        )
        bin_count = _BIN_COUNT * _BIN_REFINEMENT
        bins = np.arcsinh(errors / _BIN_UNIT_METERS) * (bin_count / 2 / _BIN_RANGE) + bin_count / 2
        histogram = np.bincount(bins.clip(0, bin_count - 1).astype(int), minlength=bin_count)
        return RasterErrors(np.concatenate([sums, histogram.reshape(_BIN_COUNT, -1).sum(1)]), histogram)


def apply_peak_height(totals: np.ndarray, peak_height: float) -> np.ndarray:
    """Return summed statistics, [draws, values], for the peak height in metres that PSNR uses."""
    factors = np.ones((1, totals.shape[1]))
    factors[0, _Sums._fields.index("squared_peak")] = peak_height**2
    return totals * factors


@functools.cache
def _get_bin_edges(bin_count: int) -> np.ndarray:
    return _BIN_UNIT_METERS * np.sinh(np.linspace(-_BIN_RANGE, _BIN_RANGE, bin_count + 1))


def compute_quantiles(histogram: np.ndarray) -> dict[str, float]:
    """Return "nmad" and "le95" in metres, from a histogram of either bin width."""
    edges = _get_bin_edges(len(histogram))
    radii = edges[len(histogram) // 2 :]
    cumulative = np.append(0, histogram.cumsum()) / max(histogram.sum(), 1)

    def find_radius(center: float, fraction: float) -> float:
        fractions = np.interp(center + radii, edges, cumulative) - np.interp(center - radii, edges, cumulative)
        return float(np.interp(fraction, fractions, radii))

    median = float(np.interp(0.5, cumulative, edges))
    return {"nmad": _NMAD_FACTOR * find_radius(median, 0.5), "le95": find_radius(0, 0.95)}


def compute_metrics(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric, [draws], from summed statistics, [draws, values]. docs/evaluate.md defines the metrics."""
    sums = dict(zip(_Sums._fields, totals.T, strict=False))
    quantiles = [compute_quantiles(row[len(_Sums._fields) :]) for row in totals]
    squared_peak = np.where(sums["squared_peak"], sums["squared_peak"], np.nan)
    return {
        "cut": 100 * (1 - divide_or_nan(sums["squared_error"], sums["cubic_squared_error"]) ** 0.5),
        "rmse": divide_or_nan(sums["squared_error"], sums["cell_count"]) ** 0.5,
        "psnr": 10 * np.log10(divide_or_nan(squared_peak, sums["squared_error"])),
        "bias": divide_or_nan(sums["error"], sums["cell_count"]),
        "mae": divide_or_nan(sums["absolute_error"], sums["cell_count"]),
        "nmad": np.array([row["nmad"] for row in quantiles]),
        "le95": np.array([row["le95"] for row in quantiles]),
        "slope": divide_or_nan(sums["squared_slope_error"], sums["interior_count"]) ** 0.5,
        "aspect": divide_or_nan(sums["aspect_error"], sums["sloping_count"]),
        "curvature": divide_or_nan(sums["squared_curvature_error"], sums["interior_count"]) ** 0.5,
        "new_pits": divide_or_nan(sums["pit_count"], sums["area_km2"]),
        "coverage": 100 * divide_or_nan(sums["covered_count"], sums["cell_count"]),
    }
