"""Reads, predicts and writes window by window, independently of the task."""

import collections
import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.env

from dem_jax._internal import progress
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.geotiff import write_raster
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.windows import Shape, Window

WindowFunction = Callable[[Window], np.ndarray | None]  # returns None if all cells are nodata
LayerFunction = Callable[[Window], Sequence[np.ndarray] | None]  # the same, for several layers
WindowMapper = Callable[[Callable[[Window], Any], Sequence[Window], str], Generator[tuple[Window, Any], None, None]]

_DEFAULT_THREAD_COUNT = 2  # one window is in the network while another is read or resampled
_GDAL_CACHE_BYTES = 128 * 2**20  # GDAL's own default grows with the machine's memory.


class _GdalCacheLimit:
    """Limits GDAL's block cache, which the whole process shares, until every nested or concurrent context exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._previous_limit = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._previous_limit = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", _GDAL_CACHE_BYTES)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", self._previous_limit)


gdal_cache_limit = _GdalCacheLimit()


def call_in_gdal_env[T](function: Callable[[Window], T], window: Window) -> T:
    """Return `function(window)`, called in a GDAL environment for this thread and with the block cache limited."""
    with gdal_cache_limit, rasterio.Env():
        return function(window)


def get_thread_count(function: Callable[[Window], Any]) -> int:
    """Return the attribute `threads` of `function`, or else the default number of threads."""
    return getattr(function, "threads", _DEFAULT_THREAD_COUNT)


def map_windows[T](
    function: Callable[[Window], T], windows: Sequence[Window], title: str
) -> Generator[tuple[Window, T], None, None]:
    """Yield each window with its result, in order. The prefetch queue is bounded, and so is the memory.

    `function` runs on as many threads as its attribute `threads` specifies. `title` labels the progress bar.
    """
    pending: collections.deque[Future[T]] = collections.deque()
    worker_count = get_thread_count(function)
    pool = ThreadPoolExecutor(worker_count)
    with gdal_cache_limit, progress.show_progress(title, len(windows)) as advance, contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        for index, window in enumerate(windows):
            for next_window in windows[index + len(pending) : index + worker_count + 1]:
                pending.append(pool.submit(call_in_gdal_env, function, next_window))
            yield window, pending.popleft().result()
            advance()


def to_arrays(
    compute_layers: LayerFunction, layer_count: int, windows: Sequence[Window], grid: Grid, title: str
) -> list[np.ndarray]:
    """Compute `windows`, which partition `grid`, and return a float32 array [H, W] for each layer, NaN for nodata."""
    arrays = [np.empty(grid.shape, np.float32) for _ in range(layer_count)]
    with contextlib.closing(map_windows(compute_layers, windows, title)) as stream:
        for window, layers in stream:
            for index, array in enumerate(arrays):
                array[window.to_slices(Window(0, 0, *grid.shape))] = np.nan if layers is None else layers[index]
    return arrays


def _compute_chunk(compute_layers: LayerFunction, block_info: Any) -> np.ndarray:
    _, (top, bottom), (left, right) = block_info[None]["array-location"]
    layers = call_in_gdal_env(compute_layers, Window(top, left, bottom - top, right - left))
    return np.full(block_info[None]["chunk-shape"], np.nan, np.float32) if layers is None else np.stack(layers)


def to_dask(
    create_function: Callable[[], LayerFunction], layer_count: int, shape: Shape, chunk_shape: Shape
) -> list[Any]:
    """Return a float32 Dask array of `shape` for each layer. Arrays that are computed together share each chunk's task.

    One task calls `create_function`, and every chunk shares its result.
    """
    import dask.array

    chunks = dask.array.core.normalize_chunks((layer_count, *chunk_shape), (layer_count, *shape))
    meta = np.empty((0, 0, 0), np.float32)
    layers = dask.array.map_blocks(
        _compute_chunk, dask.delayed(create_function)(), chunks=chunks, dtype=np.float32, meta=meta
    )
    return [layers[index] for index in range(layer_count)]


def to_file(
    compute_window: WindowFunction,
    windows: Sequence[Window],
    path: Path,
    grid: Grid,
    file_format: GeoTiffProfile,
    title: str,
    get_final_tags: Callable[[], dict[str, str]] = dict,
) -> None:
    """Compute `windows` and write them to the GeoTIFF `path`. `get_final_tags` is called after the last one."""
    with (
        gdal_cache_limit,
        write_raster(path, grid, file_format, get_final_tags) as write,
        contextlib.closing(map_windows(compute_window, windows, title)) as stream,
    ):
        for window, values in stream:
            if values is not None:
                write(window, values)
