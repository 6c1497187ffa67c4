"""Adds float32 blocks to an empty tiled GeoTIFF, compressed by ISA-L, whose DEFLATE encoder is faster than GDAL's."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tifffile
from isal import isal_zlib

from dem_jax.geo.writers.geotiff_profile import GEOTIFF_BLOCK_SIZE
from dem_jax.windows import Shape, Window, crop_array, get_full_window, subdivide_window

_BLOCK_SHAPE = (GEOTIFF_BLOCK_SIZE, GEOTIFF_BLOCK_SIZE)


def _encode_block(values: np.ndarray) -> bytes:
    """Encode a whole block with TIFF's floating-point predictor and DEFLATE. A block of nodata has no bytes."""
    if np.isnan(values[0, 0]) and np.isnan(values).all():
        return b""
    # The predictor sorts the bytes of a row by significance, highest first, and stores their differences.
    cell_bytes = values.astype("<f4", copy=False)[..., None].view(np.uint8)
    row_bytes = np.concatenate([cell_bytes[..., index] for index in (3, 2, 1, 0)], axis=1)
    differences = row_bytes.copy()
    differences[:, 1:] -= row_bytes[:, :-1]
    return isal_zlib.compress(differences.data, 1)


@contextlib.contextmanager
def _name_path_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


@contextlib.contextmanager
def append_blocks(path: Path, shape: Shape) -> Iterator[Callable[[Window, np.ndarray], None]]:
    """Yield `write(window, values)` for windows that consist of whole blocks, except at the edge of the raster.

    Args:
        path: A sparse one-band GeoTIFF with the default creation options of float32, and no block yet.
        shape: Its height and width.
    """
    block_counts = [math.ceil(length / GEOTIFF_BLOCK_SIZE) for length in shape]
    offsets = np.zeros(block_counts, np.int64)
    byte_counts = np.zeros(block_counts, np.int64)

    def write(window: Window, values: np.ndarray) -> None:
        aligned_window = window.coarsen_by(GEOTIFF_BLOCK_SIZE).scale_by(GEOTIFF_BLOCK_SIZE)
        if aligned_window.intersect_with(get_full_window(shape)) != window:
            raise ValueError(f"window must consist of blocks of {GEOTIFF_BLOCK_SIZE} cells; got {window}")
        blocks = subdivide_window(aligned_window, _BLOCK_SHAPE)
        contents = pool.map(lambda block: _encode_block(crop_array(values, block, np.nan, window)), blocks)
        with _name_path_in_errors(path), path.open("ab") as file:
            for block, content in zip(blocks, contents, strict=True):
                index = block.row // GEOTIFF_BLOCK_SIZE, block.col // GEOTIFF_BLOCK_SIZE
                offsets[index] = file.tell() if content else 0
                byte_counts[index] = file.write(content)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield write
    with _name_path_in_errors(path), path.open("r+b") as file, tifffile.TiffFile(file) as tiff:
        tags = tiff.pages.first.tags
        tags["TileOffsets"].overwrite(offsets.ravel().tolist())
        tags["TileByteCounts"].overwrite(byte_counts.ravel().tolist())
