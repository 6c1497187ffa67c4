"""Zeros in a DSM, which are either its ground or nodata."""

import numpy as np
import pytest
from helpers import generate_dem, write_raster

from dem_jax.config.buildings import BuildingData
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.tasks.buildings.ndsm.surface import Surface
from dem_jax.tasks.buildings.ndsm.zero_nodata import ZeroMaskedDsm
from dem_jax.windows import get_full_window

ROWS, COLUMNS = np.indices((240, 240))
EXTENT = get_full_window(ROWS.shape)
DIAMOND_MASK = abs(ROWS - 120) + abs(COLUMNS - 120) < 135
ROOFS = 9.0 * (ROWS % 40 > 24) * (COLUMNS % 40 > 20)
CANOPY = 15.0 * (generate_dem(ROWS.shape, grain=4) > 480)


def open_dsm(directory, heights, cell_size=1, **options):
    path = write_raster(directory / "dsm.tif", heights.astype("float32"), cell_size)
    return Elevation(path, options=SourceOptions(**options))


@pytest.mark.parametrize(
    "heights",
    [ROOFS, np.where(ROOFS, ROOFS, CANOPY), 12.0 * DIAMOND_MASK, 0 * ROOFS],
    ids=["village", "forest", "warehouse", "field"],
)
def test_normalized_dsm_keeps_zero_ground(tmp_path, heights):
    np.testing.assert_array_equal(ZeroMaskedDsm(open_dsm(tmp_path, heights)).read(EXTENT), heights)


@pytest.mark.parametrize("ground_height", [300, 12, -6])
@pytest.mark.parametrize(
    "data_mask", [DIAMOND_MASK, COLUMNS > 50, ROWS + COLUMNS > 90], ids=["diamond", "side", "corner"]
)
def test_absolute_dsm_masks_zero_collar(tmp_path, ground_height, data_mask):
    heights = (ground_height + ROOFS) * data_mask
    np.testing.assert_array_equal(np.isnan(ZeroMaskedDsm(open_dsm(tmp_path, heights)).read(EXTENT)), ~data_mask)


def test_src_nodata_none_keeps_zero_collar(tmp_path):
    dsm = open_dsm(tmp_path, (300 + ROOFS) * DIAMOND_MASK, src_nodata="none")
    assert not np.isnan(ZeroMaskedDsm(dsm).read(EXTENT)).any()


def test_surface_decides_ground_for_each_block(tmp_path):
    roofs = np.tile(ROOFS[:40, :40], (2, 40))
    altitude = 1 + 300 * (np.arange(roofs.shape[1]) >= 1024)
    dsm = open_dsm(tmp_path, roofs + altitude[None], cell_size=2)
    heights = Surface(dsm, dsm.grid, BuildingData(ground="zero")).read_heights(get_full_window(roofs.shape))
    np.testing.assert_array_equal(heights[:, :700], roofs[:, :700] + 1)
    assert np.abs(heights - roofs)[:, 1300:].mean() < 0.5
