import numpy as np
import pytest
import rasterio
from helpers import file_size_limit, generate_dem, read_raster
from rasterio.transform import Affine

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.writers.geotiff import write_raster
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.windows import Window, get_full_window, subdivide_window

HEIGHTS = generate_dem((300, 520)) - 500
HEIGHTS[:256, 250:512] = np.nan
GRID = Grid(HEIGHTS.shape, Affine.scale(30, -30))


def write_heights(path, is_block_aligned=True):
    final_tags = {}
    full_window = get_full_window(GRID.shape)
    file_format = GeoTiffProfile(unit="m", tags={"FIRST": "1"})
    with write_raster(path, GRID, file_format, lambda: final_tags, is_block_aligned=is_block_aligned) as write:
        for window in reversed(subdivide_window(full_window, (256, 512))):
            write(window, HEIGHTS[window.to_slices(full_window)])
        final_tags["LAST"] = "2"
    return path


def read_metadata(path):
    with rasterio.open(path) as file:
        return str(file.profile), file.tags(), file.tags(ns="IMAGE_STRUCTURE"), file.units


@pytest.mark.parametrize("is_bigtiff", [False, True])
def test_block_writer_matches_gdal_writer(is_bigtiff, tmp_path, monkeypatch):
    if is_bigtiff:
        monkeypatch.setattr(GeoTiffProfile, "_compute_uncompressed_bytes", lambda *_: 10**10)
    path = write_heights(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_raster(path), HEIGHTS)
    assert read_metadata(path) == read_metadata(write_heights(tmp_path / "b.tif", is_block_aligned=False))


def test_block_writer_omits_nodata_block(tmp_path):
    with rasterio.open(write_heights(tmp_path / "a.tif")) as file:
        assert file.get_tag_item("BLOCK_OFFSET_1_0", "TIFF", 1) is None


def test_block_writer_rejects_unaligned_window(tmp_path):
    writer = write_raster(tmp_path / "a.tif", GRID, GeoTiffProfile(), is_block_aligned=True)
    with pytest.raises(ValueError, match="blocks of 256"), writer as write:
        write(Window(0, 0, 10, 10), HEIGHTS[:10, :10])


def test_block_writer_names_file_on_full_disk(tmp_path):
    with file_size_limit(20_000), pytest.raises(OSError, match=r"a\.tif"):
        write_heights(tmp_path / "a.tif")
