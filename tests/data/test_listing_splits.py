import numpy as np
import pytest
from dataset_builders import list_scene_names, list_splits, write_tile
from helpers import NORTH, WEST, generate_dem, write_raster
from rasterio import warp
from rasterio.transform import Affine

import dem_jax
from dem_jax.data import cache
from dem_jax.errors import InputError
from dem_jax.geo.readers.raster import Raster


@pytest.mark.parametrize(
    "directories",
    [
        ("site/train", "site/val", "site/test"),
        ("Train", "Validation", "TEST"),
        ("training/site", "valid/site", "testing/site"),
        ("train_set", "val2017", "Vegas_Test_public"),
        ("train", "train/val", "train/test"),
    ],
)
def test_splits_are_found_at_any_depth_and_in_any_case(tmp_path, directories):
    for index, directory in enumerate(directories):
        write_tile(tmp_path / directory / f"{index}.tif", 100 * index)
    names = list_scene_names(tmp_path)
    assert {split: [name[-1] for name in members] for split, members in names.items()} == {"train": ["0"], "val": ["1"]}


def test_site_named_like_a_split_is_training_data(tmp_path):
    write_tile(tmp_path / "train/val_gardena/a.tif")
    write_tile(tmp_path / "val/b.tif", 100)
    assert list_scene_names(tmp_path) == {"train": ["val_gardena/a"], "val": ["b"]}


def test_test_directory_is_rejected_as_training_data(tmp_path):
    write_tile(tmp_path / "Test/a.tif")
    with pytest.raises(InputError, match="test split"):
        list_splits(tmp_path / "Test")
    with pytest.raises(InputError, match="no train/"):
        list_splits(tmp_path)


def test_eval_rejects_dataset_root(tmp_path):
    write_tile(tmp_path / "site/Val/a.tif")
    write_tile(tmp_path / "site/Test/b.tif", 100)
    with pytest.raises(InputError, match="name one split"):
        dem_jax.evaluate([], tmp_path, predictions={"truth": tmp_path})


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:32632+5773", None])
def test_overlapping_splits_are_rejected(tmp_path, split, crs):
    write_tile(tmp_path / "train/a.tif", crs=crs and "EPSG:32632")
    write_tile(tmp_path / split / "b.tif", 8, crs=crs)
    with pytest.raises(InputError, match="allow_split_overlap"):
        list_splits(tmp_path)
    assert list_scene_names(tmp_path, settings=["data.allow_split_overlap=true"])["train"] == ["a"]


def test_overlap_is_found_across_coordinate_systems(tmp_path):
    grid = Raster(write_tile(tmp_path / "train/a.tif")).grid
    west, _, _, north = warp.transform_bounds(grid.crs, "EPSG:4326", *grid.bounds)
    write_raster(
        tmp_path / "val/b.tif", generate_dem(), crs="EPSG:4326", transform=Affine(1e-5, 0, west, 0, -1e-5, north)
    )
    with pytest.raises(InputError, match="overlap"):
        list_splits(tmp_path)


def test_shared_edge_row_is_no_overlap(tmp_path):
    write_tile(tmp_path / "train/a.tif")
    write_tile(tmp_path / "val/b.tif", 15)
    assert list_scene_names(tmp_path) == {"train": ["a"], "val": ["b"]}


def test_complementary_nodata_is_no_overlap(tmp_path):
    is_upper_triangle = np.tri(16) == 0
    write_tile(tmp_path / "train/a.tif", values=np.where(is_upper_triangle, generate_dem((16, 16)), np.nan))
    write_tile(tmp_path / "val/b.tif", values=np.where(is_upper_triangle, np.nan, generate_dem((16, 16))))
    assert list_scene_names(tmp_path) == {"train": ["a"], "val": ["b"]}


