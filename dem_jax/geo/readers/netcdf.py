"""Checks that GDAL has interpreted the coordinate variables of a NetCDF grid correctly."""

import contextlib

import numpy as np
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo import gdal
from dem_jax.geo.detection import coordinates

# GDAL's tags list only the variables that have attributes, so these names are tried as well.
_COMMON_NAMES = ("x", "y", "X", "Y", "lon", "lat", "longitude", "latitude", "easting", "northing")


def _read_coordinate_variables(dataset: DatasetReader) -> dict[str, np.ndarray]:
    """Return the 1-D variables that have the length of the rows or of the columns."""
    tags = dataset.tags()
    extra_dimensions = tags.get("NETCDF_DIM_EXTRA", "")[1:-1].split(",")
    excluded_names = {"NC_GLOBAL", dataset.tags(1).get("NETCDF_VARNAME"), *extra_dimensions}
    names = {key.partition("#")[0] for key in tags if "#" in key}.union(_COMMON_NAMES) - excluded_names
    variables = {}
    for name in sorted(names):
        with contextlib.suppress(InputError), gdal.open_dataset(f'NETCDF:"{dataset.files[0]}":{name}') as variable:
            if variable.height == 1 and variable.width in dataset.shape and variable.width > 1:
                variables[name] = variable.read(1)[0]
    return variables


def check_coordinates(dataset: DatasetReader, name: str) -> None:
    """Raise `InputError` if the coordinates are uneven, or if the x axis is not the last dimension."""
    transform = dataset.transform
    gdal_centres = {
        "x": transform.c + transform.a * (np.arange(dataset.width) + 0.5),
        "y": transform.f + transform.e * (np.arange(dataset.height) + 0.5),
    }
    tags = dataset.tags()
    variables = _read_coordinate_variables(dataset)
    for variable, centres in variables.items():
        # GDAL compares only three steps of each axis, and lets latitudes deviate by a tenth of a degree.
        if not coordinates.is_evenly_spaced(centres):
            raise InputError(f"{name} has uneven coordinates in `{variable}`; resample it to an even grid first")
    for variable, centres in variables.items():
        attributes = {key.removeprefix(f"{variable}#"): value for key, value in tags.items()}
        axis = coordinates.identify_axis(variable, attributes)
        if axis is None or coordinates.have_same_centres(centres, gdal_centres[axis]):
            continue
        if coordinates.have_same_centres(centres, gdal_centres["y" if axis == "x" else "x"]):
            raise InputError(
                f"{name} stores its dimensions in the order (x, y), which GDAL reads with the axes swapped; transpose "
                "it to (y, x) with xarray or ncpdq, or pass it to the Python API as a DataArray"
            )
        if transform.is_identity:
            raise InputError(f"{name} has the coordinate variable `{variable}`, but GDAL derives no position from it")
