"""Interprets coordinates whose metadata is incomplete."""

import re
from collections.abc import Mapping
from typing import Literal

import numpy as np

type Axis = Literal["x", "y"]

# Coordinates may deviate from an even spacing by this fraction of a cell.
_SPACING_TOLERANCE = 0.05
# Cells under 1 cm are far more often in degrees: 30 seconds of arc are 0.0083.
_MIN_PROJECTED_CELL_SIZE = 0.0099

# Each pattern matches a CF attribute of a coordinate variable, or its name.
_AXIS_PATTERNS: dict[Axis, re.Pattern[str]] = {
    "x": re.compile(r"x|(projection_)?x_?coord(inate)?s?|r?lon|long|(grid_)?longitude|easting|degrees?_?e(ast)?"),
    "y": re.compile(r"y|(projection_)?y_?coord(inate)?s?|r?lat|(grid_)?latitude|northing|degrees?_?n(orth)?"),
}


def identify_axis(name: str, attributes: Mapping[str, str]) -> Axis | None:
    """Return the map axis of a coordinate variable, by its CF attributes or else by its name.

    Examples:
        >>> identify_axis("Lon", {}), identify_axis("j", {"units": "degrees_north"}), identify_axis("time", {})
        ('x', 'y', None)
    """
    for label in [*(attributes.get(key, "") for key in ("axis", "standard_name", "units")), name]:
        for axis, pattern in _AXIS_PATTERNS.items():
            if pattern.fullmatch(label.lower()):
                return axis
    return None


def _compute_tolerance(centres: np.ndarray) -> float:
    step = abs(float(centres[-1]) - float(centres[0])) / max(len(centres) - 1, 1)
    rounding_error = 2 * np.spacing(np.abs(centres).max().astype(np.float32)) if centres.itemsize <= 4 else 0
    return float(_SPACING_TOLERANCE * step + rounding_error)


def is_evenly_spaced(centres: np.ndarray) -> bool:
    """Return whether the 1-D cell `centres` have a constant step, apart from rounding."""
    even_centres = np.linspace(float(centres[0]), float(centres[-1]), len(centres))
    return not np.abs(centres - even_centres).max() > _compute_tolerance(centres)


def have_same_centres(centres: np.ndarray, other_centres: np.ndarray) -> bool:
    """Return whether two 1-D arrays of cell centres are equal in any order, apart from rounding."""
    if len(centres) != len(other_centres):
        return False
    return bool(np.abs(np.sort(centres) - np.sort(other_centres)).max() <= _compute_tolerance(centres))


def are_valid_degrees(bounds: tuple[float, float, float, float]) -> bool:
    """Return whether `bounds` (west, south, east, north) can be longitudes and latitudes."""
    west, south, east, north = bounds
    return west > -362 and east < 362 and south > -92 and north < 92


def are_probably_degrees(bounds: tuple[float, float, float, float], cell_area: float) -> bool:
    """Return whether a grid with these `bounds` and `cell_area`, in map units, is probably in degrees."""
    return are_valid_degrees(bounds) and cell_area < _MIN_PROJECTED_CELL_SIZE**2
