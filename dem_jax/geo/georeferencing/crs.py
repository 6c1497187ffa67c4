"""Parses coordinate reference systems, and splits them into their horizontal and vertical components."""

import functools
import json
from typing import Any

import rasterio
from rasterio.crs import CRS

from dem_jax.errors import InputError

_EARTH_GEOCENTRIC_CRS = CRS.from_epsg(4978)
_EARTH_RADIUS_M = 6_371_008.8


def parse_crs(text: str, source_name: str) -> CRS:
    """Parse an authority code, WKT or a PROJ string. An `InputError` names `source_name`, a file or an option."""
    try:
        with rasterio.Env():  # routes PROJ's error message to the logger instead of stderr
            crs = CRS.from_user_input(text)
    except ValueError:
        crs = None
    if not crs:
        raise InputError(f"{source_name} is not a known CRS: {text!r:.60}; give a code such as EPSG:4326, or WKT")
    return crs


def is_geographic_or_projected(crs: CRS | None) -> bool:
    """Return whether `crs` is geographic or projected. A missing or local (engineering) CRS is neither."""
    return bool(crs and (crs.is_geographic or crs.is_projected))


def _parse_projjson(projjson: dict[str, Any]) -> CRS:
    return CRS.from_user_input(json.dumps(projjson))


@functools.lru_cache(64)
def _split_wkt(wkt: str) -> tuple[CRS, dict[str, Any] | None]:
    crs = CRS.from_wkt(wkt)
    projjson = crs.to_dict(projjson=True)
    if projjson["type"] == "CompoundCRS":
        return _parse_projjson(projjson["components"][0]), projjson["components"][1]
    if len(projjson.get("coordinate_system", {}).get("axis", ())) == 3:  # the third axis is the ellipsoidal height
        for definition in (projjson, projjson.get("base_crs", {})):
            definition.pop("id", None)
            del definition.get("coordinate_system", {}).get("axis", [])[2:]
        return _parse_projjson(projjson), None
    return crs, None


def _split_crs(crs: CRS) -> tuple[CRS, dict[str, Any] | None]:
    """Return the 2-D horizontal CRS, and the PROJJSON of the vertical CRS or None."""
    return _split_wkt(crs.to_wkt(version="WKT2_2019"))


def get_horizontal_crs(crs: CRS) -> CRS:
    """Return `crs` without its vertical component or its ellipsoidal height axis."""
    return _split_crs(crs)[0]


def are_equivalent(first: CRS | None, second: CRS | None) -> bool:
    """Return whether two CRSs are equal or have the same authority code, as an ESRI `.prj` and an EPSG code may."""
    if not first or not second:
        return not first and not second
    return first == second or (first.to_authority() or "unknown") == second.to_authority()


def get_vertical_unit(crs: CRS | None) -> tuple[str, float] | None:
    """Return the name and the size in metres of the height unit of a compound CRS, or None for any other CRS."""
    vertical = _split_crs(crs)[1] if crs else None
    if not vertical:
        return None
    unit = vertical.get("source_crs", vertical)["coordinate_system"]["axis"][0]["unit"]
    return (unit, 1.0) if unit == "metre" else (unit["name"], unit["conversion_factor"])


def replace_vertical_crs(crs: CRS, vertical_source: CRS) -> CRS:
    """Return the horizontal component of `crs` with the vertical component of `vertical_source`, if it has one."""
    horizontal, previous_vertical = _split_crs(crs)
    source_horizontal, vertical = _split_crs(vertical_source)
    if horizontal == source_horizontal:
        return vertical_source
    if not vertical:
        return crs if not previous_vertical and horizontal == crs else horizontal
    components = [horizontal.to_dict(projjson=True), vertical]
    name = " + ".join(component.get("source_crs", component)["name"] for component in components)
    return _parse_projjson({"type": "CompoundCRS", "name": name, "components": components})


@functools.lru_cache(64)
def get_geocentric_crs(crs: CRS) -> tuple[CRS, float]:
    """Return the geocentric Cartesian CRS of the planet or moon of `crs`, and that body's radius in metres."""
    ellipsoid = {key: value for key, value in crs.to_dict().items() if key in ("R", "a", "b", "rf")}
    radius_m = ellipsoid.get("R", ellipsoid.get("a", _EARTH_RADIUS_M))
    if abs(radius_m / _EARTH_RADIUS_M - 1) < 0.005:
        return _EARTH_GEOCENTRIC_CRS, _EARTH_RADIUS_M
    return CRS.from_dict(proj="geocent", **ellipsoid), radius_m
