"""Decodes label rasters into class codes: single bands, colours, one-hot bands and lossy compression."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from rasterio.enums import ColorInterp
from scipy import ndimage

from dem_jax.errors import InputError
from dem_jax.geo.readers.bands import is_min_is_white
from dem_jax.geo.readers.raster import Raster
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

# "codes": one band of codes, or three of colours. "one_hot": the code is the index of the band that is set.
# "lossy": thresholded to 0 and 1. "named_band": 1 where the band that is described as the buildings is set.
type Encoding = Literal["codes", "one_hot", "lossy", "named_band"]

COLOUR_OFFSET = 1 << 24  # the code of a colour that is not a grey is this plus 0xRRGGBB
_BLOCK_SHAPE = (2048, 2048)
_BUILDING_BAND = re.compile(r"(buildings?|(building[ _])?footprints?)", re.IGNORECASE)
_LOSSY_THRESHOLD = 128
_LOSSY_TOLERANCE = 24  # the largest compression error in a uniform area
_MAX_CODE_COUNT = 256
_CONTINUOUS_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class MaskSummary:
    """The content of one label raster.

    Attributes:
        counts: The number of cells with each code, without nodata. Of over 256 values, only a few are listed.
        has_nodata: Whether the metadata marks any cell as nodata.
    """

    path: Path
    encoding: Encoding
    counts: dict[float, int]
    nodata: float | None
    has_nodata: bool


def _find_building_band(raster: Raster) -> int | None:
    descriptions = raster.dataset.descriptions
    return next((band for band, text in enumerate(descriptions, 1) if _BUILDING_BAND.fullmatch(text or "")), None)


def _list_blocks(raster: Raster) -> list[Window]:
    return subdivide_window(get_full_window(raster.grid.shape), _BLOCK_SHAPE)


def _read_all_bands(raster: Raster) -> Iterator[np.ndarray]:
    """Yield the stored values of each block, [H, W, bands], with 0 for NaN and for the nodata value."""
    for window in _list_blocks(raster):
        values = raster.read_raw(window, range(1, raster.dataset.count + 1))[0]
        yield np.where((values == raster.dataset.nodata).all(-1, keepdims=True), 0, np.nan_to_num(values))


def _is_lossy(raster: Raster) -> bool:
    compression = raster.dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
    return raster.dataset.driver == "JPEG" or "JPEG" in compression.upper().replace("JPEG2000", "")


def _check_binary_lossy(raster: Raster) -> None:
    """Raise InputError if a uniform area is neither black nor white, since no threshold then gives the classes."""
    maximum = 0
    has_other_levels = False
    for values in _read_all_bands(raster):
        levels = values[..., :3]
        maximum = max(maximum, int(levels.max()))
        is_intermediate = (levels.max(-1) > _LOSSY_TOLERANCE) & (levels.min(-1) < 255 - _LOSSY_TOLERANCE)
        has_other_levels |= bool(ndimage.binary_erosion(is_intermediate, np.ones((5, 5))).any())
    if has_other_levels or 0 < maximum < _LOSSY_THRESHOLD:
        raise InputError(
            f"{raster.path} has lossy JPEG compression and is not black and white, so its codes cannot be recovered; "
            "save the mask as a PNG or a lossless TIFF"
        )


def _detect_encoding(raster: Raster) -> Encoding:
    dataset = raster.dataset
    if _is_lossy(raster):
        _check_binary_lossy(raster)
        return "lossy"
    if dataset.count == 1:
        return "codes"
    if _find_building_band(raster):
        return "named_band"
    has_alpha = dataset.colorinterp[-1] == ColorInterp.alpha
    data_band_count = dataset.count - has_alpha
    is_exclusive = is_grey = True
    is_first_band_used = False
    maximum = 0.0
    for values in _read_all_bands(raster):
        is_exclusive &= bool((np.count_nonzero(values, axis=-1) <= 1).all())
        is_grey &= bool((values[..., :data_band_count] == values[..., :1]).all())
        is_first_band_used |= bool(values[..., 0].any())
        maximum = max(maximum, float(values.max()))
    can_be_colour = dataset.count in (3, 4) and maximum > 1
    is_black_with_alpha = has_alpha and not is_first_band_used and maximum > 1
    if is_exclusive and maximum and not can_be_colour and not is_black_with_alpha:
        return "one_hot"
    if is_grey or can_be_colour:
        return "codes"
    raise InputError(
        f"{raster.path} has {dataset.count} bands that are neither colours nor one-hot; describe the buildings' band "
        "as `building`, or extract it with `gdal_translate -b BAND`"
    )


def read_codes(raster: Raster, encoding: Encoding, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the code of each cell, [H, W], and the mask of the cells that are nodata or outside the raster.

    In a one-hot raster, a cell in which no band is set has the code `band count`.
    """
    dataset = raster.dataset
    if encoding == "one_hot":
        bands = list(range(1, dataset.count + 1))
    elif encoding == "named_band":
        bands = [_find_building_band(raster) or 1]
    else:
        bands = [1, 2, 3] if dataset.count >= 3 else [1]
    stored, is_nodata = raster.read_raw(window, bands)
    # A nodata value of 0 draws the background as transparent. In a one-hot raster, an alpha band is a class.
    if dataset.nodata == 0 or (encoding == "one_hot" and ColorInterp.alpha in dataset.colorinterp):
        is_nodata = crop_array(np.broadcast_to(False, raster.grid.shape), window, True)
    is_nodata = is_nodata | np.isnan(stored[..., 0])
    if encoding == "one_hot":
        return np.where(stored.any(-1), stored.argmax(-1), len(bands)), is_nodata
    if encoding == "named_band":
        return (stored[..., 0] > 0.5).astype(np.uint8), is_nodata
    codes = stored[..., 0]
    if is_min_is_white(dataset):
        bit_count = int(dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * codes.itemsize))
        codes = 2**bit_count - 1 - codes
    if encoding == "lossy":
        return (codes >= _LOSSY_THRESHOLD).astype(np.uint8), is_nodata
    if len(bands) == 3:
        colours = COLOUR_OFFSET + np.nan_to_num(stored).astype(np.int64) @ (1 << 16, 1 << 8, 1)
        codes = np.where(np.ptp(stored, -1) > 0, colours, codes)
    return codes, is_nodata


