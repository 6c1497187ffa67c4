"""Reads a DSM with NaN in place of the zeros that are a collar or a filled void."""

import numpy as np

from dem_jax.geo.detection import dsm as dsm_detection
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.windows import Window, get_full_window, subdivide_window

_SAMPLE_SPACING_M = 4.0
# Zeros are classified for each block of samples, together with a halo of samples around it.
_BLOCK_SIZE = 256
_HALO = 64
_MAX_READ_SIZE = 2048


class ZeroMaskedDsm:
    """A DSM whose untagged zeros are classified locally. Threads may share it."""

    def __init__(self, dsm: Elevation) -> None:
        self._dsm = dsm
        self.grid = dsm.grid
        self.meters_per_unit = dsm.meters_per_unit
        cell_size_m = dsm.grid.get_ground_resolution()
        self._stride = max(1, round(_SAMPLE_SPACING_M / max(cell_size_m)))
        self._sample_area_m2 = cell_size_m[0] * cell_size_m[1] * self._stride**2
        self._sample_extent = get_full_window(dsm.grid.shape).coarsen_by(self._stride)
        # Each mask is packed into bits, so that a square kilometre takes 8 kB.
        self._block_masks: dict[Window, np.ndarray] = {}

    def _read_samples(self, window: Window) -> np.ndarray:
        """Return one cell for each sample of `window`, in metres above the stored zero."""
        samples = np.empty(window.shape, np.float32)
        tile_size = max(1, _MAX_READ_SIZE // self._stride)
        for tile in subdivide_window(window, (tile_size, tile_size)):
            samples[tile.to_slices(window)] = self._dsm.read(tile.scale_by(self._stride))[
                :: self._stride, :: self._stride
            ]
        return (samples - np.float32(self._dsm.offset)) * np.float32(self.meters_per_unit)

    def _classify_block(self, block: Window) -> np.ndarray:
        context = block.add_margin(_HALO).intersect_with(self._sample_extent)
        samples = self._read_samples(context)
        if context != self._sample_extent and not (np.abs(samples) > 0).any():
            # These zeros are a wide collar or empty ground. Under both readings the image alone gives a valid result.
            return np.ones(block.shape, bool)
        return dsm_detection.find_zero_nodata(samples, self._sample_area_m2)[block.to_slices(context)]

    def _get_block_mask(self, block: Window) -> np.ndarray:
        if block not in self._block_masks:
            self._block_masks[block] = np.packbits(self._classify_block(block), 1)
        return np.unpackbits(self._block_masks[block], 1, block.width).view(bool)

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN for nodata and beyond the edge."""
        heights = self._dsm.read(window)
        zero_mask = heights == np.float32(self._dsm.offset)
        if self._dsm.options.src_nodata is not None or not zero_mask.any():
            return heights
        samples = window.coarsen_by(self._stride).intersect_with(self._sample_extent)
        for tile in subdivide_window(samples.coarsen_by(_BLOCK_SIZE).scale_by(_BLOCK_SIZE), (_BLOCK_SIZE, _BLOCK_SIZE)):
            block = tile.intersect_with(self._sample_extent)
            part = block.scale_by(self._stride).intersect_with(window)
            slices = part.to_slices(window)
            if not zero_mask[slices].any():
                continue
            rows = (part.row + np.arange(part.height)) // self._stride - block.row
            columns = (part.col + np.arange(part.width)) // self._stride - block.col
            nodata_mask = zero_mask[slices] & self._get_block_mask(block)[rows][:, columns]
            if nodata_mask.any():
                heights[slices][nodata_mask] = np.nan
                warning = "treating 0 as void where it borders higher terrain; `dsm_nodata='none'` keeps it"
                self._dsm.inferences.add_value("collar", 0, warning)
        return heights
