"""A resumable directory of checksummed tile files, with a description of the job that they belong to."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dem_jax._internal import files
from dem_jax._internal.atomic_write import open_output_transaction, write_text
from dem_jax._internal.text import format_json
from dem_jax.errors import OutputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.geotiff import write_raster
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.inference import streaming
from dem_jax.windows import Window

JOB_FILE_NAME = "job.json"
_TILE_PATTERN = "[0-9]*_[0-9]*.*"  # also matches the sidecars of the tiles

_FORMAT_VERSION = 2
_CHECKSUM_BYTES = 8


def read_job(directory: Path) -> dict[str, Any]:
    """Return the job of the tiles in `directory`, or {} if job.json is missing, damaged or in another format."""
    try:
        record = json.loads((directory / JOB_FILE_NAME).read_bytes())
        return dict(record["job"]) if record["format"] == _FORMAT_VERSION else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def check_has_job_file(directory: Path) -> None:
    """Raise `OutputError` if `directory` has visible files but no job.json."""
    if any(directory.glob("[!.]*")) and not (directory / JOB_FILE_NAME).exists():
        raise OutputError(f"{directory} holds files that are not from an earlier run")


def check_no_unknown_files(directory: Path) -> None:
    """Raise `OutputError` if `directory` has a visible file other than job.json, tiles and their sidecars."""
    unknown_paths = set(directory.glob("[!.]*")) - set(directory.glob(_TILE_PATTERN)) - {directory / JOB_FILE_NAME}
    if unknown_paths:
        raise OutputError(f"{min(unknown_paths)} is not a tile, and would be deleted with its directory; move it first")


@dataclass(frozen=True)
class TileStore:
    """Stores one file for each window.

    Attributes:
        job: All the parameters that the files depend on, as JSON values.
        suffix: The file name extension, with its dot.
    """

    directory: Path
    job: dict[str, Any]
    suffix: str

    def get_tile_path(self, window: Window) -> Path:
        """Return the path of the file for `window`, which may not exist."""
        return self.directory / f"{window.row}_{window.col}{self.suffix}"

    def initialize_directory(self) -> None:
        """Create the directory, remove the temporary files of an interrupted run, and write job.json."""
        self.directory.mkdir(exist_ok=True)
        for temporary_path in self.directory.glob(".*.partial"):
            files.remove_path(temporary_path)
        write_text(self.directory / JOB_FILE_NAME, format_json({"format": _FORMAT_VERSION, "job": self.job}))

    def _compute_checksum(self, window: Window, content: bytes) -> bytes:
        """Return the CRC-32 of the job, `window` and `content`, so that a tile of another job or window is invalid."""
        header = json.dumps([self.job, [int(value) for value in window]]).encode()
        return b"%08x" % zlib.crc32(content, zlib.crc32(header))

    def _has_valid_checksum(self, window: Window) -> bool:
        tile_path = self.get_tile_path(window)
        content = tile_path.read_bytes() if tile_path.exists() else b""
        return content[-_CHECKSUM_BYTES:] == self._compute_checksum(window, content[:-_CHECKSUM_BYTES])

    def find_missing_windows(self, windows: Sequence[Window]) -> list[Window]:
        """Return those of `windows` whose file does not exist or has an invalid checksum."""
        checks = streaming.map_windows(self._has_valid_checksum, windows, "Checking earlier work")
        with contextlib.closing(checks):
            return [window for window, is_valid in checks if not is_valid]

    @contextlib.contextmanager
    def reserve_tile(self, window: Window, sidecars: Sequence[str] = ()) -> Iterator[Path]:
        """Yield a temporary path for the file of `window`, then append the checksum and commit the file.

        Readers ignore the trailing bytes, and one atomic rename commits both the content and its checksum.
        """
        with open_output_transaction(overwrite=True) as transaction:
            temporary_path = transaction.reserve_file(self.get_tile_path(window), sidecars=sidecars)
            yield temporary_path
            checksum = self._compute_checksum(window, temporary_path.read_bytes())
            with temporary_path.open("ab") as file:
                file.write(checksum)


@dataclass(frozen=True)
class GeoTiffTileStore(TileStore):
    """Stores each window of `grid` as a GeoTIFF."""

    grid: Grid
    file_format: GeoTiffProfile

    def write(self, window: Window, values: np.ndarray) -> None:
        """Write `values` [H, W] as the tile of `window`."""
        with (
            self.reserve_tile(window, self.file_format.sidecars) as temporary_path,
            write_raster(
                temporary_path, self.grid.get_subgrid(window), self.file_format, is_block_aligned=True
            ) as write,
        ):
            write(window._replace(row=0, col=0), values)
