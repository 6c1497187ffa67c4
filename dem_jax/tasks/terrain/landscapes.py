"""Periodic landscapes from a simulation of uplift, river incision and soil creep. They are cached."""

import contextlib
import functools

import numpy as np
import platformdirs
from scipy import ndimage

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax.errors import OutputError
from dem_jax.geo.noise import generate_gaussian_field
from dem_jax.geo.resampling.nodata_fill import NEIGHBOR_OFFSETS

LANDSCAPE_COUNT = 20
LANDSCAPE_SIZE = 192
_STEP_COUNT = 220
_CACHE_FILE_NAME = "landscapes-1.npy"  # increment the number whenever the simulation changes


def _accumulate_flow(receivers: np.ndarray) -> np.ndarray:
    """Return the number of cells that drain through each cell, by pointer doubling."""
    size = len(receivers)
    downstream = np.append(np.where(receivers == np.arange(size), size, receivers), size)  # the last index is a sink
    area = np.ones(size + 1)
    for _ in range(8):
        area += np.bincount(downstream, area, size + 1)
        downstream = downstream[downstream]
    return area[:-1]


def _incise_channels(heights: np.ndarray, receivers: np.ndarray, stream_power: np.ndarray) -> np.ndarray:
    """Apply one implicit step of the stream power law, which lowers each cell towards its receiver."""
    offset = heights / (1 + stream_power)
    coefficient = stream_power / (1 + stream_power)
    for _ in range(5):
        offset = offset + coefficient * offset[receivers]
        coefficient = coefficient * coefficient[receivers]
        receivers = receivers[receivers]
    return offset + coefficient * heights[receivers]


def simulate_landscape(seed: int) -> np.ndarray:
    """Return periodic heights [LANDSCAPE_SIZE, LANDSCAPE_SIZE] with a mean slope of 1 per pixel."""
    rng = np.random.default_rng(seed)
    shape = (LANDSCAPE_SIZE, LANDSCAPE_SIZE)
    cells = np.arange(LANDSCAPE_SIZE**2)
    neighbors = np.stack([np.roll(cells.reshape(shape), step, (0, 1)).ravel() for step in NEIGHBOR_OFFSETS])
    distances = np.hypot(*NEIGHBOR_OFFSETS.T)
    heights = (
        np.abs(generate_gaussian_field(rng, shape, 24)).ravel() + 0.03 * generate_gaussian_field(rng, shape, 3).ravel()
    )
    is_outlet = heights < np.quantile(heights, 0.015)
    erodibility = 0.03 * 10 ** rng.random() * np.exp(0.2 * generate_gaussian_field(rng, shape, 6).ravel())
    channel_head_area = 40 ** rng.random()
    creep_sigma = rng.uniform(0.5, 0.9)
    for _ in range(_STEP_COUNT):
        heights = ndimage.gaussian_filter(heights.reshape(shape), creep_sigma, mode="wrap").ravel() + 0.05
        heights[is_outlet] = 0
        # Random weights prevent the valleys from aligning with the grid.
        slopes = (heights - heights[neighbors]) * (rng.uniform(0.6, 1, 8) / distances)[:, None]
        steepest = slopes.argmax(0)
        receivers = np.where(slopes[steepest, cells] > 0, neighbors[steepest, cells], cells)
        flow = np.sqrt((_accumulate_flow(receivers) - channel_head_area).clip(0))
        heights = _incise_channels(heights, receivers, erodibility * flow / distances[steepest])
    heights = ndimage.gaussian_filter(heights.reshape(shape), rng.uniform(0.3, 1.3), mode="wrap")
    return (heights / np.hypot(*np.gradient(heights)).mean()).astype(np.float32)


@functools.cache
def load_landscapes() -> np.ndarray:
    """Return [LANDSCAPE_COUNT, LANDSCAPE_SIZE, LANDSCAPE_SIZE], from the user's cache directory if possible."""
    path = platformdirs.user_cache_path("dem-jax") / _CACHE_FILE_NAME
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path)
    landscapes = np.stack([simulate_landscape(seed) for seed in range(LANDSCAPE_COUNT)])
    with contextlib.suppress(OSError, OutputError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_output_transaction(overwrite=True) as transaction, transaction.reserve_file(path).open("wb") as file:
            np.save(file, landscapes)
    return landscapes
