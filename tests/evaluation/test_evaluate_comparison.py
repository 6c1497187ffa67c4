import json

import jax
import numpy as np
import pytest
from dataset_builders import GREY_IMAGE, MASK, write_tile
from helpers import generate_dem

import dem_jax
from dem_jax.errors import InputError
from dem_jax.evaluation import bootstrap
from dem_jax.serialization.model_file import Model, find_model_file, save_model
from dem_jax.tasks.buildings import image_predictions


@pytest.fixture
def terrain_directory(tmp_path):
    return write_tile(tmp_path / "data/a.tif", values=generate_dem((32, 32), grain=4)).parent


def write_seed(directory, seed, feature_count=2):
    settings = [f"model={{name: fcnd, features: {feature_count}, layers: 1}}", "data.crop=16", f"train.seed={seed}"]
    config = dem_jax.load_config("fcnd", settings)
    rng = np.random.default_rng(seed)
    variables = jax.tree.map(
        lambda leaf: rng.normal(0, 0.1, leaf.shape), config.get_network("model").infer_shapes(16)[1]
    )
    (directory / f"seed-{seed}").mkdir(parents=True)
    save_model(Model(config, {"model": variables}), directory / f"seed-{seed}/model.safetensors")
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def test_seed_directory_is_the_mean_of_its_saved_predictions(terrain_directory, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    parameter_count = write_seed(tmp_path / "runs", 0)
    write_seed(tmp_path / "runs", 1)
    options = ["--columns", "rmse,ssim", "--save-predictions", "saved", "--json", "a.json", "--baseline", "linear"]
    _, output, _ = run_command("eval", "runs", terrain_directory, "--sampling", "area", *options)
    _, linear_row, row = json.loads((tmp_path / "a.json").read_text())["rows"]
    predictions = {f"seed {seed}": f"saved/runs/seed-{seed}" for seed in (0, 1)}
    errors = [row["rmse"] for row in dem_jax.evaluate([], terrain_directory, predictions=predictions)["rows"][2:]]
    assert (row["model"], row["seed_count"], row["parameter_count"]) == ("runs", 2, parameter_count)
    assert [row["rmse"], row["rmse_std"]] == pytest.approx([np.mean(errors), np.std(errors, ddof=1)])
    assert row["rmse_diff"] == pytest.approx(row["rmse"] - linear_row["rmse"])
    assert "SSIM" in output
    assert "PSNR" not in output


def test_seeds_of_different_networks_are_refused(terrain_directory, tmp_path):
    write_seed(tmp_path / "runs", 0)
    write_seed(tmp_path / "runs", 1, feature_count=3)
    with pytest.raises(InputError, match="not seeds of one model"):
        dem_jax.evaluate(tmp_path / "runs", terrain_directory)


def test_user_metric_is_weighted_by_the_valid_pixel_count(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "_draw_unit_weights", lambda unit_count: np.ones((1, unit_count)))
    for size in (16, 32):
        write_tile(tmp_path / f"{size}.tif", 100 * size, values=generate_dem((size, size)))
    metrics = {"l1": lambda prediction, target, valid: np.abs(prediction - target)[valid].mean()}
    row = dem_jax.evaluate([], tmp_path, predictions={"truth": tmp_path}, metrics=metrics)["rows"][0]
    assert row["region"] == "pooled"
    assert row["l1"] == pytest.approx(row["mae"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "missing"}, "one of truth, bicubic, linear; got 'missing'"),
        ({"baseline": "linear", "scale": 2.5}, "requires a whole scale"),
        ({"columns": ["iou"]}, "got 'iou'"),
        ({"metrics": {"rmse_std": np.mean}}, "already a key"),
        ({"metrics": {"error": lambda prediction, target, valid: prediction - target}}, "must return one number"),
        ({"save_predictions": "saved"}, "requires a model"),
    ],
)
def test_invalid_option_is_refused(terrain_directory, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        dem_jax.evaluate([], terrain_directory, predictions={"truth": terrain_directory}, **options)


def test_footprints_take_seeds_a_baseline_and_a_metric(tmp_path, monkeypatch):
    write_tile(tmp_path / "data/image/a.tif", values=GREY_IMAGE)
    write_tile(tmp_path / "data/label/a.tif", values=MASK)
    for seed in (0, 1):
        (tmp_path / f"runs/seed-{seed}").mkdir(parents=True)
        (tmp_path / f"runs/seed-{seed}/model.safetensors").symlink_to(find_model_file("buildings"))
    masks = iter([MASK, MASK * (np.arange(40) < 20)])

    def predict_next_mask(model, example, grid):
        return image_predictions.ImagePrediction(dict.fromkeys(["mask", "polygons"], next(masks)))

    monkeypatch.setattr(image_predictions, "predict_image", predict_next_mask)
    row = dem_jax.evaluate(
        {"mine": tmp_path / "runs"},
        tmp_path / "data",
        predictions={"labels": tmp_path / "data/label"},
        baseline="labels",
        metrics={"missed_count": lambda prediction, target, valid: (target & ~prediction & valid).sum()},
        save_predictions=tmp_path / "saved",
    )["rows"][0]
    assert (row["seed_count"], row["iou"], row["iou_diff"], row["missed_count"]) == (2, 75, -25, 50)
    saved_rows = dem_jax.evaluate([], tmp_path / "data", predictions={"a": tmp_path / "saved/mine/seed-1/mask"})["rows"]
    assert saved_rows[0]["iou"] == 50
