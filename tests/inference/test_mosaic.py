"""A mosaic resumes, and never mixes tiles of two jobs."""

import json
import os
import shutil

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, list_file_names, read_raster, write_raster

import dem_jax
from dem_jax.errors import InputError, OutputError
from dem_jax.inference.tile_store import GeoTiffTileStore
from dem_jax.tasks.terrain import prediction

HEIGHTS = generate_dem((60, 90))
HEIGHTS[:40, :40] = np.nan


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(prediction, "_MAX_BLOCK_SIZE", 256)


@pytest.fixture
def source(tmp_path):
    return write_raster(tmp_path / "dem.tif", HEIGHTS)


@pytest.fixture
def vrt(source, tmp_path):
    return dem_jax.upscale_file(source, tmp_path / "out.vrt")


@pytest.fixture
def written_tiles(monkeypatch):
    """A list of the names of the tiles written so far. Its `on_write` is called with each tile's path."""

    class TileLog(list):
        def on_write(self, path):
            pass

    log = TileLog()
    write_tile = GeoTiffTileStore.write

    def write_and_log(tiles, window, values):
        write_tile(tiles, window, values)
        log.append(tiles.get_tile_path(window).name)
        log.on_write(tiles.get_tile_path(window))

    monkeypatch.setattr(GeoTiffTileStore, "write", write_and_log)
    return log


def test_mosaic_resume_rewrites_only_missing_or_corrupt_tiles(source, vrt, written_tiles, tmp_path):
    expected = read_raster(dem_jax.upscale_file(source, tmp_path / "one.tif"))
    np.testing.assert_array_equal(read_raster(vrt), expected)
    missing, zeroed, truncated, swapped, intact = sorted(tmp_path.glob("out.tiles/*.tif"))  # the sixth is all void
    missing.unlink()
    with zeroed.open("rb+") as file:
        file.seek(5000)
        file.write(bytes(16))
    os.truncate(truncated, 9000)
    shutil.copy(intact, swapped)
    (tmp_path / f"out.tiles/.{intact.name}.partial").mkdir()
    dem_jax.upscale_file(source, vrt)
    assert sorted(written_tiles) == [tile.name for tile in (missing, zeroed, truncated, swapped)]
    assert not list(tmp_path.rglob(".*"))
    np.testing.assert_array_equal(read_raster(vrt), expected)


def test_mosaic_rejects_different_job_without_overwrite(source, vrt, run_failing_command, dsrfb_run):
    expected = read_raster(vrt)
    times = source.stat()
    assert "options" in run_failing_command("upscale", source, vrt, "--ensemble", "flips")
    assert "grid" in run_failing_command("upscale", source, vrt, "--scale", 4)
    assert "model" in run_failing_command("upscale", source, vrt, "--model", dsrfb_run)
    for options in (["--scale", 1e6], ["--resolution", 0.002, "--overwrite"]):
        assert "GB free" in run_failing_command("upscale", source, vrt, *options)
    write_raster(source, HEIGHTS + 1)
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "another source" in run_failing_command("upscale", source, vrt)
    np.testing.assert_array_equal(read_raster(vrt), expected)
    np.testing.assert_allclose(read_raster(dem_jax.upscale_file(source, vrt, overwrite=True)), expected + 1, atol=5e-3)


def test_mosaic_resume_detects_only_sidecars_that_change_heights(
    source, vrt, written_tiles, run_failing_command, tmp_path
):
    moved = source.rename(tmp_path / "moved.tif")
    sidecar = tmp_path / "moved.tif.aux.xml"
    band = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    sidecar.write_text(band.format('<Metadata><MDI key="STATISTICS_MEAN">500</MDI></Metadata>'))
    dem_jax.upscale_file(moved, vrt)
    assert not written_tiles
    sidecar.write_text(band.format("<Offset>100</Offset><Scale>1</Scale>"))
    assert "another source" in run_failing_command("upscale", moved, vrt)


def test_mosaic_overwrite_replaces_tiles_of_virtual_source(tmp_path):
    means = []
    for offset in (0, 100):
        content = write_raster(tmp_path / "dem.tif", HEIGHTS + offset).read_bytes()
        with rasterio.MemoryFile(content, dirname="remote", filename="dem.tif") as file:
            means.append(np.nanmean(read_raster(dem_jax.upscale_file(file.name, tmp_path / "out.vrt", overwrite=True))))
    assert means[1] - means[0] == pytest.approx(100, abs=0.01)


def test_mosaic_discards_tiles_after_source_change(source, written_tiles, tmp_path):
    written_tiles.on_write = lambda _: os.utime(source, (1, 1))
    with pytest.raises(InputError, match=r"dem\.tif changed during the run"):
        dem_jax.upscale_file(source, tmp_path / "out.vrt")
    assert written_tiles
    assert list_file_names(tmp_path) == ["dem.tif", "out.tiles"]
    assert list_file_names(tmp_path / "out.tiles") == ["job.json"]


def test_mosaic_detects_sidecar_created_during_run(source, written_tiles, tmp_path):
    written_tiles.on_write = lambda _: (tmp_path / "dem.tif.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    with pytest.raises(InputError, match=r"aux\.xml changed during the run"):
        dem_jax.upscale_file(source, tmp_path / "out.vrt")
    assert not (tmp_path / "out.vrt").exists()


def test_mosaic_overwrite_is_atomic(source, vrt, written_tiles, tmp_path):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    old = read_raster(vrt)
    written_tiles.on_write = raise_interrupt
    write_raster(source, HEIGHTS + 1)
    with pytest.raises(KeyboardInterrupt):
        dem_jax.upscale_file(source, vrt, overwrite=True)
    np.testing.assert_array_equal(read_raster(vrt), old)
    del written_tiles.on_write
    np.testing.assert_allclose(read_raster(dem_jax.upscale_file(source, vrt, overwrite=True)), old + 1, atol=5e-3)
    assert len(written_tiles) == 5
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("record", ['{"format": 2, "jo', "[]", json.dumps({"source": [], "model": "of 0.2.0"})])
def test_corrupt_job_record_error_names_remedy(source, vrt, run_failing_command, tmp_path, record):
    expected = read_raster(vrt)
    (tmp_path / "out.tiles/job.json").write_text(record)
    error = run_failing_command("upscale", source, vrt)
    assert "job.json is damaged" in error
    assert "--overwrite" in error
    np.testing.assert_array_equal(read_raster(dem_jax.upscale_file(source, vrt, overwrite=True)), expected)


def test_mosaic_overwrite_keeps_unknown_files(source, vrt, tmp_path):
    notes = tmp_path / "out.tiles/notes.txt"
    notes.write_text("mine")
    with pytest.raises(OutputError, match=r"notes\.txt is not a tile"):
        dem_jax.upscale_file(source, vrt, scale=2, overwrite=True)
    with pytest.raises(OutputError, match="holds an input"):
        dem_jax.upscale_file(max(tmp_path.glob("out.tiles/*.tif")), vrt, overwrite=True)
    assert notes.read_text() == "mine"


def test_mosaic_overwrite_preserves_symlink(source, vrt, tmp_path):
    (tmp_path / "links").mkdir()
    link = tmp_path / "links/latest.vrt"
    link.symlink_to(vrt)
    dem_jax.upscale_file(source, link, scale=2, overwrite=True)
    assert link.is_symlink()
    assert list_file_names(link.parent) == ["latest.vrt"]
    np.testing.assert_allclose(read_raster(link), dem_jax.upscale(HEIGHTS, 2), atol=1e-3)
