"""The training cache: aligned layers as uncompressed TIFFs, which are memory-mapped. It is read without GDAL."""

import contextlib
import itertools
import json
import math
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from dem_jax._internal import progress
from dem_jax.data.scenes import PATCH, Scenes, open_layer
from dem_jax.data.sources import DatasetSpec, SceneSource, Splits, describe_splits
from dem_jax.errors import InputError
from dem_jax.windows import subdivide_window

CACHE_INDEX_NAME = "cache.json"
CACHE_FORMAT = 1
_BLOCK_SIZE = 2048


def _write_scene(source: SceneSource, directory: Path, stem: str) -> dict[str, Any]:
    """Write each layer of `source` and its valid-pixel count per patch, and return its entry in the index."""
    maps: dict[str, np.memmap] = {}
    patches = np.zeros([math.ceil(length / PATCH) for length in source.area.shape], np.uint16)
    for window in subdivide_window(source.area, (_BLOCK_SIZE, _BLOCK_SIZE)):
        layers = source.read(window)
        valid = np.pad(layers.pop("valid"), [(0, -length % PATCH) for length in window.shape])
        counts = valid.reshape(len(valid) // PATCH, PATCH, -1, PATCH).sum((1, 3))
        row, col = (part.start // PATCH for part in window.to_slices(source.area))
        patches[row : row + len(counts), col : col + counts.shape[1]] = counts
        for name, values in layers.items():
            if name not in maps:
                shape = source.area.shape + values.shape[2:]
                maps[name] = _create_layer(directory / f"{stem}.{name}.tif", shape, values.dtype)
            maps[name][window.to_slices(source.area)] = values
    tifffile.imwrite(directory / f"{stem}.patches.tif", patches, photometric="minisblack")
    entry = {"name": source.name, "stem": stem, "layers": list(maps), "pixels": int(patches.sum())}
    if source.cell_size:
        entry["cell_size"] = list(source.cell_size)
    return entry


def _create_layer(path: Path, shape: tuple[int, ...], dtype: Any) -> np.memmap:
    """Return a writable map of a new TIFF. Zeros are written first, because a map cannot report a full disk."""
    rows = (np.zeros(shape[1:], dtype).tobytes() for _ in range(shape[0]))
    photometric = "rgb" if len(shape) == 3 else "minisblack"
    tifffile.imwrite(path, rows, shape=shape, dtype=dtype, photometric=photometric, rowsperstrip=1, bigtiff=True)
    return tifffile.memmap(path)


def write_cache(splits: Splits, directory: Path, cache_parameters: dict[str, Any], description: dict[str, Any]) -> None:
    """Create `directory` and cache `splits` in it. `cache_parameters` and `description` are recorded in the index."""
    index: dict[str, Any] = {"format": CACHE_FORMAT, "recipe": cache_parameters, **description, "splits": {}}
    with progress.show_progress("Preparing", sum(map(len, splits.values()))) as advance:
        directory.mkdir()
        for split_index, (split, sources) in enumerate(splits.items()):
            entries = []
            for source_index, source in enumerate(sources):
                entries.append(_write_scene(source, directory, f"{split_index}-{source_index}"))
                advance()
            index["splits"][split] = [entry for entry in entries if entry["pixels"]]
            if not index["splits"][split]:
                raise InputError(f"the split {split} holds no valid pixel")
        (directory / CACHE_INDEX_NAME).write_text(json.dumps(index, indent=1), "utf-8")


@contextlib.contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, zlib.error, struct.error) as error:
        raise InputError(f"{path} is damaged ({error}); delete {path.parent}, and make that cache again") from error


def copy_cache(source: Path, directory: Path, compress: bool) -> None:
    """Copy the cache `source` to a new `directory`: compressed for transfer, or uncompressed for training."""
    directory.mkdir()
    for path in source.glob("*.tif"):
        destination = directory / path.name
        with _report_damage(path), tifffile.TiffFile(path) as file:
            page = file.pages.first
            if compress:
                tifffile.imwrite(destination, open_layer(path), photometric=page.photometric, compression="zlib")
            else:
                page.asarray(out=_create_layer(destination, page.shape, page.dtype))
    (directory / CACHE_INDEX_NAME).write_bytes((source / CACHE_INDEX_NAME).read_bytes())


def read_index(directory: Path, cache_parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the index of a cache, after checking that it was written with every setting in `cache_parameters`.

    Each scene under "splits" has "name", "stem", "layers" and "pixels". It has "cell_size", [y, x] in metres, if the
    size of its cached cells is known.
    """
    with _report_damage(directory / CACHE_INDEX_NAME):
        index = json.loads((directory / CACHE_INDEX_NAME).read_bytes())
        if index["format"] > CACHE_FORMAT:
            raise InputError(
                f"{directory}: cache format {index['format']} is newer than {CACHE_FORMAT}; upgrade dem-jax"
            )
        for key, value in json.loads(json.dumps(cache_parameters)).items():
            if index["recipe"].get(key) != value:
                raise InputError(f"{directory} was prepared with {key} = {index['recipe'].get(key)}, not {value}")
    return index


def open_cache(directory: Path, cache_parameters: dict[str, Any]) -> dict[str, Scenes]:
    """Return the splits of an uncompressed cache, after checking that each of its files opens."""
    splits = read_index(directory, cache_parameters)["splits"]
    for entry in itertools.chain(*splits.values()):
        for layer in [*entry["layers"], "patches"]:
            path = directory / f"{entry['stem']}.{layer}.tif"
            with _report_damage(path):
                open_layer(path)
    return {name: Scenes(directory, entries) for name, entries in splits.items()}


class CacheBuilder:
    """The input of a cache: a data set, or a cache that `prepare` wrote.

    Attributes:
        description: The scene labels and file digests, as `describe` returns them.
    """

    def __init__(self, directory: Path, spec: DatasetSpec, previous_labels: Collection[str] = ()) -> None:
        self._directory = directory
        self._cache_parameters = spec.cache_parameters
        self._splits = None if (directory / CACHE_INDEX_NAME).exists() else spec.list_splits(directory, previous_labels)
        description = describe_splits(self._splits) if self._splits else read_index(directory, spec.cache_parameters)
        self.description = {"scenes": description["scenes"], "digests": description.get("digests", {})}

    def write(self, directory: Path) -> None:
        """Create `directory` and write an uncompressed cache in it."""
        if not self._splits:
            copy_cache(self._directory, directory, compress=False)
            return
        write_cache(self._splits, directory, self._cache_parameters, self.description)
        if describe_splits(self._splits) != self.description:
            raise InputError(f"{self._directory} changed while it was read; run the command again")
