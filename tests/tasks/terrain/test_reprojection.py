"""Reprojection with `upscale --crs`."""

import numpy as np
import pytest
import rasterio
from helpers import generate_dem, read_raster, write_raster
from rasterio import warp
from rasterio.transform import Affine

from dem_jax.tasks.terrain.plan import plan_raster


def write_geographic_dem(path, west, north, heights=None, **options):
    heights = generate_dem() if heights is None else heights
    return write_raster(
        path, heights, **{"crs": "EPSG:4326", "transform": Affine(1e-3, 0, west, 0, -1e-3, north)} | options
    )


@pytest.mark.parametrize(("west", "north", "code"), [(7.5, 46.5, 32632), (-70.6, -33.4, 32719), (179.99, -17, 32701)])
def test_utm_reprojection_preserves_positions(run_command, tmp_path, west, north, code):
    rows, cols = np.indices((24, 32)) + 0.5
    source = write_geographic_dem(tmp_path / "a.tif", west, north, (100 + 3 * rows + 5 * cols).astype("float32"))
    out = tmp_path / "b.tif"
    assert run_command("upscale", source, out, "--crs", "utm", "--resolution", 20)[0] == 0
    with rasterio.open(out) as file:
        assert file.crs.to_epsg() == code
        assert file.res == (20, 20)
        assert file.transform.c % 20 == 0
        x, y = file.transform @ tuple(np.indices(file.shape)[::-1].reshape(2, -1) + 0.5)
        longitude, latitude = np.array(warp.transform(file.crs, "EPSG:4326", x, y))
    row = (north - latitude) / 1e-3
    col = (longitude - west + 1) % 360 / 1e-3 - 1000
    heights = read_raster(out).ravel()
    inside = (row > 0) & (row < 24) & (col > 0) & (col < 32)
    assert (np.isnan(heights) == inside).mean() < 1e-3
    assert np.nanmax(np.abs(heights - (100 + 3 * row + 5 * col))) < 0.01


def test_reprojection_preserves_cell_count_and_datum(tmp_path):
    source = write_geographic_dem(tmp_path / "a.tif", 9, 46.5, crs="EPSG:4326+5773")
    grid = plan_raster(source, crs="EPSG:32632", scale=4).target
    assert np.prod(grid.shape) == pytest.approx(24 * 32 * 16, rel=0.03)
    assert "EGM96" in grid.crs.to_wkt()
    assert plan_raster(source, crs="EPSG:4326").target == plan_raster(source).target
    box = 500_400, 5_148_000, 501_000, 5_149_000
    assert plan_raster(source, crs="utm", resolution=10, bounds=box).target.bounds == box


def test_reprojection_rejects_invalid_crs(run_failing_command, dem, tmp_path):
    out = tmp_path / "out.tif"
    wide = write_geographic_dem(tmp_path / "a.tif", 0, 0, transform=Affine(2, 0, 0, 0, -1, 30))
    assert "one UTM zone" in run_failing_command("upscale", wide, out, "--crs", "utm")
    assert "not a known CRS" in run_failing_command("upscale", dem, out, "--crs", "nonsense")
    assert "no height is converted" in run_failing_command("upscale", dem, out, "--crs", "EPSG:32633+5773")
    assert "leave out --crs" in run_failing_command("upscale", dem, out, "--crs", "utm", "--like", dem)
    assert "--src-crs" in run_failing_command(
        "upscale", write_raster(tmp_path / "b.tif", generate_dem(), crs=None), out, "--crs", "utm"
    )
