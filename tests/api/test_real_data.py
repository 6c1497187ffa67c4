"""The shipped models on real data. These guard against regressions; nothing is chosen on them."""

import pytest
import rasterio
from helpers import write_raster
from rasterio.transform import Affine

import dem_jax


@pytest.mark.slow
def test_terrain_model_beats_cubic_at_every_validation_site(real_data):
    rows = dem_jax.evaluate("terrain", real_data / "terrain/val", samplings=["point", "rounded"])["rows"]
    cuts = [row["cut"] for row in rows if row["method"] == "model" and row["region"] != "pooled"]
    assert len(cuts) == 6
    assert min(cuts) > 0
    coverages = [row["coverage"] for row in rows if (row["region"], row["method"]) == ("pooled", "model")]
    assert len(coverages) == 2
    assert min(coverages) > 90
    assert max(coverages) < 99


# The 15 m file lies 9 m too far south down to row 120, where it jumps. As it is, the model loses to cubic by 1%.
@pytest.mark.parametrize(("metres", "rows", "north"), [(15, 118, 9), (30, None, 0)])
@pytest.mark.slow
def test_terrain_model_beats_cubic_on_aligned_pairs(real_data, tmp_path, metres, rows, north):
    (tmp_path / "fine").mkdir()
    (tmp_path / "fine/pozo.tif").symlink_to(real_data / "terrain/test/us_pozo.tif")
    with rasterio.open(real_data / f"terrain/coarse/us_pozo_lidar_{metres}m.tif") as coarse:
        georeferencing = {"crs": coarse.crs, "transform": Affine.translation(0, north) @ coarse.transform}
        write_raster(tmp_path / "coarse/pozo.tif", coarse.read(1)[:rows], nodata=coarse.nodata, **georeferencing)
    cubic, model = dem_jax.evaluate("terrain", tmp_path)["rows"]
    assert model["rmse"] < cubic["rmse"]
    assert model["slope"] < cubic["slope"]


@pytest.mark.slow
def test_buildings_model_generalizes_to_unseen_country(real_data):
    _, polygons, *_ = dem_jax.evaluate("buildings", real_data / "buildings/drone/val")["rows"]
    assert polygons["iou"] > 60
    assert polygons["vertices"] < 16
