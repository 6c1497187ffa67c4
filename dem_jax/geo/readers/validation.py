"""Rejects rasters that GDAL opens without an error, but would read incorrectly or without end."""

import math

import numpy as np
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo.readers import discovery, netcdf, sidecars, text_formats

_MAX_CELL_COUNT = 10**12
_MAX_BLOCK_BYTES = 2**31
_HEADER_BYTES = 512


def check_dataset(dataset: DatasetReader, name: str) -> None:
    """Raise `InputError`, with `name` in its message, unless `dataset` is one raster on an even grid."""
    if not dataset.count:
        raise InputError(f"{name} holds several rasters; name one of {', '.join(dataset.subdatasets)}")
    _check_not_truncated(dataset, name)
    if dataset.driver == "netCDF":
        netcdf.check_coordinates(dataset, name)
    if dataset.transform.is_identity and (dataset.gcps[0] or dataset.rpcs or dataset.tags(ns="GEOLOCATION")):
        raise InputError(
            f"{name} is placed by control points or by uneven coordinates; rectify it first, with gdalwarp"
        )
    sidecars.check_sidecars_were_read(dataset)
    if dataset.transform.is_degenerate or not np.isfinite(dataset.transform[:6]).all():
        raise InputError(f"{name} has a pixel size of zero, or a position that is not a number")
    block_bytes = math.prod(dataset.block_shapes[0]) * _get_item_size(dataset)
    if dataset.height * dataset.width > _MAX_CELL_COUNT or block_bytes > _MAX_BLOCK_BYTES:
        raise InputError(
            f"{name} claims {dataset.width:,} × {dataset.height:,} cells in blocks of {block_bytes / 1e6:,.0f} MB; "
            f"the limits are {_MAX_CELL_COUNT:.0e} cells and 2 GB a block"
        )


def check_contents(dataset: DatasetReader) -> None:
    """Raise `InputError` if the file of `dataset`, which may be a member of a VRT, is truncated or malformed."""
    _check_not_truncated(dataset, dataset.name)
    text_formats.check_text_grid(dataset)


def _get_item_size(dataset: DatasetReader) -> int:
    return np.dtype(dataset.dtypes[0].replace("complex_int16", "float32")).itemsize


def _read_header(name: str) -> bytes:
    path = discovery.find_local_file(name)
    if not path:
        return b""
    with path.open("rb") as stream:
        return stream.read(_HEADER_BYTES)


def _compute_min_file_size(dataset: DatasetReader) -> int:
    """Return the size in bytes for a raw format whose missing end GDAL reads as data, and 0 for other formats."""
    data_bytes = dataset.height * dataset.width * dataset.count * _get_item_size(dataset) if dataset.count else 0
    if dataset.driver == "ENVI":
        tags = dataset.tags(ns="ENVI")
        if tags.get("file_compression", "0") == "0":
            return int(tags.get("header_offset", 0)) + data_bytes
    # The classic NetCDF format has no compression.
    if dataset.driver == "netCDF" and data_bytes and _read_header(dataset.files[0]).startswith(b"CDF"):
        return data_bytes
    if dataset.driver == "PCIDSK":
        header = _read_header(dataset.files[0])
        if header.startswith(b"PCIDSK"):
            first_block = int(header[304:320])
            block_count = int(header[320:336])
            return 512 * (first_block - 1 + block_count)
    return 0


def _check_not_truncated(dataset: DatasetReader, name: str) -> None:
    min_size = _compute_min_file_size(dataset)
    size = discovery.get_file_size(dataset.files[0]) if min_size else None
    if size is not None and size < min_size:
        raise InputError(f"{name} is truncated: it has {size:,} bytes, and its header describes {min_size:,}")
