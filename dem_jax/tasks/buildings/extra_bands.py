"""Reads the bands of `data.extra_bands`, such as near infrared, together with an image's colour."""

import functools
from collections.abc import Sequence

import numpy as np

from dem_jax.errors import InputError
from dem_jax.geo.detection import contrast_stretch
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.windows import Window

# A band's stretch is estimated from evenly spaced square patches, with at most this many along each axis.
_MAX_PATCH_COUNT = 8
_PATCH_SIZE = 128


def _list_sample_spans(size: int) -> list[tuple[int, int]]:
    """Return the (start, length) of the patches along an axis of `size` pixels."""
    if size <= _MAX_PATCH_COUNT * _PATCH_SIZE:
        return [(0, size)]
    return [(int(start), _PATCH_SIZE) for start in np.linspace(0, size - _PATCH_SIZE, _MAX_PATCH_COUNT)]


class ExtraBandReader:
    """Reads `image` with the bands `band_numbers`, which start at 1, after its red, green and blue.

    Each extra band has its own contrast stretch, because infrared is often far brighter than the visible bands.
    """

    def __init__(self, image: Imagery, band_numbers: Sequence[int]) -> None:
        band_count = image.dataset.count
        if max(band_numbers) > band_count:
            raise InputError(
                f"{image.path} has no band {max(band_numbers)}, which data.extra_bands={list(band_numbers)} requires; "
                f"its band count is {band_count}"
            )
        self._image = image
        self._band_numbers = band_numbers

    def _read_band(self, band_number: int, window: Window) -> np.ndarray:
        """Return the stored values [H, W] as float32, with NaN for the band's own nodata."""
        stored, nodata_mask = self._image.read_raw(window, (band_number,))
        is_valid = ~nodata_mask & np.isfinite(stored[..., 0])
        is_valid &= ~contrast_stretch.find_fill_pixels(np.moveaxis(stored, -1, 0))
        return np.where(is_valid, stored[..., 0], np.nan).astype(np.float32)

    def _choose_stretch(self, band_number: int) -> tuple[float, float]:
        image = self._image
        dtype = np.dtype(image.dataset.dtypes[band_number - 1])
        if isinstance(image.options.stretch, tuple):
            return image.options.stretch
        if image.options.stretch == "none":
            return 0, 1 if dtype.kind == "f" else np.iinfo(dtype).max

        def read_patch(window: Window) -> np.ndarray:
            return np.where(image.read_nodata_mask(window), np.nan, self._read_band(band_number, window))

        row_spans, column_spans = map(_list_sample_spans, image.grid.shape)
        patches = [
            [read_patch(Window(row, column, height, width)) for column, width in column_spans]
            for row, height in row_spans
        ]
        sample = np.stack([np.block(patches)] * 3)
        # Outlier rejection would clip narrow bright areas, which in infrared are vegetation.
        return contrast_stretch.compute_stretch_range(
            sample, image.grid.get_ground_resolution(), may_have_outliers=False
        )

    @functools.cached_property
    def _stretches(self) -> dict[int, tuple[float, float]]:
        return {band_number: self._choose_stretch(band_number) for band_number in self._band_numbers}

    def read(self, window: Window) -> np.ndarray:
        """Return float32 values [H, W, 3 + extra bands] from 0 to 1, with NaN where the colour is nodata.

        An extra band is 0 where only that band is nodata.
        """
        bands = [self._image.read(window)]
        for band_number, (black, white) in self._stretches.items():
            stretched = (self._read_band(band_number, window) - black) / (white - black)
            bands.append(np.nan_to_num(stretched).clip(0, 1).astype(np.float32))
        values = np.dstack(bands)
        values[np.isnan(values[..., 0])] = np.nan
        return values
