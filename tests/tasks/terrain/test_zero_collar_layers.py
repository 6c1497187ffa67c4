import numpy as np
import pytest
from dataset_builders import list_splits, write_tile
from helpers import generate_dem

import dem_jax

HEIGHTS = generate_dem((64, 64), grain=6)
HEIGHTS[:, :8] = 0


def read_training_layers(directory, settings=()):
    source = list_splits(directory, "terrain", settings)["train"][0]
    return source.read(source.area)


@pytest.mark.parametrize(("settings", "is_masked"), [([], True), (["data.src_nodata=none"], False)])
def test_training_masks_a_zero_collar(tmp_path, settings, is_masked):
    write_tile(tmp_path / "train/a.tif", values=HEIGHTS)
    write_tile(tmp_path / "val/b.tif", 1000)
    layers = read_training_layers(tmp_path, settings)
    np.testing.assert_array_equal(layers["valid"], (HEIGHTS != 0) | (not is_masked))
    np.testing.assert_array_equal(np.isnan(layers["fine"]), ~layers["valid"])


def test_training_masks_the_zero_collar_of_a_coarse_dem(tmp_path):
    fine = generate_dem((64, 64), grain=6)
    coarse = fine.reshape(16, 4, 16, 4).mean((1, 3))
    coarse[:, :2] = 0
    write_tile(tmp_path / "train/fine/a.tif", values=fine)
    write_tile(tmp_path / "train/coarse/a.tif", values=coarse, cell_size=4)
    write_tile(tmp_path / "val/b.tif", 1000)
    layers = read_training_layers(tmp_path, ["data.allow_height_mismatch=true"])
    assert layers["coarse"][layers["valid"]].min() > 300


def test_scores_count_the_zero_collar(tmp_path):
    write_tile(tmp_path / "data/a.tif", values=HEIGHTS)
    prediction = write_tile(tmp_path / "a.tif", values=HEIGHTS + np.float32(8) * (HEIGHTS == 0))
    rows = dem_jax.evaluate([], tmp_path / "data", predictions={"other": prediction})["rows"]
    assert rows[-1]["mae"] == pytest.approx(1)
