"""Reads heights from a file or an array, behind one interface."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike
from rasterio.enums import ColorInterp

from dem_jax.errors import InputError
from dem_jax.geo.detection import nodata
from dem_jax.geo.detection.inference_log import InferenceLog
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing import crs as crs_utils
from dem_jax.geo.georeferencing import units
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.raster import Raster
from dem_jax.windows import Window, crop_array, get_full_window

_HEIGHT_NAME = re.compile(r"(?<![a-z])(elev(ation)?|heights?|altitude|dem|dsm|dtm|z)(?![a-z])", re.IGNORECASE)
_QUALITY_NAME = re.compile(r"uncert|err|std|sigma|varian|accura|quality|mask|count|slope|shade", re.IGNORECASE)
_COLOUR_BANDS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.palette)
# The international foot and the US survey foot count as one unit.
_UNIT_TOLERANCE = 1e-5


class Heights(Protocol):
    """A DEM that is read by windows."""

    @property
    def grid(self) -> Grid: ...

    @property
    def meters_per_unit(self) -> float:
        """Metres in one unit of height."""

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN for nodata and beyond the edge."""


@dataclass(frozen=True)
class _HeightDecoder:
    """Converts stored values to heights, with NaN in place of untagged nodata."""

    options: SourceOptions
    inferences: InferenceLog
    metres_per_unit: float
    scale: float = 1
    offset: float = 0
    has_nodata_tag: bool = False

    def _to_heights(self, values: np.ndarray) -> np.ndarray:
        return values if (self.scale, self.offset) == (1, 0) else values * np.float64(self.scale) + self.offset

    def _find_fill_cells(
        self, read_stored: Callable[[Window], tuple[np.ndarray, np.ndarray]], window: Window
    ) -> np.ndarray:
        outer = window.add_margin(nodata.FILL_RADIUS)
        values, nodata_mask = read_stored(outer)
        fill_mask = nodata.find_fill_cells(values, nodata_mask)[window.to_slices(outer)]
        values = values[window.to_slices(outer)]
        if self.scale != 1 and values.dtype != np.int16:
            # Scaled integers use the range of their type, in which 32767 is special only for int16.
            fill_mask &= values != np.iinfo(np.int16).max
        if self.has_nodata_tag:
            # The producer marks nodata with the tag, so any other value that is a possible height is one.
            heights_m = self._to_heights(values.astype(np.float64)) * self.metres_per_unit
            fill_mask &= (heights_m < nodata.MIN_LAND_HEIGHT_M) | (heights_m > nodata.MAX_LAND_HEIGHT_M)
        for value in np.unique(values[fill_mask]).tolist():
            warning = f"treating {value:g} as void, though it is not tagged as nodata; `src_nodata='none'` keeps it"
            self.inferences.add_value("nodata", value, warning)
        return fill_mask

    def _check_no_outlier(self, heights: np.ndarray, values: np.ndarray) -> None:
        outlier = nodata.find_outlier_height(heights, self.metres_per_unit)
        if outlier is not None:
            value = values[heights == outlier][0]
            raise InputError(
                f"{self.inferences.source_name} has the value {value}, which is far from all other heights and is not "
                f"tagged as nodata; pass `src_nodata={value}` if it marks voids, or `src_nodata='none'` if it does not"
            )

    def decode_window(
        self, read_stored: Callable[[Window], tuple[np.ndarray, np.ndarray]], window: Window
    ) -> np.ndarray:
        """Return the float32 heights of `window`. `read_stored` returns stored values and their nodata mask."""
        src_nodata = self.options.src_nodata

        def read_masked(area: Window) -> tuple[np.ndarray, np.ndarray]:
            stored, mask = read_stored(area)
            mask = mask | ~np.isfinite(stored)
            if isinstance(src_nodata, float):
                mask |= nodata.find_equal_cells(stored, src_nodata)
            return stored, mask

        values, nodata_mask = read_masked(window)
        if src_nodata != "none" and (nodata.find_fill_candidates(values) & ~nodata_mask).any():
            nodata_mask |= self._find_fill_cells(read_masked, window)
        heights = np.where(nodata_mask, np.float32(np.nan), self._to_heights(values)).astype(np.float32, copy=False)
        if src_nodata is None:
            self._check_no_outlier(heights, values)
        return heights


