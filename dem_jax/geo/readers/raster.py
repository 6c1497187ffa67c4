"""Reads any raster that GDAL can open, window by window, with a mask of the nodata that its metadata marks."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import rasterio.windows
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from dem_jax.errors import InputError
from dem_jax.geo import gdal
from dem_jax.geo.georeferencing import source_crs
from dem_jax.geo.readers import discovery, text_formats, validation, virtual_mosaic
from dem_jax.geo.readers.data_array import ArrayDataset, RasterSource, is_data_array
from dem_jax.windows import Window, crop_array, get_full_window, subdivide_window

# GDAL decodes a whole strip for any read, so very wide strips are read in blocks of this shape, which are cached.
_STRIP_BLOCK_SHAPE = (64, 16_384)
# The minimum and maximum side of a cached block of a lazy array, whose chunks are also computed whole.
_LAZY_BLOCK_SIZE_RANGE = (512, 2048)
_MAX_CACHE_BYTES = 192 * 2**20

_open_datasets: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _close_datasets() -> None:
    """Close every dataset, since rasterio prints an error for one that is open when the interpreter shuts down."""
    for dataset in list(_open_datasets):
        dataset.close()


class Raster:
    """An open raster: a file, the tiles in a directory or an archive, or a DataArray.

    Threads may share it, and it can be pickled to another machine. `crs` is for a raster that names none.
    """

    _gdal_config: ClassVar[dict[str, str]] = {}

    def __init__(self, source: RasterSource, crs: str | None = None) -> None:
        self._source: str | ArrayDataset
        self._block_shape: tuple[int, ...] | None = None
        if is_data_array(source):
            self._source = ArrayDataset(source)
            self.path = self._source.name
            chunk_shape = self._source.chunk_shape
            self._block_shape = chunk_shape and tuple(np.clip(chunk_shape, *_LAZY_BLOCK_SIZE_RANGE).tolist())
        elif isinstance(source, str | os.PathLike):
            self.path = os.path.expanduser(source)  # noqa: PTH111 (Path would alter GDAL's /vsi paths and URLs)
            names = [self.path]
            if os.path.exists(self.path):  # noqa: PTH110 (Path would raise for a long name)
                self.path = str(Path(self.path).absolute())
                names = discovery.list_rasters(self.path)
            self._source = names[0] if len(names) == 1 else self._build_vrt(names, crs)
        else:
            raise InputError(f"a raster must be a path or a DataArray, not {type(source).__name__}")
        self._open_dataset()
        with self._lock_dataset():
            validation.check_dataset(self.dataset, self.path)
            self.grid = source_crs.resolve_grid(self.dataset, self.path, crs)
            self._file_names: list[str] = []
            for member in _walk_vrt_members(self.dataset, set()):
                validation.check_contents(member)
                self._file_names += member.files
                if any(width > _STRIP_BLOCK_SHAPE[1] for _, width in member.block_shapes):
                    self._block_shape = _STRIP_BLOCK_SHAPE

    def _build_vrt(self, names: Sequence[str], crs: str | None) -> str:
        tiles = []
        for name in names:
            with gdal.use_read_environment(name, self._gdal_config), text_formats.open_with_diagnosis(name) as dataset:
                validation.check_dataset(dataset, name)
                tiles.append(
                    virtual_mosaic.SourceTile.from_dataset(dataset, source_crs.resolve_grid(dataset, name, crs))
                )
        return virtual_mosaic.build_vrt(tiles)

    def _open_dataset(self) -> None:
        self.dataset: Any = self._source
        if isinstance(self._source, str):
            with gdal.use_read_environment(self.path, self._gdal_config):
                self.dataset = text_formats.open_with_diagnosis(self._source, self.path)
            _open_datasets.add(self.dataset)
        self._lock = threading.Lock()
        self._block_cache: dict[tuple[Window, tuple[int, ...]], tuple[np.ndarray, np.ndarray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("dataset", "_lock", "_block_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open_dataset()

    @contextlib.contextmanager
    def _lock_dataset(self) -> Iterator[None]:
        with self._lock, gdal.use_read_environment(self.path, self._gdal_config):
            yield

    def list_files(self) -> list[Path]:
        """Return every file that the raster depends on: tiles, archives and sidecars, through any depth of VRTs."""
        paths = [discovery.find_local_file(name) for name in self._file_names]
        paths += [path for name in self._file_names for path, _ in discovery.read_prj_files(name)]
        return list(dict.fromkeys(filter(None, paths)))

    def read_raw(self, window: Window, bands: Sequence[int] = (1,)) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored values [H, W, bands], and the mask [H, W] of tagged nodata and cells beyond the edge."""
        inside = window.intersect_with(get_full_window(self.grid.shape))
        if inside.is_empty:
            dtype = self.dataset.dtypes[bands[0] - 1]
            return np.zeros((*window.shape, len(bands)), dtype), np.ones(window.shape, bool)
        with self._lock_dataset():
            read = self._read_cached if self._block_shape and inside.height > 1 else self._read_dataset
            values, nodata_mask = read(inside, tuple(bands))
        return crop_array(values, window, 0, inside), crop_array(nodata_mask, window, True, inside)

    def _read_dataset(self, window: Window, bands: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        dataset = self.dataset
        gdal_window = rasterio.windows.Window(window.col, window.row, window.width, window.height)
        values = dataset.read(list(bands), window=gdal_window)
        nodata_mask = np.zeros(window.shape, bool)
        if MaskFlags.all_valid not in dataset.mask_flag_enums[bands[0] - 1]:
            nodata_mask = ~dataset.read_masks(list(bands), window=gdal_window).any(0)
        for band, interpretation in enumerate(dataset.colorinterp, 1):
            if interpretation == ColorInterp.alpha and band not in bands:
                nodata_mask |= dataset.read(band, window=gdal_window) == 0
        nodata = dataset.nodatavals[bands[0] - 1]
        if nodata is not None:  # GDAL ignores the tag if there is also a mask band
            nodata_mask |= (values == nodata).all(0)
        return np.moveaxis(values, 0, -1), nodata_mask

    def _read_cached(self, window: Window, bands: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        values = np.empty((*window.shape, len(bands)), self.dataset.dtypes[bands[0] - 1])
        nodata_mask = np.empty(window.shape, bool)
        assert self._block_shape
        height, width = self._block_shape
        top = window.row - window.row % height
        left = window.col - window.col % width
        aligned_window = Window(top, left, window.row + window.height - top, window.col + window.width - left)
        cache = self._block_cache
        for tile in subdivide_window(aligned_window, (height, width)):
            block = Window(tile.row, tile.col, height, width).intersect_with(get_full_window(self.grid.shape))
            # Reinserting the entry keeps the dict in order of last use.
            key = block, bands
            cache[key] = cache.pop(key) if key in cache else self._read_dataset(block, bands)
            block_values, block_mask = cache[key]
            overlap = block.intersect_with(window)
            values[overlap.to_slices(window)] = block_values[overlap.to_slices(block)]
            nodata_mask[overlap.to_slices(window)] = block_mask[overlap.to_slices(block)]
            while sum(array.nbytes for entry in cache.values() for array in entry) > _MAX_CACHE_BYTES:
                del cache[next(iter(cache))]
        return values, nodata_mask


def _walk_vrt_members(dataset: DatasetReader, visited_paths: set[str]) -> Iterator[DatasetReader]:
    """Yield `dataset` and, if it is a VRT, its local members at any depth. Each is open only until the next."""
    yield dataset
    visited_paths.add(os.path.realpath(dataset.name))
    for name in dataset.files if dataset.driver == "VRT" else []:
        if os.path.realpath(name) in visited_paths or not discovery.find_local_file(name):
            continue
        try:
            member = gdal.open_dataset(name)
        except InputError:  # a sidecar, or the file of a raw band
            continue
        with member:
            yield from _walk_vrt_members(member, visited_paths)
