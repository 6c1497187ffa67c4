import json

import numpy as np
import pytest
from dataset_builders import (
    GREY_IMAGE,
    MASK,
    NOT_GEOREFERENCED,
    list_scene_names,
    list_splits,
    read_labels,
    write_coco,
    write_polygons,
)
from helpers import write_raster

from dem_jax.errors import InputError
from dem_jax.windows import get_full_window


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [
        ("{split}/images/{split}.png", "{split}/masks/{split}.png"),
        ("Images/{split}/a.tif", "Labels/{split}/A_mask.tif"),
        ("{split}_images/IMG_1.tif", "{split}_labels/MSK_1.tif"),
        ("town/images/{split}/{split}.tif", "town/labels/{split}.tif"),
    ],
)
def test_image_and_label_directories_are_paired_in_each_split(tmp_path, image_pattern, label_pattern):
    masks = {"train": MASK, "val": MASK.T}
    for split, mask in masks.items():
        write_raster(tmp_path / image_pattern.format(split=split), GREY_IMAGE, **NOT_GEOREFERENCED)
        write_raster(tmp_path / label_pattern.format(split=split), mask, **NOT_GEOREFERENCED)
    splits = list_splits(tmp_path, "buildings_finetune")
    for split, mask in masks.items():
        (source,) = splits[f"./{split}"]
        np.testing.assert_array_equal(source.read(source.area)["label"], mask)


@pytest.mark.parametrize("name", ["label/a.png", "masks/a.tif", "image/a.png"])
def test_two_candidates_for_one_role_are_rejected(tmp_path, name):
    write_raster(tmp_path / "image/a.tif", GREY_IMAGE, 1)
    write_raster(tmp_path / "label/a.tif", MASK, 1)
    write_raster(tmp_path / name, MASK, 1)
    with pytest.raises(InputError, match="both candidates"):
        read_labels(tmp_path)


def test_stac_item_does_not_replace_the_labels(tmp_path):
    write_raster(tmp_path / "image/a.tif", GREY_IMAGE, 1)
    write_polygons(tmp_path / "label/a.geojson")
    (tmp_path / "label/a.json").write_text(json.dumps({"type": "Feature", "stac_version": "1.0.0", "geometry": None}))
    np.testing.assert_array_equal(read_labels(tmp_path), MASK)


def test_mask_without_georeferencing_labels_only_one_image(tmp_path):
    for name in "ab":
        write_raster(tmp_path / f"image/{name}.tif", GREY_IMAGE, **NOT_GEOREFERENCED)
    write_raster(tmp_path / "label/c.tif", MASK, **NOT_GEOREFERENCED)
    with pytest.raises(InputError, match="cannot label 2 images"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("image_name", "coco_name", "georeferencing"),
    [
        ("image/a.tif", "label/annotations.json", {}),
        ("images/a.tif", "annotation.json", NOT_GEOREFERENCED),
        ("a.tif", "_annotations.coco.json", NOT_GEOREFERENCED),
    ],
)
def test_coco_annotations_are_read_in_pixel_coordinates(tmp_path, image_name, coco_name, georeferencing):
    write_raster(tmp_path / image_name, GREY_IMAGE, 0.5, **georeferencing)
    write_coco(tmp_path / coco_name, ["tiles\\a.tif"])
    np.testing.assert_array_equal(read_labels(tmp_path), MASK)


def test_coco_files_are_assigned_to_splits_by_name(tmp_path):
    for split in ("train", "val"):
        write_raster(tmp_path / f"{split}2017/a.tif", GREY_IMAGE, **NOT_GEOREFERENCED)
        write_coco(tmp_path / f"annotations/instances_{split}2017.json", ["a.tif"])
    (tmp_path / "annotations/instances_test2017.json").write_text("never read")
    assert list_scene_names(tmp_path, "buildings_finetune") == {"./train": ["train2017/a"], "./val": ["val2017/a"]}


def test_coco_categories_need_a_label_filter(tmp_path):
    write_raster(tmp_path / "a.tif", GREY_IMAGE, 1)
    write_coco(tmp_path / "a.json", ["a.tif"], ["building", "pool"])
    with pytest.raises(InputError, match="label_filter='category=building'"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, label_filter="category=building").sum() == MASK.sum() / 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"width": 40', '"width": 80', "shape"),
        ("[[5, 10, 15, 10, 15, 20, 5, 20]]", '{"counts": [0, 1600]}', "run-length"),
        ("[[5, 10, 15,", "[[5, 10,", "not a valid COCO"),
        ("a.tif", "b.tif", "no labels"),
    ],
)
def test_unusable_coco_file_is_rejected(tmp_path, old, new, message):
    write_raster(tmp_path / "a.tif", GREY_IMAGE, 1)
    path = write_coco(tmp_path / "a.json", ["a.tif"])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path)


@pytest.mark.parametrize("directories", [("", ""), ("Track1-RGB", "Track1-Truth")])
def test_dfc2019_is_split_by_tile(tmp_path, directories):
    classes = MASK * 4 + 2
    classes[0] = 65
    heights = MASK * np.float32(9)
    heights[1] = np.nan
    image_directory, truth_directory = (tmp_path / "dfc2019" / name for name in directories)
    for name in [f"JAX_{tile:03}_{view:03}" for tile in range(5) for view in range(2)]:
        write_raster(image_directory / f"{name}_RGB.tif", GREY_IMAGE, **NOT_GEOREFERENCED)
        write_raster(truth_directory / f"{name}_CLS.tif", classes, **NOT_GEOREFERENCED)
        write_raster(truth_directory / f"{name}_AGL.tif", heights, **NOT_GEOREFERENCED)
    splits = list_splits(tmp_path, "edge_unet_paper", ["stages.0.sets={dfc2019: 1}"])
    assert [source.name for source in splits["dfc2019/val"]] == ["JAX_004_000", "JAX_004_001"]
    layers = splits["dfc2019/train"][0].read(get_full_window(MASK.shape))
    np.testing.assert_array_equal(layers["label"], np.where(classes == 65, 255, MASK))
    np.testing.assert_array_equal(layers["height"], heights)
