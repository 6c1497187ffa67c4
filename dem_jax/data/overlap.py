"""Finds the grids and rasters that cover the same ground, in any combination of coordinate systems."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from scipy import ndimage

from dem_jax.errors import InputError
from dem_jax.geo import gdal
from dem_jax.geo.georeferencing import crs as coordinate_systems
from dem_jax.geo.georeferencing.grid import Grid, reproject_points
from dem_jax.geo.readers.raster import Raster

# Adjacent tiles of a point-registered product, such as SRTM, share their outer row of cells.
_EDGE_TOLERANCE_CELLS = 1.5
_MASK_SIZE = 256
_SAMPLES_PER_SIDE = 64


def has_map_position(grid: Grid) -> bool:
    """Return whether `grid` locates its cells on the ground. Without a CRS, an origin of 0 is a placeholder."""
    return coordinate_systems.is_geographic_or_projected(grid.crs) or bool(grid.transform.c and grid.transform.f)


def _get_outline(grid: Grid, inset: float = 0) -> np.ndarray:
    """Return the rows and columns, [2, N], of a ring that runs `inset` cells inside the edge of `grid`."""
    height, width = grid.shape
    inset = min(inset, height / 4, width / 4)
    box = shapely.box(inset, inset, height - inset, width - inset)
    return shapely.get_coordinates(shapely.segmentize(box, max(height, width) / 8)).T


def compute_geographic_outline(grid: Grid) -> shapely.Polygon | None:
    """Return the outline of `grid` in degrees of WGS 84, or None if it has no position on the Earth."""
    if not coordinate_systems.is_geographic_or_projected(grid.crs):
        return None
    try:
        with gdal.use_read_environment("a CRS"):
            longitudes, latitudes = reproject_points(grid.crs, CRS.from_epsg(4326), *grid.to_map(*_get_outline(grid)))
    except InputError:
        return None
    longitudes = np.unwrap(longitudes, period=360)
    longitudes -= 360 * np.round(longitudes.mean() / 360)
    return shapely.Polygon(np.stack([longitudes, latitudes], 1))


def _query_nearby(polygons: np.ndarray, margin: float) -> np.ndarray:
    return shapely.STRtree(polygons).query(polygons, "dwithin", margin * np.sqrt(shapely.area(polygons)))


def find_nearby_pairs(grids: Sequence[Grid], margin: float = 0) -> np.ndarray:
    """Return the index pairs, [2, N], of grids whose distance is at most `margin` times the first one's size.

    Grids with equal CRSs, or with none, are compared in map units. Others are compared in degrees.
    """
    crs_names = np.array([str(grid.crs) for grid in grids], object)
    pairs = _query_nearby(np.array([shapely.box(*grid.bounds) for grid in grids], object), margin)
    pairs = pairs[:, crs_names[pairs[0]] == crs_names[pairs[1]]]
    if len(set(crs_names)) < 2:
        return pairs
    outlines = [compute_geographic_outline(grid) or shapely.Polygon() for grid in grids]
    geographic_pairs = _query_nearby(np.array(outlines, object), margin)
    return np.hstack([pairs, geographic_pairs[:, crs_names[geographic_pairs[0]] != crs_names[geographic_pairs[1]]]])


def compute_intersection(grid: Grid, other: Grid) -> shapely.Geometry:
    """Return the part of `grid` that `other` covers by more than an edge row, with rows as x and columns as y."""
    with contextlib.suppress(InputError):  # `other` lies outside the area of use of `grid.crs`
        other_outline = shapely.Polygon(other.locate_in(grid, *_get_outline(other, _EDGE_TOLERANCE_CELLS)).T)
        return shapely.intersection(shapely.box(0, 0, *grid.shape), shapely.make_valid(other_outline))
    return shapely.Polygon()


def _read_valid_mask(path: Path, grid: Grid) -> np.ndarray:
    """Return a subsampled mask of the cells that the file's metadata does not mark as nodata."""
    shape = tuple(np.minimum(grid.shape, _MASK_SIZE).tolist())
    with gdal.use_read_environment(str(path)):
        raster = Raster(path)  # its dataset closes when it is garbage-collected
        values = raster.dataset.read(1, out_shape=shape, masked=True)
    is_valid = ~np.ma.getmaskarray(values) & np.isfinite(values.data)
    return ndimage.binary_erosion(is_valid, border_value=1)


def _sample_mask(mask: np.ndarray, grid: Grid, positions: np.ndarray) -> np.ndarray:
    indices = positions * np.divide(mask.shape, grid.shape)[:, None]
    return mask.flat[np.ravel_multi_index(tuple(indices.astype(int)), mask.shape, mode="clip")]


def find_overlapping_rasters(rasters: Sequence[tuple[str, Path, Grid]]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of (split, path, grid) items in different splits that have data on the same ground."""
    indices = [index for index, (_, _, grid) in enumerate(rasters) if has_map_position(grid)]
    if len({rasters[index][0] for index in indices}) < 2:
        return
    read_valid_mask = functools.lru_cache(16)(_read_valid_mask)
    for pair in find_nearby_pairs([rasters[index][2] for index in indices]).T:
        first, second = indices[pair[0]], indices[pair[1]]
        split, path, grid = rasters[first]
        other_split, other_path, other_grid = rasters[second]
        if first > second or split == other_split:
            continue
        intersection = compute_intersection(grid, other_grid)
        if not intersection.area:
            continue
        corners = np.reshape(intersection.bounds, (2, 2))
        axes = np.linspace(corners[0], corners[1], 2 * _SAMPLES_PER_SIDE + 1)[1::2].T
        positions = np.reshape(np.meshgrid(*axes), (2, -1))
        positions = positions[:, shapely.contains_xy(intersection, *positions)]
        is_valid = _sample_mask(read_valid_mask(path, grid), grid, positions)
        other_positions = grid.locate_in(other_grid, *positions)
        is_valid &= _sample_mask(read_valid_mask(other_path, other_grid), other_grid, other_positions)
        if is_valid.any():
            yield first, second