class Elevation(Raster):
    """One band of a DEM file, with its scale and offset applied.

    Attributes:
        unit: The name of the height unit if the metadata or `options` states it, and None if it is inferred.
        meters_per_unit: Metres in one unit of height.
        offset: The height of a stored zero.
        inferences: What has been inferred in the windows read so far.
    """

    # GDAL otherwise reads a text grid with no decimal point as int32, in which "nan" becomes 0.
    _gdal_config: ClassVar[dict[str, str]] = {"AAIGRID_DATATYPE": "Float64", "GRASSASCIIGRID_DATATYPE": "Float64"}

    def __init__(
        self,
        source: RasterSource,
        band: int | None = None,
        crs: str | None = None,
        options: SourceOptions | None = None,
    ) -> None:
        super().__init__(source, crs)
        self.options = options or SourceOptions()
        self.inferences = InferenceLog(self.path)
        self.band = self._choose_band(band)
        self.unit, self.meters_per_unit = self._resolve_height_unit()
        self.offset: float = self.dataset.offsets[self.band - 1]
        self._decoder = _HeightDecoder(
            self.options,
            self.inferences,
            self.meters_per_unit,
            scale=self.dataset.scales[self.band - 1],
            offset=self.offset,
            has_nodata_tag=self.dataset.nodatavals[self.band - 1] is not None,
        )

    def _choose_band(self, band: int | None) -> int:
        kinds = self.dataset.colorinterp
        names = self.dataset.descriptions
        dtypes = self.dataset.dtypes
        band_list = ", ".join(name or kind.name for name, kind in zip(names, kinds, strict=True))
        numbered_list = ", ".join(f"{number} ({name or 'unnamed'})" for number, name in enumerate(names, 1))
        if band is not None and not 1 <= band <= len(kinds):
            raise InputError(f"{self.path} has no band {band}; its bands are: {numbered_list}")
        data_bands = [number for number, kind in enumerate(kinds, 1) if kind != ColorInterp.alpha]
        height_bands = [number for number in data_bands if _is_height_name(names[number - 1] or "")]
        candidates = [band] if band is not None else height_bands or data_bands
        is_colour = any(kinds[number - 1] in _COLOUR_BANDS and dtypes[number - 1] == "uint8" for number in candidates)
        if is_colour and not height_bands:
            raise InputError(f"{self.path} is a colour picture, not an elevation model; its bands are: {band_list}")
        if len(candidates) != 1:
            description = band_list if ColorInterp.red in kinds else numbered_list
            raise InputError(f"{self.path} has several bands; say which holds the heights, with `band=`: {description}")
        if dtypes[candidates[0] - 1].startswith("complex"):
            raise InputError(f"{self.path} is not an elevation model: its values are complex")
        return candidates[0]

    def _read_declared_unit(self) -> tuple[str, float] | None:
        """Return the name and size in metres of the unit in the band's tag, or else in the vertical CRS."""
        tag = self.dataset.units[self.band - 1]
        vertical_unit = crs_utils.get_vertical_unit(self.grid.crs)
        if units.is_unspecified(tag) or (vertical_unit and tag == vertical_unit[0]):
            return vertical_unit
        metres = units.parse_length_unit(tag)
        if metres is not None:
            return tag, metres
        if self.options.src_unit is None:
            raise InputError(
                f"{self.path} gives its heights in {tag!r}, which is not a known unit of length; pass `src_unit=`"
            )
        return None

    def _resolve_height_unit(self) -> tuple[str | None, float]:
        """Return the unit of the metadata, or else that of `options`, or else the map unit with no name."""
        declared_unit = self._read_declared_unit()
        src_unit = self.options.src_unit
        option_metres = units.parse_length_unit(src_unit)
        if declared_unit:
            if option_metres and not math.isclose(option_metres, declared_unit[1], rel_tol=_UNIT_TOLERANCE):
                raise InputError(f"{self.path} declares heights in {declared_unit[0]!r}, but `src_unit=` is {src_unit}")
            return declared_unit
        if option_metres:
            return src_unit, option_metres
        self.inferences.add_value("unit", units.get_unit_name(self.grid.meters_per_map_unit))
        return None, self.grid.meters_per_map_unit

    def _read_stored(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        values, nodata_mask = self.read_raw(window, (self.band,))
        return values[..., 0], nodata_mask

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with NaN for nodata and beyond the edge."""
        return self._decoder.decode_window(self._read_stored, window)


def _is_height_name(name: str) -> bool:
    return bool(_HEIGHT_NAME.search(name)) and not _QUALITY_NAME.search(name)


@dataclass(frozen=True)
class HeightArray:
    """Float32 heights of shape [H, W] in memory, with NaN for nodata."""

    values: np.ndarray
    grid: Grid
    meters_per_unit: float = 1.0
    options: SourceOptions = field(default_factory=SourceOptions)
    inferences: InferenceLog = field(default_factory=InferenceLog, compare=False)

    @classmethod
    def from_array(cls, array: ArrayLike, options: SourceOptions | None = None) -> "HeightArray":
        """Wrap a 2-D array. Masked cells, infinities and fill values become NaN, as in a file."""
        masked_array: np.ma.MaskedArray = np.ma.asarray(array)
        if masked_array.ndim != 2 or not masked_array.size or masked_array.dtype.kind not in "iuf":
            raise InputError(
                f"heights must be a 2-D array of numbers, not {masked_array.dtype} of shape {masked_array.shape}"
            )

        def read_stored(window: Window) -> tuple[np.ndarray, np.ndarray]:
            return crop_array(masked_array.data, window, 0), crop_array(np.ma.getmaskarray(masked_array), window, True)

        options = options or SourceOptions()
        decoder = _HeightDecoder(options, InferenceLog(), units.parse_length_unit(options.src_unit) or 1.0)
        heights = decoder.decode_window(read_stored, get_full_window(masked_array.shape))
        return cls(heights, Grid(heights.shape), decoder.metres_per_unit, options, decoder.inferences)

    def read(self, window: Window) -> np.ndarray:
        """Return a copy of `window`, with NaN beyond the edge."""
        return crop_array(self.values, window)
