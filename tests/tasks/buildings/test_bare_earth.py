"""Where a DSM is withheld from the network as bare earth. The rasters have cells of 2 m."""

import numpy as np
import pytest
from helpers import generate_dem, write_raster

from dem_jax.config.buildings import BuildingData
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.tasks.buildings.ndsm.surface import Surface
from dem_jax.windows import get_full_window

ROWS, COLUMNS = np.indices((256, 512))
IS_WEST = COLUMNS < 256


@pytest.fixture
def read_heights(tmp_path):
    def read_surface(values):
        dsm = Elevation(write_raster(tmp_path / "dsm.tif", values.astype("float32"), 2))
        return Surface(dsm, dsm.grid, BuildingData(drop_heights=0.3)).read_heights(get_full_window(values.shape))

    return read_surface


def test_bare_half_of_mosaic_is_withheld(read_heights):
    roof_mask = (ROWS % 20 < 8) & (COLUMNS % 20 < 8) & (COLUMNS < 240)
    heights = read_heights(300 + 8 * roof_mask)
    assert not np.isnan(heights[IS_WEST]).any()
    assert np.isnan(heights[~IS_WEST]).all()


def test_lone_house_among_hills_keeps_its_heights(read_heights):
    house_mask = (abs(ROWS - 100) < 4) & (abs(COLUMNS - 100) < 15)
    heights = read_heights(generate_dem(ROWS.shape, grain=20) / 3 + 6 * house_mask)
    assert np.median(heights[house_mask]) > 5
    assert np.isnan(heights).mean() > 0.95


def test_cliffs_do_not_pass_for_buildings(read_heights):
    distance = np.minimum(COLUMNS, 200)
    terraces = 2 * distance + 12 * (distance // 10)
    assert np.isnan(read_heights(300 + terraces)[:, 230:]).all()


def test_wide_roof_across_blocks_keeps_its_heights(read_heights):
    roof_mask = (abs(ROWS - 128) < 75) & (abs(COLUMNS - 256) < 75)
    np.testing.assert_allclose(read_heights(300 + 4 * roof_mask)[roof_mask], 4, atol=0.5)
