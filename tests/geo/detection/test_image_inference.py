"""Fill values, outliers and saturated roofs in an image."""

import json

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, write_raster

from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.tasks.buildings.town import generate_town
from dem_jax.windows import get_full_window

COLOUR = generate_town(3, seed=1).colour
EXTENT = get_full_window(COLOUR.shape)
ROWS, COLUMNS = np.indices(EXTENT.shape)
CORNER_MASK = ROWS + COLUMNS < 120


def read_image(directory, values, **options):
    return Imagery(write_raster(directory / "image.tif", values, 1), options=SourceOptions(**options)).read(EXTENT)


@pytest.mark.parametrize(
    ("dtype", "fill_value"),
    [("int16", -9999), ("int16", -1234), ("int16", 32767), ("uint16", 9999), ("float32", -3.4e38), ("float32", 1e20)],
)
def test_imagery_masks_untagged_fill(tmp_path, dtype, fill_value):
    expected = read_image(tmp_path, np.where(CORNER_MASK[..., None], np.uint8(0), COLOUR))
    values = np.where(CORNER_MASK[..., None], np.array(fill_value, dtype), COLOUR.astype(dtype))
    np.testing.assert_allclose(read_image(tmp_path, values), expected, atol=0.02)


@pytest.mark.parametrize(
    ("fraction", "low", "high"), [(0.004, 15_000, 20_000), (0.02, 8000, 30_000), (0.01, -9000, -6000)]
)
def test_stretch_ignores_scattered_outliers(tmp_path, fraction, low, high):
    rng = np.random.default_rng(0)
    values = COLOUR.astype("int16") * 8 + 200
    expected = read_image(tmp_path, values)
    outlier_mask = rng.random(EXTENT.shape) < fraction
    values[outlier_mask] = rng.integers(low, high, (outlier_mask.sum(), 3))
    np.testing.assert_allclose(read_image(tmp_path, values)[~outlier_mask], expected[~outlier_mask], atol=0.1)


def test_stretch_keeps_bright_land_beside_open_water(tmp_path):
    water = np.random.default_rng(0).integers(300, 330, COLOUR.shape)
    values = np.where(COLUMNS[..., None] < 30, 4 * generate_dem(EXTENT.shape, grain=8)[..., None], water).astype(
        "uint16"
    )
    assert read_image(tmp_path, values)[:, 40:].max() < 0.1


@pytest.mark.parametrize(
    ("roof", "noise"), [(np.s_[30:200, 30:200], 0), (np.s_[:170, :170], 2)], ids=["inside", "corner"]
)
def test_imagery_keeps_saturated_roof(tmp_path, roof, noise):
    values = COLOUR.copy()
    values[roof] = 255 - np.random.default_rng(0).integers(0, noise + 1, values[roof].shape)
    assert not np.isnan(read_image(tmp_path, values)).any()


@pytest.mark.parametrize(
    ("src_nodata", "value", "is_masked"), [("none", 0, False), ("none", 255, False), (77, 77, True)]
)
def test_src_nodata_replaces_collar_detection(tmp_path, src_nodata, value, is_masked):
    values = np.where(CORNER_MASK[..., None], np.uint8(value), COLOUR)
    colour = read_image(tmp_path, values, src_nodata=src_nodata)
    np.testing.assert_array_equal(np.isnan(colour[CORNER_MASK]), is_masked)


@pytest.mark.parametrize(
    ("stretch", "expected"), [("none", COLOUR / 255), ((50, 150), (COLOUR / 100 - 0.5).clip(0, 1))]
)
def test_stretch_option_sets_range(tmp_path, stretch, expected):
    np.testing.assert_allclose(read_image(tmp_path, COLOUR, stretch=stretch), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "expected_setting", "expected_keys"),
    [
        ([], None, {"nodata", "stretch"}),
        (["--stretch", "none"], "none", {"nodata"}),
        (["--stretch", -5, 200], [-5, 200], {"nodata"}),
    ],
)
def test_footprints_command_records_stretch(run_command, tmp_path, arguments, expected_setting, expected_keys):
    values = np.where(CORNER_MASK[..., None], -9999, COLOUR.astype("int16"))[40:72, 60:92]
    image = write_raster(tmp_path / "image.tif", values, 0.5)
    run_command("footprints", image, *arguments, tmp_path / "out.gpkg", "--mask", tmp_path / "mask.tif")
    with rasterio.open(tmp_path / "mask.tif") as mask:
        tags = mask.tags()
    assert json.loads(tags["DEM_JAX_SETTINGS"]).get("stretch") == expected_setting
    assert json.loads(tags["DEM_JAX_INFERRED"]).keys() == expected_keys
