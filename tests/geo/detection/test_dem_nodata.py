"""Untagged fill values and zeros in a DEM."""

import json

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, read_raster, write_raster

import dem_jax
from dem_jax.errors import InputError
from dem_jax.geo.detection import nodata
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.windows import get_full_window, subdivide_window

ROWS, COLUMNS = np.indices((24, 32))
RADIUS = np.hypot(ROWS - 11.5, COLUMNS - 15.5)
EXTENT = get_full_window(ROWS.shape)


def open_dem(directory, values, **options):
    return Elevation(write_raster(directory / "dem.tif", values.astype("float32")), options=SourceOptions(**options))


@pytest.mark.parametrize("fill_value", [9999, -999, 99999, 1e20, -(2**31)])
def test_elevation_masks_untagged_fill_value_in_any_window(tmp_path, fill_value):
    dem = open_dem(tmp_path, np.where(RADIUS < 9, fill_value, generate_dem()))
    for window in subdivide_window(EXTENT, (5, 7)):
        np.testing.assert_array_equal(np.isnan(dem.read(window)), (RADIUS < 9)[window.to_slices(EXTENT)])


@pytest.mark.parametrize("level", [9999, -999, -9999])
def test_elevation_keeps_contour_at_fill_value(tmp_path, level):
    heights = level + 20 * (COLUMNS - 10)
    np.testing.assert_array_equal(open_dem(tmp_path, heights).read(EXTENT), heights)


@pytest.mark.parametrize("value", [-8888, 20_000])
def test_elevation_requires_option_for_uncommon_outlier(tmp_path, value):
    heights = np.where(RADIUS < 3, value, generate_dem())
    with pytest.raises(InputError, match=f"src_nodata={value}"):
        open_dem(tmp_path, heights).read(EXTENT)
    np.testing.assert_array_equal(np.isnan(open_dem(tmp_path, heights, src_nodata=value).read(EXTENT)), RADIUS < 3)


def test_elevation_accepts_untagged_centimetres(tmp_path):
    heights = (100 * generate_dem() * (RADIUS < 11)).round()
    np.testing.assert_array_equal(open_dem(tmp_path, heights).read(EXTENT), heights)


def test_src_nodata_none_keeps_fill_value(tmp_path):
    heights = np.where(RADIUS < 3, -9999, generate_dem())
    np.testing.assert_array_equal(open_dem(tmp_path, heights, src_nodata="none").read(EXTENT), heights)


@pytest.mark.parametrize(
    ("data_mask", "heights"),
    [
        (RADIUS < 11, generate_dem()),
        (COLUMNS > 0, generate_dem()),
        (RADIUS < 11, generate_dem() - 1000),
        (COLUMNS > 9, generate_dem() / 50),
    ],
    ids=["disc", "one column", "sea floor", "lowland"],
)
def test_upscale_hides_zero_collar_and_restores_it(data_mask, heights):
    expected = np.nan_to_num(dem_jax.upscale(np.where(data_mask, heights, np.nan)))
    np.testing.assert_allclose(dem_jax.upscale(heights * data_mask), expected, atol=1e-3)


def test_upscale_keeps_steep_shore_above_sea_level():
    assert dem_jax.upscale(np.maximum(80.0 * (COLUMNS - 10) + 5, 0)).min() == 0


@pytest.mark.parametrize(
    "heights", [40.0 * (COLUMNS - 9), 40.0 * COLUMNS, np.maximum(COLUMNS - 9.0, 0)], ids=["slope", "edge", "beach"]
)
def test_find_zero_cliffs_ignores_continuous_terrain(heights):
    assert not nodata.find_zero_cliffs(heights).any()


@pytest.mark.parametrize("suffix", [".tif", ".vrt"])
def test_upscale_file_records_inferences(tmp_path, suffix):
    source = write_raster(tmp_path / "dem.tif", np.where(RADIUS < 2, -9999, generate_dem() * (RADIUS < 11)))
    with rasterio.open(dem_jax.upscale_file(source, tmp_path / f"out{suffix}")) as output:
        inferences = json.loads(output.tags()["DEM_JAX_INFERRED"])
    assert inferences == {"nodata": -9999, "sea_or_collar_height": 0, "unit": "m"}


def test_upscale_command_accepts_src_nodata(run_command, tmp_path):
    source = write_raster(tmp_path / "dem.tif", generate_dem() * (RADIUS < 11))
    run_command("upscale", source, tmp_path / "out.tif", "--src-nodata", 0)
    np.testing.assert_array_equal(np.isnan(read_raster(tmp_path / "out.tif"))[::8, ::8], RADIUS >= 11)


@pytest.mark.parametrize(("src_unit", "expected_unit"), [(None, None), ("ft", "ft")])
def test_upscale_file_tags_only_a_stated_unit(tmp_path, src_unit, expected_unit):
    source = write_raster(tmp_path / "dem.tif", generate_dem(), crs="EPSG:2229")
    with rasterio.open(dem_jax.upscale_file(source, tmp_path / "out.tif", crs="utm", src_unit=src_unit)) as output:
        assert output.units == (expected_unit,)


def test_src_unit_must_agree_with_metadata(tmp_path):
    path = write_raster(tmp_path / "dem.tif", generate_dem(), attributes={"units": ["m"]})
    with pytest.raises(InputError, match="src_unit="):
        Elevation(path, options=SourceOptions(src_unit="ft"))


@pytest.mark.parametrize(
    ("name", "value"), [("src_nodata", "void"), ("src_unit", "cubit"), ("stretch", (9, 1)), ("src_resolution", 0)]
)
def test_source_options_reject_invalid_value(name, value):
    with pytest.raises(InputError, match=name):
        SourceOptions(**{name: value})
