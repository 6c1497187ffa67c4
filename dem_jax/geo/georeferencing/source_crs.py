"""Resolves the CRS of a raster: its own, that of a `.prj` beside it, or the one that the user names."""

from dataclasses import replace

from rasterio.crs import CRS
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo.detection import coordinates
from dem_jax.geo.georeferencing import crs
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers import discovery


def resolve_grid(dataset: DatasetReader, name: str, src_crs: str | None) -> Grid:
    """Return the grid of `dataset`, with `src_crs` if it has no CRS. `name` is for error messages."""
    dataset_crs = dataset.crs
    if not crs.is_geographic_or_projected(dataset_crs):
        dataset_crs = _read_prj_file(dataset, src_crs) or dataset_crs or _read_axis_crs(dataset, src_crs)
    grid = Grid(dataset.shape, dataset.transform, dataset_crs or None)
    if src_crs is not None:
        grid = _assign_crs(grid, name, crs.parse_crs(src_crs, "`src_crs=`"))
    has_linear_unit = not grid.crs or grid.crs.is_projected
    if has_linear_unit and coordinates.are_probably_degrees(grid.bounds, abs(grid.transform.determinant)):
        crs_status = "has a CRS in metres or feet" if grid.crs else "has no CRS"
        message = f"{name} {crs_status}, but its coordinates look like degrees; name it, as in `src_crs='EPSG:4326'`"
        return Grid(grid.shape, grid.transform, grid.crs, message)
    return grid


def _read_prj_file(dataset: DatasetReader, src_crs: str | None) -> CRS | None:
    """Parse the `.prj` beside `dataset`. GDAL reads it for only a few formats, and never with a world file."""
    if dataset.transform.is_identity or not dataset.files:
        return None
    for path, text in discovery.read_prj_files(dataset.files[0]):
        try:
            return crs.parse_crs(text, str(path))
        except InputError:
            if text and src_crs is None:
                raise
    return None


def _read_axis_crs(dataset: DatasetReader, src_crs: str | None) -> CRS | None:
    """Return WGS 84 if the axes are in degrees. NetCDF files often state only those units."""
    axis_units = {value for key, value in dataset.tags().items() if key.endswith("#units")}
    return CRS.from_epsg(4326) if {"degrees_east", "degrees_north"} <= axis_units and src_crs is None else None


def _assign_crs(grid: Grid, name: str, src_crs: CRS) -> Grid:
    if grid.crs and crs.is_geographic_or_projected(grid.crs):
        if not crs.are_equivalent(crs.get_horizontal_crs(grid.crs), crs.get_horizontal_crs(src_crs)):
            raise InputError(f"{name} has its own CRS, {grid.crs.to_string():.60}, and `src_crs=` names another")
        return grid
    if grid.transform.is_identity:
        raise InputError(f"{name} has no position on any map, so `src_crs=` cannot place it; it needs a world file")
    if src_crs.is_geographic and not coordinates.are_valid_degrees(grid.bounds):
        raise InputError(f"`src_crs=` is in degrees, but the coordinates of {name} are not")
    return replace(grid, crs=src_crs)
