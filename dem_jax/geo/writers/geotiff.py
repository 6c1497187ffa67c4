"""Writes GeoTIFFs, and detects the failed writes that GDAL would ignore."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
import rasterio.windows
from rasterio._err import CPLE_BaseError

from dem_jax._internal import signals
from dem_jax.geo.gdal import get_root_cause_message, suppress_georeferencing_warning
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.deflate_blocks import append_blocks
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.windows import Window, get_full_window

WindowWriter = Callable[[Window, np.ndarray], None]


class _ErrorRecordingFile(io.FileIO):
    """A file that records its write errors. GDAL would print them and continue."""

    def __init__(self, failures: list[OSError], geotiff_path: str, mode: str = "rb") -> None:
        super().__init__(geotiff_path, mode.replace("t", ""))
        self._failures = failures

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._failures.append(error)
        return size


@contextlib.contextmanager
def _capture_write_errors(path: Path) -> Iterator[list[OSError]]:
    """Yield the list for an `_ErrorRecordingFile`. Raise its first entry, or else GDAL's error, for `path`."""
    failures: list[OSError] = []
    try:
        with rasterio.Env():
            yield failures
    except (rasterio.errors.RasterioError, CPLE_BaseError) as error:
        failures.append(OSError(None, get_root_cause_message(error)))
    if failures:
        raise OSError(failures[0].errno, failures[0].strerror, path)


@contextlib.contextmanager
def _write_geotiff(
    path: Path, grid: Grid, unit: str | None = None, get_tags: Callable[[], Mapping[str, str]] = dict, **profile: Any
) -> Iterator[WindowWriter]:
    """Yield `write(window, values)`, for values of [rows, columns] or [rows, columns, bands]."""

    def write(window: Window, values: np.ndarray) -> None:
        gdal_window = rasterio.windows.Window(window.col, window.row, window.width, window.height)
        with signals.defer_signals():
            dataset.write(np.moveaxis(np.atleast_3d(values), 2, 0), window=gdal_window)
        if failures:
            raise rasterio.errors.RasterioIOError

    # GDAL calls back into Python to write, and would swallow an interrupt there along with the data.
    with _capture_write_errors(path) as failures, contextlib.ExitStack() as stack:
        with signals.defer_signals(), suppress_georeferencing_warning():
            dataset = rasterio.open(
                str(path), "w", "GTiff", grid.shape[1], grid.shape[0], crs=grid.crs, transform=grid.transform,
                opener=functools.partial(_ErrorRecordingFile, failures), **profile,
            )  # fmt: skip
            stack.callback(signals.defer_signals()(dataset.close))
        if unit:
            dataset.units = [unit]
        dataset.update_tags(**get_tags())
        yield write
        with signals.defer_signals():
            dataset.update_tags(**get_tags())


def _update_tags(path: Path, tags: Mapping[str, str]) -> None:
    with _capture_write_errors(path) as failures, signals.defer_signals():
        with suppress_georeferencing_warning():
            dataset = rasterio.open(str(path), "r+", opener=functools.partial(_ErrorRecordingFile, failures))
        with dataset:
            dataset.update_tags(**tags)


@contextlib.contextmanager
def _write_default_blocks(
    path: Path, grid: Grid, unit: str | None, get_tags: Callable[[], Mapping[str, str]], **profile: Any
) -> Iterator[WindowWriter]:
    """Like `_write_geotiff`, but GDAL writes only the metadata, and `append_blocks` writes the values."""
    initial_tags = get_tags()
    with _write_geotiff(path, grid, unit, lambda: initial_tags, **profile):
        pass
    with append_blocks(path, grid.shape) as write:
        yield write
    if get_tags() != initial_tags:
        _update_tags(path, get_tags())


def _copy_as_cog(source_path: Path, path: Path, options: dict[str, str]) -> None:
    with _capture_write_errors(path) as failures, signals.defer_signals():
        with suppress_georeferencing_warning():
            source = rasterio.open(str(source_path), opener=functools.partial(_ErrorRecordingFile, failures))
        with source:
            # A copy takes no opener, but the source's serves every file in its directory.
            opener_path = source.files[0].removesuffix(source_path.name) + path.name
            rasterio.shutil.copy(source, opener_path, driver="COG", **options)


@contextlib.contextmanager
def write_raster(
    path: Path,
    grid: Grid,
    file_format: GeoTiffProfile,
    get_final_tags: Callable[[], Mapping[str, str]] = dict,
    *,
    is_block_aligned: bool = False,
) -> Iterator[WindowWriter]:
    """Yield `write(window, values)`. Windows that are never written are nodata, and take no space.

    `is_block_aligned` states that every window consists of whole blocks, which allows faster compression.
    """
    # A COG can only be copied from a whole raster.
    geotiff_path = path.with_name(".plain") if file_format.cog else path
    geotiff_format = dataclasses.replace(file_format, options={}, cog=False) if file_format.cog else file_format
    profile: dict[str, Any] = {"count": 1, "dtype": geotiff_format.dtype, "nodata": geotiff_format.nodata}
    options = geotiff_format.get_creation_options(grid, "GTiff")
    profile |= options
    default_options = GeoTiffProfile().get_creation_options(grid, "GTiff")
    is_default_float32 = file_format.dtype == "float32" and options == default_options
    open_writer = _write_default_blocks if is_block_aligned and is_default_float32 else _write_geotiff
    with open_writer(
        geotiff_path, grid, file_format.unit, lambda: {**file_format.tags, **get_final_tags()}, **profile
    ) as write:
        yield write
    if file_format.cog:
        _copy_as_cog(geotiff_path, path, file_format.get_creation_options(grid, "COG"))
        geotiff_path.unlink()


def save_array(path: Path, values: np.ndarray, grid: Grid, **profile: Any) -> None:
    """Write `values`, [H, W] or [H, W, bands], as a GeoTIFF with the rasterio creation options `profile`."""
    with _write_geotiff(path, grid, count=np.atleast_3d(values).shape[2], dtype=values.dtype, **profile) as write:
        write(get_full_window(grid.shape), values)
