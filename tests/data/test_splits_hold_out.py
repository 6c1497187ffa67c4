import numpy as np
import pytest
from dataset_builders import list_scene_names, list_splits, write_tile
from helpers import generate_dem, write_raster


def write_tiles(directory, positions):
    for name, (row, column) in positions.items():
        write_tile(directory / f"{name}.tif", 16 * column, 16 * row)


@pytest.mark.parametrize("file_count", [1, 6])
def test_strips_are_held_out_without_reading_the_test_split(tmp_path, file_count):
    for index in range(file_count):
        write_raster(tmp_path / f"train/{index}.tif", generate_dem((80, 80)))
    (tmp_path / "test").mkdir()
    (tmp_path / "test/never_read.tif").write_text("not a raster")
    splits = list_splits(tmp_path)
    assert {source.area for source in splits["train"]} == {(0, 0, 64, 80)}
    assert {source.area for source in splits["val"]} == {(64, 0, 16, 80)}


def test_validation_strip_under_another_training_strip_is_dropped(tmp_path):
    write_tile(tmp_path / "north.tif", values=generate_dem((80, 80)))
    write_tile(tmp_path / "south.tif", row=40, values=generate_dem((80, 80)))
    assert list_scene_names(tmp_path) == {"train": ["north", "south"], "val": ["south"]}


def test_tiles_of_a_region_are_held_out_together(tmp_path):
    positions = {f"{column}_{town}": (100 * town, column) for town in range(3) for column in range(4 - town)}
    write_tiles(tmp_path, positions)
    names = list_scene_names(tmp_path)
    assert names["val"] == ["0_2", "1_2"]
    assert set(names["train"]) == positions.keys() - set(names["val"])


def test_one_site_in_two_crs_spellings_is_one_region(tmp_path):
    write_tiles(tmp_path, {index: (0, 10 * index) for index in range(4)})
    write_tile(tmp_path / "4.tif", crs="EPSG:32632+5773")
    names = list_scene_names(tmp_path)
    assert {"0", "4"} <= set(names["train"]) - set(names["val"])


def test_validation_tiles_touch_no_training_tile(tmp_path):
    positions = {f"{row}_{column}": (row, column) for row in range(4) for column in range(4)}
    write_tiles(tmp_path, positions)
    train, val = list_scene_names(tmp_path).values()
    assert (len(train), len(val)) == (10, 2)
    assert min(np.abs(np.subtract(positions[a], positions[b])).max() for a in train for b in val) == 2


def test_resumed_run_keeps_its_split(tmp_path):
    write_tiles(tmp_path, {column: (0, column) for column in range(6)})
    labels = [f"{'val' if column == 2 else 'train'}/{column} 16x16" for column in range(6)]
    assert list_scene_names(tmp_path, previous_labels=labels)["val"] == ["2"]
