"""The uncertainty, filled voids, the hillshade and the preview, through the command and the functions."""

import json

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, list_file_names, read_raster, write_raster
from PIL import Image

import dem_jax
from dem_jax.errors import OutputError
from dem_jax.geo.hillshade import Hillshader
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.tasks.terrain import prediction, shaded_outputs
from dem_jax.windows import get_full_window

HEIGHTS = generate_dem((24, 40))
HEIGHTS[:3, :3] = np.nan
HEIGHTS[10:16, 29:35] = np.nan  # a hole across the border of two windows
HOLE = np.s_[80:128, 232:280]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(prediction, "_MAX_BLOCK_SIZE", 256)
    monkeypatch.setattr(shaded_outputs, "_HILLSHADE_WINDOW_SHAPE", (100, 100))


@pytest.fixture
def source(tmp_path):
    return write_raster(tmp_path / "dem.tif", HEIGHTS)


@pytest.fixture
def predicted_windows(monkeypatch):
    windows = []
    predict = prediction.Upscaler.__call__
    monkeypatch.setattr(
        prediction.Upscaler, "__call__", lambda upscaler, window: windows.append(window) or predict(upscaler, window)
    )
    return windows


@pytest.mark.parametrize(("name", "sigma_name"), [("a.tif", "b.tif"), ("a.vrt", "b.vrt"), ("a.vrt", "b.tif")])
def test_uncertainty_predicts_each_window_once(name, sigma_name, source, predicted_windows, tmp_path):
    dem_jax.upscale_file(source, tmp_path / name, uncertainty=tmp_path / sigma_name, fill_voids=True)
    assert len(predicted_windows) == 2
    heights, sigma = dem_jax.upscale(HEIGHTS, uncertainty=True, fill_voids=True)
    np.testing.assert_array_equal(read_raster(tmp_path / name), heights)
    np.testing.assert_array_equal(read_raster(tmp_path / sigma_name), sigma)


def test_uncertainty_mosaic_resumes_only_missing_tile(source, predicted_windows, tmp_path):
    dem_jax.upscale_file(source, tmp_path / "a.vrt", uncertainty=tmp_path / "b.vrt")
    expected = read_raster(tmp_path / "b.vrt")
    height_tile_inode = (tmp_path / "a.tiles/0_256.tif").stat().st_ino
    (tmp_path / "b.tiles/0_256.tif").unlink()
    predicted_windows.clear()
    dem_jax.upscale_file(source, tmp_path / "a.vrt", uncertainty=tmp_path / "b.vrt")
    assert [window.col for window in predicted_windows] == [256]
    assert (tmp_path / "a.tiles/0_256.tif").stat().st_ino == height_tile_inode
    np.testing.assert_array_equal(read_raster(tmp_path / "b.vrt"), expected)


def test_fill_voids_fills_and_marks_only_holes():
    heights, sigma = dem_jax.upscale(HEIGHTS, uncertainty=True, fill_voids=True)
    assert np.isnan(heights[:24, :24]).all()
    assert np.isnan(heights).sum() == 24 * 24
    np.testing.assert_array_equal(np.isnan(sigma), np.isnan(heights))
    assert np.median(sigma[HOLE]) > 3 * np.nanmedian(sigma)


def test_fill_voids_is_part_of_mosaic_job(source, tmp_path):
    dem_jax.upscale_file(source, tmp_path / "a.vrt", uncertainty=tmp_path / "b.vrt")
    assert "fill_voids" not in (tmp_path / "a.tiles/job.json").read_text()
    with pytest.raises(OutputError, match="another set of options"):
        dem_jax.upscale_file(source, tmp_path / "a.vrt", fill_voids=True)


@pytest.mark.parametrize("arguments", [["a.tif", "--cog"], ["a.vrt"]])
def test_hillshade_and_preview_show_written_heights(arguments, source, run_command, tmp_path):
    path = tmp_path / arguments[0]
    pictures = ["--hillshade", tmp_path / "shade.tif", "--preview", tmp_path / "preview.png"]
    layers = ["--fill-voids", "--uncertainty", tmp_path / "b.tif"]
    assert run_command("upscale", source, path, *arguments[1:], *layers, *pictures)[0] == 0
    result = Elevation(path)
    expected = Hillshader(result.grid, 1).shade_window(result.read, get_full_window(result.grid.shape))
    with rasterio.open(tmp_path / "shade.tif") as file:
        np.testing.assert_array_equal(file.read(1), expected)
        assert file.nodata == 0
        assert json.loads(file.tags()["DEM_JAX_SETTINGS"])["layer"] == "hillshade"
    assert expected[HOLE].all()
    with Image.open(tmp_path / "preview.png") as image:
        assert image.width > 2 * image.height
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [("hillshade", "b.png", r"\.tif"), ("preview", "b.jpg", r"\.png"), ("hillshade", "a.tif", "two outputs")],
)
def test_picture_path_is_checked_before_prediction(option, name, message, source, predicted_windows, tmp_path):
    with pytest.raises(OutputError, match=message):
        dem_jax.upscale_file(source, tmp_path / "a.tif", **{option: tmp_path / name})
    assert not predicted_windows
    assert list_file_names(tmp_path) == ["dem.tif"]
