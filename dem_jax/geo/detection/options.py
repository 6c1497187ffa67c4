"""The options that replace an inference about an input raster. This module does not import rasterio."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing import units

type SourceNodata = float | Literal["none"]
type Stretch = tuple[float, float] | Literal["none"]
type SourceResolution = float | Literal["native"]


@dataclass(frozen=True)
class SourceOptions:
    """Explicit properties of an input raster. A field that is None is read from the metadata, or else inferred.

    Numbers may be given as strings, as on a command line, and keywords in any letter case.

    Attributes:
        src_nodata: A stored value that marks nodata, in addition to the metadata and the common fill values. With
            "none", only the metadata marks nodata. Either disables the detection of collars.
        src_unit: The unit of heights whose metadata states none, such as "m" or "ft".
        stretch: The stored image values that map to black and white, or "none" for the full range of the data type.
        src_resolution: The cell size in metres from which a DEM was upsampled, or "native" if it was not upsampled.

    Examples:
        >>> SourceOptions(src_nodata="-9999", stretch="None")
        SourceOptions(src_nodata=-9999.0, src_unit=None, stretch='none', src_resolution=None)
    """

    src_nodata: SourceNodata | None = None
    src_unit: str | None = None
    stretch: Stretch | None = None
    src_resolution: SourceResolution | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "src_nodata", _parse_nodata(self.src_nodata))
        object.__setattr__(self, "stretch", _parse_stretch(self.stretch))
        object.__setattr__(self, "src_resolution", _parse_resolution(self.src_resolution))
        if self.src_unit is not None and units.parse_length_unit(str(self.src_unit)) is None:
            raise InputError(f"src_unit must be a unit of length, such as m, cm or ft; got {self.src_unit!r}")


def _is_keyword(value: object, keyword: str) -> bool:
    return isinstance(value, str) and value.lower() == keyword


def _parse_number(value: object) -> float | None:
    """Return `value` as a float, or None if it is not a number."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        return float(value)
    except ValueError:
        return None


def _parse_nodata(value: object) -> SourceNodata | None:
    if value is None:
        return None
    if _is_keyword(value, "none"):
        return "none"
    number = _parse_number(value)
    if number is None:
        raise InputError(f"src_nodata must be a number or 'none'; got {value!r}")
    # Non-finite cells are always nodata, so a non-finite value adds no cell.
    return number if math.isfinite(number) else "none"


def _parse_stretch(value: object) -> Stretch | None:
    if value is None:
        return None
    if _is_keyword(value, "none"):
        return "none"
    if isinstance(value, list | tuple) and len(value) == 2:
        minimum, maximum = map(_parse_number, value)
        if minimum is not None and maximum is not None and -math.inf < minimum < maximum < math.inf:
            return minimum, maximum
    raise InputError(f"stretch must be (min, max) with min < max, or 'none'; got {value!r}")


def _parse_resolution(value: object) -> SourceResolution | None:
    if value is None:
        return None
    if _is_keyword(value, "native"):
        return "native"
    number = _parse_number(value)
    if number is None or not 0 < number < math.inf:
        raise InputError(f"src_resolution must be a positive number of metres or 'native'; got {value!r}")
    return number
