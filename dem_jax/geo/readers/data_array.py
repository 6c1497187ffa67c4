"""Adapts an xarray DataArray to rasterio's dataset interface, and wraps a result as a georeferenced DataArray."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import rasterio.windows
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.transform import Affine

from dem_jax._internal.files import StrPath
from dem_jax._internal.imports import import_extra
from dem_jax.errors import InputError
from dem_jax.geo.detection import coordinates
from dem_jax.geo.georeferencing.grid import Grid

if TYPE_CHECKING:
    from xarray import DataArray

type RasterSource = StrPath | DataArray


def is_data_array(value: object) -> TypeGuard["DataArray"]:
    """Return whether `value` is a DataArray, without importing xarray."""
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def _get_spatial_dims(array: "DataArray") -> tuple[Any, Any]:
    """Return the names of the y and x dimensions."""
    if {"lat", "lon"} <= set(array.dims):
        return "lat", "lon"
    try:
        return array.rio.y_dim, array.rio.x_dim
    except import_extra("rioxarray", "gis").exceptions.MissingSpatialDimensionError:
        raise InputError(f"a DataArray needs the dimensions y and x, but has {array.dims}") from None


def _get_axis_transform(array: "DataArray", dim: Any, stored_start: float, stored_step: float) -> tuple[float, float]:
    """Return the origin and the step of `dim`. The stored values are more precise, but are stale after slicing."""
    if dim not in array.coords:
        return stored_start, stored_step
    centres = array[dim].to_numpy()
    if not coordinates.is_evenly_spaced(centres):
        raise InputError(f"the DataArray has uneven coordinates in `{dim}`; resample it to an even grid first")
    step = (float(centres[-1]) - float(centres[0])) / (len(centres) - 1) if len(centres) > 1 else stored_step
    start = float(centres[0]) - step / 2
    matches_stored = abs(step - stored_step) * len(centres) + abs(start - stored_start) < 1e-6 * abs(step)
    return (stored_start, stored_step) if matches_stored else (start, step)


class ArrayDataset:
    """The subset of rasterio's dataset that `Raster` uses. A lazy array is computed only where it is read."""

    driver = "MEM"
    name = "the DataArray"
    files = ()
    gcps = ((), None)
    rpcs = None

    def __init__(self, array: "DataArray") -> None:
        import_extra("rioxarray", "gis")
        y, x = _get_spatial_dims(array)
        other_dims = [dim for dim in array.dims if dim not in (y, x)]
        bands = [dim for dim in other_dims if array.sizes[dim] > 1]
        if len(bands) > 1 or not array.size or array.dtype.kind not in "iuf":
            raise InputError(f"a DataArray must be one raster of numbers, not {array.dtype} of {dict(array.sizes)}")
        values = array.variable.squeeze([dim for dim in other_dims if dim not in bands])
        self._values = values.transpose(*bands, y, x)
        self.count = self._values.shape[0] if bands else 1
        self.height, self.width = self._values.shape[-2:]
        self.shape = self.height, self.width
        self.crs = array.rio.crs
        self.chunk_shape = tuple(max(sizes) for sizes in self._values.chunks[-2:]) if array.chunks else None
        self.block_shapes = [(1, 1)]

        stored = array.coords[array.rio.grid_mapping].attrs if array.rio.grid_mapping in array.coords else {}
        transform = Affine.from_gdal(*map(float, stored.get("GeoTransform", "0 1 0 0 0 1").split()))
        if not (transform.b or transform.d):
            left, x_step = _get_axis_transform(array, x, transform.c, transform.a)
            top, y_step = _get_axis_transform(array, y, transform.f, transform.e)
            transform = Affine(x_step, 0, left, 0, y_step, top)
        self.transform = transform
        self._tags = {f"{dim}#units": array[dim].attrs.get("units") for dim in (y, x)}

        def get_band_attributes(key: str, default: Any) -> list[Any]:
            values = np.ravel(array.attrs.get(key, default)).tolist()
            return values if len(values) == self.count else [values[0] if len(values) == 1 else default] * self.count

        self.nodata = array.rio.nodata
        self.nodatavals = [self.nodata] * self.count
        self.dtypes = [array.dtype.name] * self.count
        self.scales = get_band_attributes("scale_factor", 1)
        self.offsets = get_band_attributes("add_offset", 0)
        self.units = get_band_attributes("units", None)
        self.descriptions = get_band_attributes("long_name", None)
        if bands and array[bands[0]].dtype.kind in "UO":
            self.descriptions = array[bands[0]].to_numpy().tolist()
        self.colorinterp = [ColorInterp.undefined] * self.count
        self.mask_flag_enums = [[MaskFlags.all_valid if self.nodata is None else MaskFlags.nodata]] * self.count

    def tags(self, band: int = 0, ns: str | None = None) -> dict[str, Any]:
        return {} if band or ns else self._tags

    def read(
        self,
        bands: Sequence[int],
        window: rasterio.windows.Window | None = None,
        out_shape: tuple[int, ...] | None = None,
        masked: bool = False,
    ) -> np.ndarray:
        """Return [bands, H, W]: `window`, or else the full array decimated to `out_shape` by nearest neighbour."""
        if out_shape:
            indices = [
                ((np.arange(n) + 0.5) * side / n).astype(int) for n, side in zip(out_shape[1:], self.shape, strict=True)
            ]
        selection = self._values[(..., *(window.toslices() if window else indices))]
        # The synchronous scheduler avoids a nested thread pool when the caller is itself a Dask task.
        values = selection.compute(scheduler="synchronous").to_numpy()
        values = values.reshape(self.count, *values.shape[-2:])[np.subtract(bands, 1)]
        return np.ma.masked_where(values == self.nodata, values) if masked else values

    def read_masks(self, bands: Sequence[int], window: rasterio.windows.Window) -> np.ndarray:
        """Return an all-valid mask [1, H, W]. `Raster` compares the values with the nodata value itself."""
        return np.ones((1, window.height, window.width), bool)


def create_data_array_like(source: "DataArray", values: Any, grid: Grid, attributes: dict[str, str]) -> "DataArray":
    """Return `values` [H, W] as a DataArray on `grid`, with the name and the dimension order of `source`."""
    xarray = import_extra("xarray", "gis")
    y, x = _get_spatial_dims(source)
    transform = grid.transform
    singleton_dims = [dim for dim in source.dims if dim not in (y, x) and source.sizes[dim] == 1]
    dim_order = [dim for dim in source.dims if dim in (*singleton_dims, y, x)]
    scalar_coords = {
        name: coordinate
        for name, coordinate in source.coords.items()
        if set(coordinate.dims) <= set(singleton_dims) and name != source.rio.grid_mapping
    }
    result = xarray.DataArray(
        values[(None,) * len(singleton_dims)], scalar_coords, (*singleton_dims, y, x), source.name, attributes
    )
    if not (transform.b or transform.d):
        rows, cols = (np.arange(n) + 0.5 for n in grid.shape)
        result = result.assign_coords({y: transform.e * rows + transform.f, x: transform.a * cols + transform.c})
    result = result.transpose(*dim_order)
    if not grid.is_geographic and y != "y":  # the names lat and lon do not apply to a projected grid
        result = result.rename({y: "y", x: "x"})
        y, x = "y", "x"
    result.rio.set_spatial_dims(x, y).rio.write_nodata(np.nan, inplace=True)
    result.rio.write_transform(transform, inplace=True)
    return result.rio.write_crs(grid.crs, inplace=True) if grid.crs else result
