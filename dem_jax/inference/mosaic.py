"""A raster kept as a VRT over a directory of tiles, which can be written in any order and over several runs."""

import xml.etree.ElementTree as ET
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dem_jax._internal import files
from dem_jax._internal.atomic_write import OutputTransaction
from dem_jax.errors import OutputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers import vrt
from dem_jax.geo.writers.geotiff_profile import RASTER_SIDECAR_PATTERNS, GeoTiffProfile, check_raster_path
from dem_jax.inference.change_detection import serialize_grid
from dem_jax.inference.tile_store import (
    JOB_FILE_NAME,
    GeoTiffTileStore,
    check_has_job_file,
    check_no_unknown_files,
    read_job,
)
from dem_jax.windows import Window

_REPLACEMENT_DIRECTORY = ".next"  # holds the tiles of another job until they are complete


@dataclass(frozen=True)
class PendingTiles:
    """The store of a mosaic's tiles, and the windows whose tiles are missing or damaged."""

    store: GeoTiffTileStore
    windows: frozenset[Window]


def _format_vrt(tiles: GeoTiffTileStore, windows: Iterable[Window], directory: str, extra_tags: dict[str, str]) -> str:
    """Return the XML of a VRT over the tiles that exist in `directory`. A tile without valid cells has no file."""
    root = vrt.create_dataset(tiles.grid)
    file_format = tiles.file_format
    vrt.add_tags(root, {**file_format.tags, **extra_tags})
    band = vrt.add_band(root, 1, file_format.dtype, NoDataValue=file_format.nodata, UnitType=file_format.unit or None)
    for window in windows:
        path = tiles.get_tile_path(window)
        if path.exists():
            vrt.add_source(band, "SimpleSource", f"{directory}/{path.name}", window, relative=True, SourceBand=1)
    ET.indent(root)
    return ET.tostring(root, "unicode")


class Mosaic:
    """Reserves the VRT at `path`, and the directory of tiles beside it."""

    def __init__(self, transaction: OutputTransaction, path: Path, grid: Grid, file_format: GeoTiffProfile) -> None:
        self._grid = grid
        self._format = file_format
        self._overwrite = transaction.overwrite
        self._tile_directory = files.resolve_path(path).with_suffix(".tiles")  # GDAL follows a link to a VRT
        for name in (path, self._tile_directory):
            check_raster_path(name, transaction.inputs)
        if "\\" in self._tile_directory.name:
            raise OutputError(f"{path}: GDAL parses a backslash in the name of a VRT as a directory separator")
        self._temporary_directory = transaction.reserve_directory(self._tile_directory, overwrite=True)
        self._temporary_vrt_path = transaction.reserve_file(
            path, overwrite=(self._tile_directory / JOB_FILE_NAME).exists(), sidecars=RASTER_SIDECAR_PATTERNS
        )
        check_has_job_file(self._tile_directory)
        if all(
            read_job(directory).get("grid") != serialize_grid(grid)
            for directory in (self._tile_directory, self._tile_directory / _REPLACEMENT_DIRECTORY)
        ):
            self._check_free_space()  # before the windows are listed, since an oversized grid has too many

    def _check_free_space(self, completed_fraction: float = 0) -> None:
        self._format.check_free_space(
            self._grid,
            self._tile_directory if self._tile_directory.exists() else self._tile_directory.parent,
            completed_fraction,
        )

    def _choose_work_directory(self, job: dict[str, Any]) -> Path:
        """Return the tile directory, or a subdirectory if it has another job's tiles, which stay until the end."""
        previous_job = read_job(self._tile_directory)
        if previous_job == job or not (self._tile_directory / JOB_FILE_NAME).exists():
            return self._tile_directory
        if not self._overwrite:
            changed_keys = " and ".join(key for key in job if previous_job.get(key) != job[key])
            reason = f"{self._tile_directory} was made with another {changed_keys}"
            unreadable = f"{self._tile_directory / JOB_FILE_NAME} is damaged, or from another version of dem-jax"
            raise OutputError(f"{reason if previous_job else unreadable}; use `overwrite=True` to start again")
        check_no_unknown_files(self._tile_directory)
        return self._tile_directory / _REPLACEMENT_DIRECTORY

    def prepare_tiles(self, windows: Sequence[Window], job: dict[str, Any]) -> PendingTiles:
        """Create the directory of tiles, remove the damaged ones, and return those that must be written.

        Args:
            windows: The tiles, which partition the grid.
            job: All that the tiles depend on except the grid, as JSON values.
        """
        job = job | {"grid": serialize_grid(self._grid)}
        tiles = GeoTiffTileStore(self._choose_work_directory(job), job, ".tif", self._grid, self._format)
        if tiles.directory == self._tile_directory or read_job(tiles.directory) != job:
            files.remove_path(self._tile_directory / _REPLACEMENT_DIRECTORY)
        missing_windows = tiles.find_missing_windows(windows)
        self._check_free_space(completed_fraction=1 - len(missing_windows) / len(windows))
        tiles.initialize_directory()
        for window in missing_windows:
            tiles.get_tile_path(window).unlink(missing_ok=True)
        return PendingTiles(tiles, frozenset(missing_windows))

    def write_vrt(self, tiles: GeoTiffTileStore, windows: Sequence[Window], tags: dict[str, str]) -> None:
        """Write the VRT over the complete `tiles`, with the additional metadata `tags`, and stage them to commit."""
        # Without the dot, GDAL would drop a leading space, and take `a:` for a driver or a drive.
        directory = f"./{self._tile_directory.name}"
        self._temporary_vrt_path.write_text(_format_vrt(tiles, windows, directory, tags), "utf-8")
        if tiles.directory != self._tile_directory:
            tiles.directory.rename(self._temporary_directory)

    def write_staging_vrt(self, tiles: GeoTiffTileStore, windows: Sequence[Window]) -> Path:
        """Write a temporary VRT through which `tiles` can be read before `write_vrt`, and return its path."""
        path = self._temporary_vrt_path.with_name(".staging.vrt")
        path.write_text(_format_vrt(tiles, windows, str(tiles.directory), {}), "utf-8")
        return path