def test_minor_test_overlap_is_reported(tmp_path, caplog):
    write_tile(tmp_path / "train/a.tif")
    for index in range(5):
        write_tile(tmp_path / f"test/{index}.tif", 100 * index)
    assert list_scene_names(tmp_path)["train"] == ["a"]
    assert "1 of the 5 rasters" in caplog.text


def test_resumed_run_keeps_its_overlapping_splits(tmp_path):
    for split in ("train", "val"):
        write_tile(tmp_path / split / "a.tif")
    assert list_scene_names(tmp_path, previous_labels=["train/a 16x16", "val/a 16x16"])["val"] == ["a"]


def test_caches_run_directories_and_quality_layers_are_skipped(tmp_path):
    write_tile(tmp_path / "north_slope.tif", 100)
    for name in ("a_dem", "a_num", "a_hillshade", "AUXFILES/a", "run/output"):
        write_tile(tmp_path / f"{name}.tif")
    for name in ("config.json", "metrics.jsonl"):
        (tmp_path / "run" / name).write_text("{}")
    dem_jax.prepare("dsrfb_small", tmp_path, tmp_path / "prepared")
    assert list_scene_names(tmp_path)["train"] == ["a_dem", "north_slope"]


@pytest.mark.parametrize(("crs", "expected"), [("EPSG:32632", ["0", "1"]), ("EPSG:32633", ["mosaic"])])
def test_tiles_and_their_vrt_are_listed_once(tmp_path, crs, expected):
    sources = [
        f"<SimpleSource><SourceFilename>{write_tile(tmp_path / f'{index}.tif', 16 * index)}</SourceFilename>"
        f'<DstRect xOff="{16 * index}" yOff="0" xSize="16" ySize="16"/></SimpleSource>'
        for index in range(2)
    ]
    (tmp_path / "mosaic.vrt").write_text(
        f'<VRTDataset rasterXSize="32" rasterYSize="16"><SRS>{crs}</SRS>'
        f"<GeoTransform>{WEST}, 1, 0, {NORTH}, 0, -1</GeoTransform>"
        f'<VRTRasterBand dataType="Float32" band="1">{"".join(sources)}</VRTRasterBand></VRTDataset>'
    )
    assert list_scene_names(tmp_path)["train"] == expected


def test_two_files_of_one_name_are_rejected(tmp_path):
    write_tile(tmp_path / "a.tif")
    write_tile(tmp_path / "a.img", driver="HFA")
    with pytest.raises(InputError, match="both candidates"):
        list_splits(tmp_path)


def test_cache_index_has_the_cell_size_where_it_is_known(tmp_path):
    write_tile(tmp_path / "data/train/a.tif", cell_size=2)
    write_raster(tmp_path / "data/val/b.tif", generate_dem(), crs=None, transform=None)
    splits = cache.read_index(dem_jax.prepare("dsrfb_small", tmp_path / "data", tmp_path / "cache"), {})["splits"]
    assert splits["train"][0]["cell_size"] == pytest.approx([2, 2], rel=1e-3)
    assert "cell_size" not in splits["val"][0]


def test_unset_data_keys_are_not_serialized():
    config = dem_jax.load_config("terrain")
    assert not config.model_dump()["data"].keys() & {"src_nodata", "allow_split_overlap", "allow_height_mismatch"}
    assert dem_jax.load_config(config, ["data.src_nodata=None"]).model_dump()["data"]["src_nodata"] == "none"


def test_file_names_give_the_splits_of_a_flat_directory(tmp_path):
    for index, name in enumerate(["train_1", "site_val", "Test"]):
        write_tile(tmp_path / f"{name}.tif", 100 * index)
    assert list_scene_names(tmp_path) == {"train": ["train_1"], "val": ["site_val"]}


def test_site_without_splits_is_reported(tmp_path, caplog):
    write_tile(tmp_path / "a/train/1.tif")
    write_tile(tmp_path / "b/2.tif", 100)
    assert list_scene_names(tmp_path)["train"] == ["a/1"]
    assert "2.tif is in no split directory" in caplog.text
