"""Reads polygons with their attributes, and rasterizes them."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import pyogrio.util
import shapely
from rasterio import features
from rasterio.crs import CRS

from dem_jax.errors import InputError
from dem_jax.geo import gdal
from dem_jax.geo.georeferencing.grid import Grid, reproject_points

LAYER_NAME = "buildings"
PYOGRIO_ERRORS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)


class Features(NamedTuple):
    """Single polygons, [N], and the values of each attribute field, [N]."""

    polygons: np.ndarray
    fields: dict[str, np.ndarray]


def _reproject_polygons(polygons: np.ndarray, source: CRS, target: CRS) -> np.ndarray:
    return (
        shapely.transform(polygons, lambda xy: reproject_points(source, target, *xy.T).T) if len(polygons) else polygons
    )


def _get_literal_name(path: Path) -> str:
    """Return a name under which pyogrio opens `path` itself. It parses `a!b` as a file in an archive."""
    name = str(path.absolute())
    return name if pyogrio.util.vsi_path(name) == name else f"/vsisubfile/0,{name}"


def _find_label_layer(path: Path) -> str:
    """Return the layer named `buildings`, or else the only one that can hold polygons."""
    layers = pyogrio.list_layers(_get_literal_name(path))
    names = [name for name, kind in layers if kind and not re.search("Point|LineString", kind)]
    if not names:
        raise InputError(f"{path} holds no polygon, only points, lines or tables")
    if len(names) > 1 and LAYER_NAME not in names:
        raise InputError(f"{path} has the layers {', '.join(names)}; name the one with the labels {LAYER_NAME}")
    return LAYER_NAME if LAYER_NAME in names else names[0]


def _split_into_polygons(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    polygons = shapes
    indices = np.arange(len(shapes))
    for _ in range(2):  # a collection may hold multipolygons
        polygons, part_indices = shapely.get_parts(polygons, return_index=True)
        indices = indices[part_indices]
    is_polygon = (shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(polygons)
    return polygons[is_polygon], indices[is_polygon]


def extract_polygons(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid single polygons in `shapes`, and for each the index of the shape that it came from."""
    return _split_into_polygons(shapely.make_valid(shapes))


def _count_rings(geometry: Any) -> int:
    """Return the number of rings in a GeoJSON geometry."""
    if not isinstance(geometry, dict):
        return 0
    coordinates = geometry.get("coordinates") or []
    polygons = {"polygon": [coordinates], "multipolygon": coordinates}.get(str(geometry.get("type")).lower(), [])
    ring_count = sum(sum(ring != [] for ring in rings) for rings in polygons)
    return ring_count + sum(map(_count_rings, geometry.get("geometries", [])))


def _is_complete(path: Path, info: dict[str, Any], shapes: np.ndarray) -> bool:
    """Return whether `shapes` has every geometry of the file. GDAL skips a damaged one without an error."""
    if not np.isfinite(shapely.get_coordinates(shapes)).all():
        return False
    missing_count = shapely.is_missing(shapes).sum()
    if info["driver"] == "GeoJSON":
        content = json.loads(path.read_text("utf-8-sig", "replace"), strict=False)
        geometries = [
            feature.get("geometry", feature.get("coordinates") and feature)
            for feature in content.get("features", [content])
        ]
        ring_count = len(shapely.get_rings(_split_into_polygons(shapes)[0]))
        has_all_geometries = len(shapes) - missing_count >= len(geometries) - geometries.count(None)
        return has_all_geometries and ring_count >= sum(map(_count_rings, geometries))
    if missing_count and info["driver"] == "GPKG":
        null_filter = f'"{info["geometry_name"]}" IS NULL'
        return missing_count <= len(
            pyogrio.raw.read(_get_literal_name(path), info["layer_name"], columns=[], where=null_filter)[2]
        )
    if missing_count and info["driver"] == "ESRI Shapefile":
        index = path.with_suffix(".SHX" if path.suffix.isupper() else ".shx")
        # The record of a null shape is two 16-bit words long.
        return missing_count <= (np.fromfile(index, ">i4", offset=100)[1::2] == 2).sum()
    return True


def _read_layer(name: str, info: dict[str, Any]) -> tuple[Any, ...]:
    """Read the geometries and the scalar fields. Text that is not UTF-8 is read as Latin-1, which cannot fail."""
    types = zip(info["fields"], info["ogr_types"], strict=True)
    columns = [field for field, kind in types if kind in ("OFTString", "OFTInteger", "OFTInteger64", "OFTReal")]
    try:
        return pyogrio.raw.read(name, info["layer_name"], columns=columns, force_2d=True)
    except UnicodeDecodeError:
        return pyogrio.raw.read(name, info["layer_name"], columns=columns, force_2d=True, encoding="latin-1")


def read_features(path: Path, crs: CRS | None) -> Features:
    """Return the polygons of a file in `crs`. Points, lines and features without a geometry are skipped."""
    name = _get_literal_name(path)
    try:
        # GDAL warns about the damaged geometries that `_is_complete` detects.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            info = pyogrio.read_info(name, _find_label_layer(path))
            metadata, _, wkb, columns = _read_layer(name, info)
            shapes = shapely.from_wkb(wkb, on_invalid="fix")
            is_complete = _is_complete(path, info, shapes)
    except (*PYOGRIO_ERRORS, json.JSONDecodeError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not is_complete:
        raise InputError(f"{path} has a feature that is cut short or malformed, or whose coordinates are not numbers")
    polygons, indices = extract_polygons(shapes)
    if len(wkb) and not len(polygons):
        raise InputError(f"{path} holds no polygon, only points, lines or empty features")
    fields = {str(field): column[indices] for field, column in zip(metadata["fields"], columns, strict=True)}
    if not (crs and info["crs"]):
        return Features(polygons, fields)
    try:
        return Features(_reproject_polygons(polygons, CRS.from_user_input(info["crs"]), crs), fields)
    except InputError:
        raise InputError(f"{path}: its coordinates do not fit its CRS ({info['crs'][:40]})") from None


def rasterize_polygons(tree: shapely.STRtree, grid: Grid) -> np.ndarray:
    """Return int32 [H, W]: one more than the index of the polygon that contains each cell's centre, or 0."""
    indices = np.sort(tree.query(shapely.box(*grid.bounds)))
    if not len(indices):
        return np.zeros(grid.shape, np.int32)
    shapes = zip(tree.geometries[indices], indices + 1, strict=True)
    with gdal.suppress_georeferencing_warning():
        return features.rasterize(shapes, grid.shape, transform=grid.transform, dtype="int32")
