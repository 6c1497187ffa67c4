import numpy as np
import pytest
from dataset_builders import NOT_GEOREFERENCED, list_scene_names, list_splits, write_tile
from helpers import generate_dem, write_raster

import dem_jax
from dem_jax.config.terrain import TerrainData
from dem_jax.errors import InputError
from dem_jax.tasks.terrain.cases import Case
from dem_jax.tasks.terrain.layout import find_examples

FINE = generate_dem((64, 64), grain=6)
COARSE = FINE.reshape(16, 4, 16, 4).mean((1, 3))


def write_pair(directory, fine=FINE, coarse=COARSE):
    write_raster(directory / "fine/a.tif", fine, 2)
    write_raster(directory / "coarse/a.tif", coarse, 8)


def compute_cubic_rmse(directory, **settings):
    (example,) = find_examples(directory, TerrainData(**settings))
    case = Case.from_example(example, "area", 2)
    return np.sqrt(np.mean((case.interpolate_cubic() - case.truth.values) ** 2))


@pytest.mark.parametrize(
    ("fine_name", "coarse_name"),
    [("HR/a", "LR/a"), ("site/high_res/a", "site/low_res/a"), ("HR/test/a_hr", "LR_bicubic/test/ax4")],
)
@pytest.mark.parametrize("georeferencing", [{}, NOT_GEOREFERENCED])
def test_pair_layouts_give_one_result(tmp_path, fine_name, coarse_name, georeferencing):
    write_pair(tmp_path / "reference")
    write_raster(tmp_path / f"data/{fine_name}.tif", FINE, 2, **georeferencing)
    write_raster(tmp_path / f"data/{coarse_name}.tif", COARSE, 8, **georeferencing)
    assert compute_cubic_rmse(tmp_path / "data") == pytest.approx(compute_cubic_rmse(tmp_path / "reference"))


def test_pair_without_georeferencing_needs_one_aspect_ratio(tmp_path):
    write_raster(tmp_path / "HR/a.tif", FINE, **NOT_GEOREFERENCED)
    write_raster(tmp_path / "LR/a.tif", COARSE[:12], **NOT_GEOREFERENCED)
    with pytest.raises(InputError, match="one extent"):
        find_examples(tmp_path)


@pytest.mark.parametrize(("fine", "cause"), [(FINE - 32, "datums"), (FINE / 0.3048, "units differ; tag")])
def test_height_mismatch_is_rejected_unless_allowed(tmp_path, fine, cause):
    write_pair(tmp_path, fine)
    with pytest.raises(InputError, match=f"{cause}.*allow_height_mismatch="):
        list_splits(tmp_path)
    assert list_scene_names(tmp_path, settings=["data.allow_height_mismatch=true"])["train"] == ["a"]


def test_radar_noise_and_a_few_metres_of_bias_are_accepted(tmp_path):
    write_pair(tmp_path, coarse=COARSE + np.random.default_rng(0).normal(5, 6, COARSE.shape).astype("float32"))
    assert compute_cubic_rmse(tmp_path) > 5


@pytest.mark.parametrize(
    ("names", "message"),
    [(("2m/a", "8m/a"), "larger cells"), (("dem/a", "LR/a"), "no fine/"), (("coarse/a", "fine/a"), "swap")],
)
def test_coarse_dem_is_never_ground_truth(tmp_path, names, message):
    write_raster(tmp_path / f"{names[0]}.tif", FINE, 2)
    write_raster(tmp_path / f"{names[1]}.tif", COARSE, 8)
    with pytest.raises(InputError, match=message):
        find_examples(tmp_path)


def test_fine_dem_without_its_coarse_partner_is_rejected(tmp_path):
    write_pair(tmp_path)
    write_raster(tmp_path / "fine/b.tif", FINE, 2)
    with pytest.raises(InputError, match=r"b\.tif has no file of the same name"):
        find_examples(tmp_path)


def test_levelled_pairs_may_differ_by_a_datum(tmp_path):
    write_tile(tmp_path / "train/a.tif", values=FINE, cell_size=2)
    write_tile(tmp_path / "val/b.tif", 1000)
    write_tile(tmp_path / "srtm/a.tif", values=COARSE + 40, cell_size=8)
    assert list_scene_names(tmp_path, settings=["data.pairs=srtm"])["train"] == ["a", "srtm/a"]


def test_source_options_reach_the_cache_and_its_recipe(tmp_path):
    write_raster(tmp_path / "data/a.tif", np.where(np.eye(64), 7, FINE).astype("float32"), 2)
    settings = ["data.src_nodata=7", "data.src_unit=ft"]
    source = list_splits(tmp_path / "data", settings=settings)["train"][0]
    np.testing.assert_allclose(source.read(source.area)["fine"], np.where(np.eye(64), np.nan, FINE * 0.3048)[:48])
    cache_directory = dem_jax.prepare("dsrfb_small", tmp_path / "data", tmp_path / "cache")
    with pytest.raises(InputError, match="was prepared with src_"):
        dem_jax.prepare("dsrfb_small", cache_directory, tmp_path / "copy", settings=settings)


def test_src_resolution_restores_the_cells_of_an_upsampled_coarse_dem(tmp_path):
    write_raster(tmp_path / "fine/a.tif", FINE, 2)
    write_raster(tmp_path / "coarse/a.tif", COARSE.repeat(2, 0).repeat(2, 1), 4)
    source = list_splits(tmp_path, "terrain", ["data.src_resolution=8"])["train"][0]
    np.testing.assert_allclose(source.read(source.area)["coarse"][::4, ::4], COARSE[:12])
