"""Calls GDAL with a configuration that lasts only for the call, and converts its errors."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.io import DatasetReader

from dem_jax.errors import InputError

_WARNINGS_LOCK = threading.RLock()  # `catch_warnings` is not thread-safe
_READ_CONFIG = {
    "GDAL_ONE_BIG_READ": "NO",  # direct I/O on a raw grid returns zeros past the end of the file
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO",  # writes no file beside a .gz
    "CPL_VSIL_GZIP_SAVE_INFO": "NO",  # the cached index would be stale after a change to the .gz
    "GDAL_NETCDF_IGNORE_XY_AXIS_NAME_CHECKS": "YES",  # uses coordinate variables that have no CF attributes
}


def get_root_cause_message(error: BaseException) -> str:
    """Return the message of the root cause, which rasterio puts at the end of the exception chain."""
    while error.__cause__:
        error = error.__cause__
    return str(error)


@contextlib.contextmanager
def suppress_georeferencing_warning() -> Iterator[None]:
    """Suppress the warning for a raster without georeferencing. The block holds a lock, so it must be short."""
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        yield


@contextlib.contextmanager
def use_read_environment(name: str, config: Mapping[str, str] | None = None) -> Iterator[None]:
    """Apply the read configuration and `config`, and convert GDAL's errors to an `InputError` that has `name`."""
    try:
        with rasterio.Env(**_READ_CONFIG, **config or {}):
            yield
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError, CPLE_BaseError) as error:
        cause = get_root_cause_message(error).removeprefix(f"{name}: ").partition("\n")[0]
        raise InputError(f"cannot read {name}: {cause}") from error
    except UnicodeError as error:
        escaped_name = name.encode(errors="backslashreplace").decode()
        raise InputError(f"cannot read {escaped_name}: GDAL needs file names and tags in UTF-8") from error


def open_dataset(name: str, display_name: str | None = None) -> DatasetReader:
    """Open a raster for reading. An `InputError` has `display_name`, or else `name`."""
    with use_read_environment(display_name or name), suppress_georeferencing_warning():
        return rasterio.open(name)
