import shutil
import subprocess

import numpy as np
import pytest
from helpers import generate_dem, read_raster, write_raster
from rasterio.crs import CRS
from rasterio.transform import Affine

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.hillshade import Hillshader
from dem_jax.windows import crop_array, get_full_window, subdivide_window

HEIGHTS = generate_dem((40, 50))
NORTH_UP = Affine.scale(30, -30)


def shade_heights(heights, transform=NORTH_UP, crs=None, meters_per_unit=1, window=None):
    shader = Hillshader(Grid(heights.shape, transform, crs), meters_per_unit)
    shade = shader.shade_window(lambda area: crop_array(heights, area), window or get_full_window(heights.shape))
    return shade.astype(int)


@pytest.mark.skipif(not shutil.which("gdaldem"), reason="needs gdaldem")
def test_hillshade_matches_gdaldem(tmp_path):
    source = write_raster(tmp_path / "dem.tif", HEIGHTS)
    subprocess.run(["gdaldem", "hillshade", "-q", source, tmp_path / "shade.tif"], check=True)
    expected = read_raster(tmp_path / "shade.tif")
    np.testing.assert_allclose(shade_heights(HEIGHTS)[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1)


def test_hillshade_is_independent_of_window_beside_voids():
    heights = HEIGHTS.copy()
    heights[9:14, 10:23] = np.nan
    expected = shade_heights(heights)
    np.testing.assert_array_equal(expected == 0, np.isnan(heights))
    full_window = get_full_window(heights.shape)
    for window in subdivide_window(full_window, (10, 11)):
        np.testing.assert_array_equal(shade_heights(heights, window=window), expected[window.to_slices(full_window)])


def test_hillshade_light_is_in_northwest_for_any_orientation():
    expected = shade_heights(HEIGHTS)
    np.testing.assert_allclose(shade_heights(HEIGHTS[::-1], Affine.scale(30, 30))[::-1], expected, atol=1)
    np.testing.assert_allclose(shade_heights(HEIGHTS.T, Affine(0, 30, 0, -30, 0, 0)).T, expected, atol=1)


def test_hillshade_converts_height_unit():
    np.testing.assert_allclose(shade_heights(HEIGHTS / 0.3048, meters_per_unit=0.3048), shade_heights(HEIGHTS), atol=1)


def test_hillshade_in_degrees_uses_cell_width_of_each_row():
    latitudes = np.radians(70 - np.arange(40)[:, None] - 0.5)
    heights = np.tile(np.arange(5, dtype="float32") * 40_000, (40, 1))
    slopes = 40_000 / (111_500 * np.cos(latitudes))
    expected = 1 + 254 * (0.5**0.5 + 0.5 * slopes) / np.sqrt(1 + slopes**2)
    actual = shade_heights(heights, Affine(1, 0, 10, 0, -1, 70), CRS.from_epsg(4326))
    np.testing.assert_allclose(actual[:, 2:3], expected, atol=1)
