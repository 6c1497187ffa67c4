"""The least-squares linear upscaler, a baseline that shows how much of a gain is only sharpening."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dem_jax.geo.resampling import nodata_fill

_RADIUS = 3
_TAP_COUNT = (2 * _RADIUS + 1) ** 2
_STRIP_CELL_COUNT = 2**16


def _iterate_neighborhoods(coarse: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield strips of rows, each with its cells' 7×7 windows less the centre cell, as [cells, 49]."""
    filled = nodata_fill.extrapolate_into_nodata(np.pad(coarse.astype(float), _RADIUS, constant_values=np.nan), _RADIUS)
    windows = sliding_window_view(filled, (2 * _RADIUS + 1,) * 2)
    row_count = max(1, _STRIP_CELL_COUNT // coarse.shape[1])
    for start in range(0, len(coarse), row_count):
        rows = slice(start, start + row_count)
        yield rows, windows[rows].reshape(-1, _TAP_COUNT) - coarse[rows].reshape(-1, 1)


def count_filter_weights(scale: int) -> int:
    """Return the number of weights that `fit_filter` fits."""
    return _TAP_COUNT * scale**2


def fit_filter(pairs: Iterable[tuple[np.ndarray, np.ndarray]], scale: int) -> np.ndarray:
    """Return the weights, [49, scale²], for (coarse, fine) pairs. Only the normal equations are kept in memory."""
    gram_matrix = np.zeros((_TAP_COUNT, _TAP_COUNT))
    moments = np.zeros((_TAP_COUNT, scale**2))
    for coarse, fine in pairs:
        subpixels = fine.reshape(len(coarse), scale, -1, scale).swapaxes(1, 2)
        for rows, inputs in _iterate_neighborhoods(coarse):
            targets = subpixels[rows].reshape(-1, scale**2) - coarse[rows].reshape(-1, 1)
            is_complete = ~np.isnan(inputs).any(1) & ~np.isnan(targets).any(1)
            complete_inputs = inputs[is_complete]
            gram_matrix += complete_inputs.T @ complete_inputs
            moments += complete_inputs.T @ targets[is_complete]
    return np.linalg.lstsq(gram_matrix, moments)[0]


def apply_filter(weights: np.ndarray, coarse: np.ndarray, scale: int) -> np.ndarray:
    """Return float32 heights of shape [H * scale, W * scale]."""
    subpixels = np.empty((*coarse.shape, scale, scale), np.float32)
    for rows, inputs in _iterate_neighborhoods(coarse):
        subpixels[rows] = (inputs @ weights + coarse[rows].reshape(-1, 1)).reshape(subpixels[rows].shape)
    return subpixels.swapaxes(1, 2).reshape(len(coarse) * scale, -1)
