"""SSIM, stream networks, power spectra and RMSE by slope class, as statistics that add up over rasters."""

import itertools

import numpy as np
from scipy import fft, ndimage
from skimage.metrics import structural_similarity

from dem_jax.evaluation.comparison import decode_means, encode_means
from dem_jax.evaluation.line_matching import compute_f1, count_line_matches
from dem_jax.tasks.terrain.flow_routing import compute_flow_accumulation
from dem_jax.tasks.terrain.metrics import Reference

_SLOPE_CLASS_EDGES_DEGREES = (0, 5, 15, 30, 90)
_SLOPE_CLASS_NAMES = [f"rmse_slope_{low}_{high}" for low, high in itertools.pairwise(_SLOPE_CLASS_EDGES_DEGREES)]

# SSIM, streams and spectra cost several times as much per cell as all other metrics, so they use a sample of blocks.
_BLOCK_SIZE = 256
_MIN_BLOCK_COUNT = 4
_BLOCK_FRACTION = 1 / 16
_SSIM_WINDOW_SIZE = 7
_MIN_SSIM_RANGE_METERS = 1.0
_MIN_STREAM_CELL_COUNT = 250  # the contributing area at which a stream starts
_BAND_EDGES = 2.0 ** np.arange(-6, 0)  # in cycles per cell: five octaves, with wavelengths from 64 cells to 2
_MIN_BAND_POWER = 1e-8  # in m², which keeps the logarithm finite on a plane

_BLOCK_STATISTIC_COUNT = 8
STATISTIC_COUNT = _BLOCK_STATISTIC_COUNT + 2 * len(_SLOPE_CLASS_NAMES)


def _select_blocks(is_scored: np.ndarray) -> list[tuple[slice, slice]]:
    """Return a fixed pseudo-random sample of the blocks that have scored cells."""
    edges = [np.linspace(0, size, max(1, round(size / _BLOCK_SIZE)) + 1).astype(int) for size in is_scored.shape]
    row_slices, column_slices = ([slice(*pair) for pair in itertools.pairwise(values)] for values in edges)
    blocks = [block for block in itertools.product(row_slices, column_slices) if is_scored[block].any()]
    block_count = max(_MIN_BLOCK_COUNT, round(_BLOCK_FRACTION * len(blocks)))
    return [blocks[index] for index in np.random.default_rng(0).permutation(len(blocks))[:block_count]]


def _compute_band_levels(heights: np.ndarray) -> np.ndarray:
    """Return the power of the Laplacian in decibels, for each octave that fits in `heights`.

    The Laplacian removes the regional slope and flattens the spectrum, so that neither edges nor voids leak power.
    """
    laplacian = np.nan_to_num(np.diff(heights, 2, axis=0)[:, 1:-1] + np.diff(heights, 2, axis=1)[1:-1])
    row_count, column_count = laplacian.shape
    tapered = laplacian * np.outer(np.hanning(row_count), np.hanning(column_count))
    power = np.abs(fft.rfft2(tapered, norm="ortho")) ** 2
    frequencies = np.hypot(fft.fftfreq(row_count)[:, None], fft.rfftfreq(column_count))
    bands = np.digitize(frequencies, _BAND_EDGES).ravel()
    counts = np.bincount(bands, minlength=len(_BAND_EDGES) + 1)[1:-1]
    sums = np.bincount(bands, power.ravel(), len(_BAND_EDGES) + 1)[1:-1]
    return 10 * np.log10(sums[counts > 0] / counts[counts > 0] + _MIN_BAND_POWER)


class _ReferenceBlock:
    """The true heights of one block, [H, W] in metres with NaN in the cells that are not scored."""

    def __init__(self, heights: np.ndarray, cell_size: tuple[float, float]) -> None:
        self._cell_size = cell_size
        self._is_scored = ~np.isnan(heights)
        self._has_full_window = ndimage.minimum_filter(self._is_scored, _SSIM_WINDOW_SIZE, mode="constant")
        self._min_height = np.nanmin(heights)
        self._height_range = max(np.nanmax(heights) - self._min_height, _MIN_SSIM_RANGE_METERS)
        self._normalized = self._normalize_heights(heights)
        self._streams = self._find_streams(heights)
        self._band_levels = _compute_band_levels(heights) if self._has_full_window.any() else None

    def _normalize_heights(self, heights: np.ndarray) -> np.ndarray:
        return np.nan_to_num((heights - self._min_height) / self._height_range)

    def _find_streams(self, heights: np.ndarray) -> np.ndarray:
        return compute_flow_accumulation(heights, self._cell_size) >= _MIN_STREAM_CELL_COUNT

    def compute_statistics(self, estimate: np.ndarray) -> np.ndarray:
        """Return the four counts of stream cells, and then the weighted SSIM and spectrum error."""
        if self._band_levels is None:
            return np.zeros(_BLOCK_STATISTIC_COUNT)
        stream_counts = count_line_matches(self._find_streams(estimate), self._streams, self._is_scored)
        _, ssim_map = structural_similarity(
            self._normalized, self._normalize_heights(estimate), win_size=_SSIM_WINDOW_SIZE, data_range=1, full=True
        )
        ssim = min(ssim_map[self._has_full_window].mean(dtype=float), 1)
        spectrum_error = np.sqrt(np.mean((_compute_band_levels(estimate) - self._band_levels) ** 2))
        return np.concatenate([stream_counts, encode_means([ssim, spectrum_error], self._has_full_window.sum())])


class StructureReference:
    """The stream network, the spectrum and the slope classes of one raster's true heights."""

    def __init__(self, reference: Reference) -> None:
        self._heights = reference.heights
        self._blocks = [
            (
                block,
                _ReferenceBlock(
                    np.where(reference.is_scored[block], self._heights[block], np.nan), reference.cell_size
                ),
            )
            for block in _select_blocks(reference.is_scored)
        ]
        self._has_slope = reference.is_scored[1:-1, 1:-1] & ~np.isnan(reference.slope)
        slopes = reference.slope[self._has_slope]
        self._slope_classes = np.digitize(slopes, _SLOPE_CLASS_EDGES_DEGREES[1:-1]).astype(np.uint8)
        self._class_counts = np.bincount(self._slope_classes, minlength=len(_SLOPE_CLASS_NAMES))

    def compute_statistics(self, estimate: np.ndarray) -> np.ndarray:
        """Return additive statistics, [STATISTIC_COUNT], of a result of `Reference.fill_gaps`."""
        block_statistics = np.zeros(_BLOCK_STATISTIC_COUNT)
        for block, reference_block in self._blocks:
            block_statistics += reference_block.compute_statistics(estimate[block])
        squared_errors = np.square((estimate - self._heights)[1:-1, 1:-1][self._has_slope])
        class_sums = np.bincount(self._slope_classes, squared_errors, len(_SLOPE_CLASS_NAMES))
        return np.concatenate([block_statistics, np.column_stack([class_sums, self._class_counts]).ravel()])


def compute_structure_metrics(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric, [draws], from summed statistics, [draws, STATISTIC_COUNT]."""
    stream_counts, block_sums, class_sums = np.split(totals, [4, _BLOCK_STATISTIC_COUNT], axis=1)
    values = {"stream_f1": compute_f1(stream_counts.T)} | decode_means(["ssim", "spectrum_error"], block_sums)
    return values | {name: np.sqrt(mean) for name, mean in decode_means(_SLOPE_CLASS_NAMES, class_sums).items()}
