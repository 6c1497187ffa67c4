"""Writes the layers of one prediction to GeoTIFFs and mosaics, and computes each window once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dem_jax.errors import OutputError
from dem_jax.geo.writers.geotiff import WindowWriter
from dem_jax.inference import streaming
from dem_jax.inference.change_detection import FileChangeMonitor, SourceChangedError
from dem_jax.inference.mosaic import PendingTiles
from dem_jax.windows import Window

# The values [H, W] of each layer that was computed, by its index. None marks a layer that was written as a tile.
type WindowResult = dict[int, np.ndarray | None]


@dataclass(frozen=True)
class _WindowTask:
    """Computes a window, writes its pending tiles, and returns the other layers. It may run on a worker."""

    compute_layers: streaming.LayerFunction
    mosaics: Mapping[int, PendingTiles]

    @property
    def threads(self) -> int:
        return streaming.get_thread_count(self.compute_layers)

    def __call__(self, window: Window) -> WindowResult:
        result: WindowResult = {}
        for index, values in enumerate(self.compute_layers(window) or ()):
            if index not in self.mosaics:
                result[index] = values
            elif window in self.mosaics[index].windows:
                self.mosaics[index].store.write(window, values)
                result[index] = None
        return result


@contextlib.contextmanager
def _remove_tiles_on_source_change(
    mosaics: Sequence[PendingTiles], monitor: FileChangeMonitor
) -> Iterator[Callable[[Window], None]]:
    """Yield a function to call for each completed window. If the source changes, remove the unverified tiles."""
    unverified_windows = {window for mosaic in mosaics for window in mosaic.windows}
    unchecked_windows = []

    def record_window(window: Window) -> None:
        unchecked_windows.append(window)
        # A check calls stat on every source file, so this interval amortizes to one call for each window.
        if len(unchecked_windows) >= len(monitor.file_states):
            monitor.check_unchanged()
            unverified_windows.difference_update(unchecked_windows)
            unchecked_windows.clear()

    try:
        try:
            yield record_window
        finally:
            monitor.check_unchanged()
    except SourceChangedError:
        for mosaic in mosaics:
            for window in unverified_windows & mosaic.windows:
                mosaic.store.get_tile_path(window).unlink(missing_ok=True)
        raise


def write_layers(
    compute_layers: streaming.LayerFunction,
    windows: Sequence[Window],
    title: str,
    *,
    geotiffs: Mapping[int, WindowWriter],
    mosaics: Mapping[int, PendingTiles],
    monitor: FileChangeMonitor,
    map_function: streaming.WindowMapper,
) -> None:
    """Compute the windows that any destination lacks, and write each layer to its destination.

    Args:
        compute_layers: Returns the layers [H, W] of a window, or None if all its cells are nodata.
        windows: The windows that partition the grid.
        title: The label of the progress bar.
        geotiffs: The writer of each layer that is one file, by the layer's index.
        mosaics: The pending tiles of each layer that is a mosaic, by the layer's index.
        monitor: The monitor of the source files.
        map_function: Maps a function over windows, in this process or on a cluster.
    """
    if not geotiffs:
        windows = [window for window in windows if any(window in mosaic.windows for mosaic in mosaics.values())]
    task = _WindowTask(compute_layers, mosaics)
    with (
        _remove_tiles_on_source_change(list(mosaics.values()), monitor) as record_window,
        contextlib.closing(map_function(task, windows, title)) as results,
    ):
        for window, result in results:
            for index, values in result.items():
                if index in geotiffs:
                    geotiffs[index](window, values)
                elif not mosaics[index].store.get_tile_path(window).exists():
                    directory = mosaics[index].store.directory
                    raise OutputError(f"the workers do not share the directory {directory} with this machine")
            record_window(window)
