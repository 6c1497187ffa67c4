"""Computes the output grid for a reprojection."""

import math

import numpy as np
from rasterio.crs import CRS
from rasterio.transform import Affine

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing import crs as crs_utils
from dem_jax.geo.georeferencing.grid import Bounds, Grid, normalize_bounds, reproject_points

_WGS84 = CRS.from_epsg(4326)
# Over a wider range of longitudes, a UTM projection distorts lengths by several per cent and then diverges.
_MAX_UTM_WIDTH_DEGREES = 30
# The side in cells of the intermediate grid on which the local cell size is measured.
_PROBE_GRID_SIZE = 4096


def _reproject_sample_points(grid: Grid, crs: CRS) -> np.ndarray:
    """Return evenly spaced points of `grid` in `crs`, as (x, y) of shape [2, 65, 65]. Longitudes are unwrapped."""
    x, y = reproject_points(grid.crs, crs, *grid.to_map(*grid.get_sample_points()))
    return np.array([x - 360 * np.round((x - x[32, 32]) / 360) if crs.is_geographic else x, y])


def _choose_utm_crs(grid: Grid) -> CRS:
    longitudes, latitudes = _reproject_sample_points(grid, _WGS84)
    center_latitude = latitudes[32, 32]
    width_degrees = np.ptp(longitudes)
    if not -80 <= center_latitude <= 84 or width_degrees > _MAX_UTM_WIDTH_DEGREES:
        raise InputError(
            f"the input, {width_degrees:.3g} degrees wide at latitude {center_latitude:.3g}, is too wide or too near "
            "a pole for one UTM zone; give `crs=` a code instead"
        )
    zone = int((longitudes[32, 32] + 180) // 6) % 60 + 1
    return CRS.from_epsg((32600 if center_latitude >= 0 else 32700) + zone)


def resolve_target_crs(source: Grid, name: str) -> CRS | None:
    """Parse `name`, which is "utm" or a CRS definition, and add the vertical datum of `source`.

    Returns:
        The target CRS, or None if it is equivalent to that of `source`.
    """
    if not crs_utils.is_geographic_or_projected(source.crs):
        raise InputError("the input has no CRS to convert from; name it with `src_crs=`")
    crs = _choose_utm_crs(source) if str(name).lower() == "utm" else crs_utils.parse_crs(name, "`crs=`")
    if not crs_utils.is_geographic_or_projected(crs):
        raise InputError(f"`crs=` must be a projected or geographic CRS, and {name} is neither")
    target_crs = crs_utils.replace_vertical_crs(crs, source.crs)
    if crs_utils.get_vertical_unit(crs) and not crs_utils.are_equivalent(target_crs, crs):
        raise InputError(
            "`crs=` names another vertical datum, but no height is converted; give the horizontal CRS alone"
        )
    return None if crs_utils.are_equivalent(target_crs, source.crs) else target_crs


def compute_reprojected_grid(
    source: Grid, crs: CRS, bounds: Bounds | None, scale: float, resolution: float | None
) -> Grid:
    """Return a grid of square cells in `crs`, whose edges are multiples of the cell size.

    Args:
        source: The grid of the input.
        crs: The CRS of the result.
        bounds: The area to cover, in `crs`. If None, all of `source` is covered.
        scale: Without `resolution`, a cell has the area of a source cell divided by `scale` squared.
        resolution: The cell size in metres.
    """
    if not bounds:
        x, y = _reproject_sample_points(source, crs)
        bounds = x.min(), y.min(), x.max(), y.max()
    west, south, east, north = normalize_bounds(bounds, crs.is_geographic)
    probe = Grid((1, 1), Affine(east - west, 0, west, 0, south - north, north), crs).scale_by(_PROBE_GRID_SIZE)
    if not probe.overlaps_with(source):
        raise InputError("the bounds lie outside the raster; give them in the output's CRS")
    y_step, x_step = np.divide((north - south, east - west), _PROBE_GRID_SIZE)
    if resolution:
        cell_size = (
            resolution * y_step / probe.get_ground_resolution()[0]
            if probe.is_geographic
            else resolution / probe.meters_per_map_unit
        )
    else:
        source_cell_size = math.sqrt(y_step * x_step / math.prod(probe.get_cell_size_in(source)))
        cell_size = float(f"{source_cell_size / scale:.4g}")
    return probe.align_to_cell_size(cell_size)