def summarize_mask(path: Path) -> MaskSummary:
    """Read a label raster once, block by block, and return its encoding and its codes."""
    raster = Raster(path)
    encoding = _detect_encoding(raster)
    counts: dict[float, int] = {}
    has_nodata = False
    for window in _list_blocks(raster):
        codes, is_nodata = read_codes(raster, encoding, window)
        has_nodata |= bool(is_nodata.any())
        values, value_counts = np.unique(codes[~is_nodata], return_counts=True)
        listed_count = len(values) if len(values) <= _MAX_CODE_COUNT else _CONTINUOUS_SAMPLE_COUNT
        indices = np.linspace(0, len(values) - 1, listed_count).round().astype(int)
        for value, count in zip(values[indices].tolist(), value_counts[indices].tolist(), strict=True):
            counts[value] = counts.get(value, 0) + count
    return MaskSummary(path, encoding, counts, raster.dataset.nodata, has_nodata)


def has_inverted_palette(path: Path) -> bool:
    """Return whether a palette draws the value 0 as a building would be drawn, or 1 as the background."""
    raster = Raster(path)  # The dataset is closed when `raster` is released.
    dataset = raster.dataset
    if dataset.colorinterp[0] != ColorInterp.palette or is_min_is_white(dataset):
        return False
    palette = dataset.colormap(1)
    *zero_colour, zero_alpha = palette[0]
    *one_colour, _ = palette.get(1, (1, 1, 1, 0))
    return bool(zero_alpha and any(zero_colour) and (len(set(zero_colour)) > 1 or not any(one_colour)))
