"""The creation options of a GeoTIFF, and the checks of its path and of the free disk space."""

import logging.handlers
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import rasterio.windows
from rasterio._err import CPLE_BaseError

from dem_jax._internal import files
from dem_jax._internal.atomic_write import OutputTransaction
from dem_jax.errors import OutputError
from dem_jax.geo.gdal import get_root_cause_message, suppress_georeferencing_warning
from dem_jax.geo.georeferencing.grid import Grid

GEOTIFF_BLOCK_SIZE = 256
_MAX_SIDE_LENGTH = 2**31 - 1  # GDAL's limit
RASTER_SIDECAR_PATTERNS = ("{name}.ovr", "{name}.aux.xml", "{name}.msk")
_WORLD_FILE_PATTERNS = {"TFW": "{stem}.tfw", "WORLDFILE": "{stem}.wld"}  # keyed by creation option


@dataclass(frozen=True)
class GeoTiffProfile:
    """The storage format of a one-band raster.

    Attributes:
        dtype: "float32", whose nodata value is NaN, or "uint8", whose nodata value is 255.
        unit: The unit tag of the band.
        options: GDAL creation options, which override the defaults.
        cog: Whether the file is a Cloud Optimized GeoTIFF.
        tags: The metadata of the dataset.
    """

    dtype: str = "float32"
    unit: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    cog: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def nodata(self) -> float:
        return np.nan if self.dtype == "float32" else 255

    @property
    def compression_ratio(self) -> float:
        """The expected size of the compressed values, as a fraction of their size: for heights, or for a mask."""
        return 0.5 if self.dtype == "float32" else 0.02

    @property
    def sidecars(self) -> list[str]:
        """The name patterns of the files that may accompany the raster."""
        keys = map(str.upper, self.options)
        return [*RASTER_SIDECAR_PATTERNS, *(_WORLD_FILE_PATTERNS[key] for key in keys if key in _WORLD_FILE_PATTERNS)]

    def _compute_uncompressed_bytes(self, grid: Grid) -> int:
        return math.prod(grid.shape) * np.dtype(self.dtype).itemsize

    def get_creation_options(self, grid: Grid, driver: str) -> dict[str, str]:
        """Return the GDAL creation options for `driver`, which is "GTiff" or "COG"."""
        # A classic TIFF is limited to 4 GiB. Overviews add a third, and the data may be incompressible.
        bigtiff = "YES" if self._compute_uncompressed_bytes(grid) > 2.5e9 else "NO"
        options = {"COMPRESS": "DEFLATE", "NUM_THREADS": "ALL_CPUS", "BIGTIFF": bigtiff, "SPARSE_OK": "TRUE"}
        if driver == "COG":
            options |= {"PREDICTOR": "YES", "OVERVIEW_RESAMPLING": "AVERAGE", "LEVEL": "1"}
        else:
            options |= {"TILED": "YES", "PREDICTOR": "3" if self.dtype == "float32" else "1", "ZLEVEL": "1"}
        user_options = {key.upper(): str(value) for key, value in self.options.items()}
        if user_options.get("COMPRESS", "DEFLATE").upper() not in ("DEFLATE", "LZW", "ZSTD"):
            options = {key: value for key, value in options.items() if key not in ("PREDICTOR", "LEVEL", "ZLEVEL")}
        return options | user_options

    def check_options(self) -> None:
        """Raise `OutputError` if GDAL rejects or warns about `options` for a one-cell raster in memory."""
        if not self.options:
            return
        warning_handler = logging.handlers.BufferingHandler(100)
        warning_handler.setLevel(logging.WARNING)
        driver = "COG" if self.cog else "GTiff"
        logger = logging.getLogger("rasterio")
        logger.addHandler(warning_handler)
        try:
            with rasterio.MemoryFile() as file, suppress_georeferencing_warning():
                options = self.get_creation_options(Grid((1, 1)), driver)
                rasterio.open(file.name, "w", driver, 1, 1, 1, dtype=self.dtype, **options).close()
        except (rasterio.errors.RasterioError, CPLE_BaseError, ValueError) as error:
            raise OutputError(f"bad creation options: {get_root_cause_message(error)}") from error
        finally:
            logger.removeHandler(warning_handler)
        if warning_handler.buffer:
            raise OutputError(f"bad creation options: {warning_handler.buffer[0].getMessage()}")

    def check_free_space(self, grid: Grid, directory: Path, completed_fraction: float = 0) -> None:
        """Raise `OutputError` if the unwritten fraction of a raster on `grid` is not expected to fit in `directory`."""
        is_uncompressed = self.get_creation_options(grid, "GTiff")["COMPRESS"].upper() == "NONE"
        compression_ratio = 1 if is_uncompressed and self.dtype == "float32" else self.compression_ratio
        # A COG has overviews, and is copied from a temporary GeoTIFF.
        copy_factor = 2.4 if self.cog else 1
        total_bytes = self._compute_uncompressed_bytes(grid) * compression_ratio * copy_factor
        required_bytes = total_bytes * (1 - completed_fraction)
        free_bytes = shutil.disk_usage(directory).free
        if required_bytes > free_bytes or max(grid.shape) > _MAX_SIDE_LENGTH:
            raise OutputError(
                f"the output would have {grid.shape[1]:,} × {grid.shape[0]:,} cells and take about "
                f"{required_bytes / 1e9:,.2f} GB, but {directory} has {free_bytes / 1e9:,.2f} GB free"
            )


def check_raster_path(path: Path, inputs: Iterable[Path]) -> None:
    """Raise `OutputError` if `path` is not UTF-8, or is inside a directory of source tiles among `inputs`."""
    try:
        f"{path}{files.resolve_path(path)}".encode()
    except UnicodeEncodeError:
        raise OutputError(f"cannot write {path}: the path of a raster must be UTF-8") from None
    absolute_path = Path(os.path.normpath(path.absolute()))
    ancestors = {*map(files.resolve_path, absolute_path.parents), *files.resolve_path(path).parents}
    for directory in filter(Path.is_dir, inputs):
        if files.resolve_path(directory) in ancestors:
            raise OutputError(f"{path} would become a tile of the input {directory}; write it to another directory")


def reserve_geotiff_output(transaction: OutputTransaction, path: Path, grid: Grid, file_format: GeoTiffProfile) -> Path:
    """Check the name of a GeoTIFF and the free space, and reserve `path` in `transaction`.

    Returns:
        The temporary path to write to.
    """
    if path.suffix.lower() not in (".tif", ".tiff"):
        raise OutputError(f"{path}: the output is a GeoTIFF, so its name must end in .tif")
    check_raster_path(path, transaction.inputs)
    temporary_path = transaction.reserve_file(path, sidecars=file_format.sidecars)
    file_format.check_free_space(grid, files.resolve_path(path).parent)
    return temporary_path
