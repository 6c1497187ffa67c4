"""Reads colour from an image of any bit depth, with one contrast stretch for the whole scene."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from dem_jax.errors import InputError
from dem_jax.geo.detection import collars, contrast_stretch, nodata
from dem_jax.geo.detection.inference_log import InferenceLog
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.readers.bands import find_rgb_bands, is_min_is_white
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.raster import Raster
from dem_jax.windows import Window, get_full_window

_THUMBNAIL_SIZE = 1024


class _SceneProperties(NamedTuple):
    """What is determined once for the whole image.

    Attributes:
        stretch: The stored values that map to black and white.
        fill_values: The values that mark nodata where all three bands have them.
        is_nodata_tag_white: Whether saturated roofs have the tagged nodata value, so only a collar is nodata.
    """

    stretch: tuple[float, float]
    fill_values: list[float]
    collars: list[collars.Collar]
    is_nodata_tag_white: bool


class Imagery(Raster):
    """An image in colour, in grey or with a palette. `bands` gives the numbers of its red, green and blue bands."""

    def __init__(
        self,
        source: RasterSource,
        bands: Sequence[int] | None = None,
        crs: str | None = None,
        options: SourceOptions | None = None,
    ) -> None:
        super().__init__(source, crs)
        self.options = options or SourceOptions()
        self._inferences = InferenceLog(self.path)
        dataset = self.dataset
        self.bands = list(bands or find_rgb_bands(dataset) or ())
        if len(self.bands) != 3 or not all(1 <= band <= dataset.count for band in self.bands):
            names = [name or kind.name for name, kind in zip(dataset.descriptions, dataset.colorinterp, strict=True)]
            raise InputError(
                f"{self.path}: need three colour bands; give their numbers, as in `bands=[1, 1, 1]` for a grey "
                f"image. Its {dataset.dtypes[0]} bands are: {', '.join(names)}"
            )
        self._is_inverted = is_min_is_white(dataset) and "uint" in dataset.dtypes[0]
        self._palette = None
        if dataset.colorinterp[self.bands[0] - 1] == ColorInterp.palette:
            self._palette = np.array(list(dataset.colormap(self.bands[0]).values()), np.uint8).T

    def _decode_colours(self, stored: np.ndarray, nodata_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the colours of `stored` [3, H, W], and `nodata_mask` [H, W] with the pixels that their values mark."""
        src_nodata = self.options.src_nodata
        if isinstance(src_nodata, float):
            nodata_mask = nodata_mask | nodata.find_equal_cells(stored, src_nodata).all(0)
        if self._palette is not None:
            rgba = self._palette.take(stored[0], 1, mode="clip")
            return rgba[:3] * (rgba[3:] > 0), nodata_mask | (rgba[3] == 0)
        if stored.dtype.kind == "f":
            nodata_mask = nodata_mask | ~np.isfinite(stored).all(0)
        if src_nodata != "none":
            fill_mask = contrast_stretch.find_fill_pixels(stored) & ~nodata_mask
            if fill_mask.any():
                self._record_fill_value(max(stored[:, fill_mask][:, 0].tolist(), key=abs))
                nodata_mask = nodata_mask | fill_mask
        return ~stored if self._is_inverted else stored, nodata_mask

    def _record_fill_value(self, value: float) -> None:
        warning = f"treating {value:g} as void, though it is not tagged as nodata; `src_nodata='none'` keeps it"
        self._inferences.add_value("nodata", value, warning)

    def _find_collars(
        self, thumbnail: np.ndarray, values: list[float], cell_size_m: tuple[float, float]
    ) -> list[collars.Collar]:
        src_nodata = self.options.src_nodata
        declared_values = (self.dataset.nodata, src_nodata)
        found_collars = []
        for value in values:
            if src_nodata is not None and value not in declared_values:
                continue
            collar = collars.find_collar(thumbnail, value, self.grid.shape, cell_size_m, value in declared_values)
            if collar:
                found_collars.append(collar)
                self._inferences.add_value("collar", value)
        return found_collars

    def _choose_stretch(
        self, sample: np.ndarray, dtype: np.dtype, cell_size_m: tuple[float, float]
    ) -> tuple[float, float]:
        if isinstance(self.options.stretch, tuple):
            return self.options.stretch
        if self.options.stretch == "none":
            return 0, 1 if dtype.kind == "f" else np.iinfo(dtype).max
        stretch = contrast_stretch.compute_stretch_range(sample, cell_size_m, may_have_outliers=dtype.itemsize > 1)
        self._inferences.add_value("stretch", (float(f"{stretch[0]:.7g}"), float(f"{stretch[1]:.7g}")))
        return stretch

    def _is_nodata_tag_white(self, dtype: np.dtype, white: float) -> bool:
        dataset = self.dataset
        return (
            self.options.src_nodata is None
            and self._palette is None
            and dtype.kind == "u"
            and dataset.nodata == np.iinfo(dtype).max
            and white > dataset.nodata / 4
            and dataset.mask_flag_enums[self.bands[0] - 1] == [MaskFlags.nodata]
            and ColorInterp.alpha not in dataset.colorinterp
        )

    @functools.cached_property
    def _properties(self) -> _SceneProperties:
        grid = self.grid.resize_to((min(self.grid.shape[0], _THUMBNAIL_SIZE), min(self.grid.shape[1], _THUMBNAIL_SIZE)))
        cell_size_m = grid.get_ground_resolution()
        with self._lock_dataset():
            stored = self.dataset.read(self.bands, out_shape=(3, *grid.shape), masked=True)
        band_mask = np.ma.getmaskarray(stored)
        thumbnail, nodata_mask = self._decode_colours(stored.data, band_mask.all(0))
        dtype = thumbnail.dtype
        sample = np.where(band_mask | nodata_mask, np.nan, thumbnail).astype(np.float32)

        fill_values: list[float] = []
        collar_values: list[float] = [0, np.iinfo(dtype).max] if dtype.kind == "u" else []
        if dtype.kind == "u":
            # White pixels stay in the sample even if they are nodata, because they may be the centre of a cloud.
            sample[:, (thumbnail == collar_values[1]).all(0)] = collar_values[1]
        if self.options.src_nodata is None:
            fill_values.append(0)
            sample[:, (thumbnail == 0).all(0)] = np.nan
            for value in contrast_stretch.find_extreme_fill_values(sample) if dtype.itemsize > 1 else ():
                if value < 0:
                    fill_values.append(value)
                    self._record_fill_value(value)
                    sample[:, (sample == value).all(0)] = np.nan
                elif value not in collar_values:
                    collar_values.append(value)

        found_collars = self._find_collars(thumbnail, collar_values, cell_size_m)
        for collar in found_collars:
            collar_mask = collars.find_collar_pixels(collar, thumbnail, get_full_window(grid.shape), grid.shape)
            sample[:, collar_mask] = collar.value or np.nan
        stretch = self._choose_stretch(sample, dtype, cell_size_m)
        return _SceneProperties(stretch, fill_values, found_collars, self._is_nodata_tag_white(dtype, stretch[1]))

    @property
    def inferences(self) -> InferenceLog:
        """What is inferred from the thumbnail, and in the windows read so far."""
        _ = self._properties
        return self._inferences

    def _read_unstretched(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the colours [3, H, W] and the nodata mask [H, W] of `window`."""
        properties = self._properties
        outer = window.add_margin(collars.COLLAR_RADIUS if properties.collars else 0)
        stored, nodata_mask = self.read_raw(outer, self.bands)
        stored = np.ascontiguousarray(np.moveaxis(stored, -1, 0))
        if properties.is_nodata_tag_white:
            nodata_mask &= (stored != self.dataset.nodata).any(0)
        pixels, nodata_mask = self._decode_colours(stored, nodata_mask)
        for value in properties.fill_values:
            nodata_mask |= nodata.find_equal_cells(pixels, value).all(0)
        for collar in properties.collars:
            nodata_mask |= collars.find_collar_pixels(collar, pixels, outer, self.grid.shape)
        return pixels[:, *window.to_slices(outer)], nodata_mask[window.to_slices(outer)]

    def read_nodata_mask(self, window: Window) -> np.ndarray:
        """Return the mask [H, W] of the pixels that are masked, black, filled, in a collar or beyond the edge."""
        return self._read_unstretched(window)[1]

    def read(self, window: Window) -> np.ndarray:
        """Return float32 colour of shape [H, W, 3] from 0 to 1, with NaN for nodata."""
        pixels, nodata_mask = self._read_unstretched(window)
        black, white = self._properties.stretch
        # Fill values are replaced first, because they may overflow float32.
        pixels[:, nodata_mask] = 0
        colour = np.moveaxis(pixels, 0, -1).astype(np.float32, order="C")
        colour -= black
        colour /= white - black
        np.clip(colour, 0, 1, out=colour)
        colour[nodata_mask] = np.nan
        return colour
