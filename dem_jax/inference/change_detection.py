"""Detects that a source has changed, while a run reads it or between two runs."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Heights
from dem_jax.geo.readers.prepared_heights import get_source_window
from dem_jax.geo.readers.raster import Raster
from dem_jax.inference import streaming
from dem_jax.windows import Window, subdivide_window


class SourceChangedError(InputError):
    """A source file changed during a run, so the windows that were read may be inconsistent."""


def _read_file_states(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """Return the size in bytes and the modification time in nanoseconds of each local file among `paths`."""
    statuses = {path: path.stat() for path in paths if os.path.isfile(path)}  # noqa: PTH113 (a long URL)
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


class FileChangeMonitor:
    """Records the sizes and modification times of files, to detect later changes."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.file_states = _read_file_states(paths)

    def check_unchanged(self, paths: Iterable[Path] = ()) -> None:
        """Raise an error if a recorded file was modified or deleted, or if one of `paths` is new."""
        changes = _read_file_states([*self.file_states, *paths]).items() ^ self.file_states.items()
        if changes:
            raise SourceChangedError(f"{min(changes)[0]} changed during the run; run the command again")


def monitor_data_files(paths: Iterable[Path]) -> FileChangeMonitor:
    """Return a monitor of `paths` without statistics and overview files, which a viewer may write at any time."""
    return FileChangeMonitor(path for path in paths if not path.name.endswith((".aux.xml", ".ovr")))


def compute_heights_digest(source: Heights, target: Grid, margin: int) -> str:
    """Return the SHA-256 hex digest of the grid of `source`, and of its heights within `margin` cells of `target`.

    Unlike a modification time, it is available for a URL, and does not change when a file is moved.
    """
    area = get_source_window(source.grid, target, margin)

    def hash_block(window: Window) -> bytes:
        return hashlib.sha256(source.read(window).tobytes()).digest()

    digest = hashlib.sha256(repr((serialize_grid(source.grid), float(source.meters_per_unit))).encode())
    block_digests = streaming.map_windows(hash_block, subdivide_window(area, (2048, 2048)), "Reading the source")
    with contextlib.closing(block_digests):
        for _, block_digest in block_digests:
            digest.update(block_digest)
    return digest.hexdigest()


def get_raster_fingerprint(raster: Raster) -> list[object]:
    """Return JSON values that identify `raster` without reading it. An in-memory raster gets a unique value."""
    file_states = [[path.name, *state] for path, state in monitor_data_files(raster.list_files()).file_states.items()]
    source_id = file_states or (uuid.uuid4().hex if raster.dataset.driver == "MEM" else raster.path)
    return [serialize_grid(raster.grid), source_id]


def serialize_grid(grid: Grid) -> list[object]:
    """Return the shape, the GDAL geotransform and the WKT of `grid` as JSON values."""
    geotransform = [float(value) for value in grid.transform.to_gdal()]
    return [list(grid.shape), geotransform, grid.crs.to_wkt() if grid.crs else None]
