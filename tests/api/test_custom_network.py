"""Training and prediction with a custom network, loss and optimizer."""

import json
import pickle
import subprocess
import sys

import flax.linen as nn
import jax.numpy as jnp
import networks
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import ROOT, generate_dem, read_raster, write_building_dataset
from scipy import ndimage

import dem_jax
from dem_jax.errors import ConfigError, ModelError, TrainingError
from dem_jax.training.metrics_writer import read_metrics

TRAIN = {"steps": 40, "batch": 4, "validate_every": 20, "validation_batches": 2, "learning_rate": 0.02}
TERRAIN = {"task": "terrain", "data": {"crop": 16}, "train": TRAIN}
OBJECTS = {"model": networks.Stock(), "loss": optax.huber_loss, "optimizer": optax.adam(0.02)}


def create_untrained_model(module, **keys):
    config = dem_jax.load_config(TERRAIN | keys, model=module)
    return dem_jax.Model(config, {"model": config.get_network().create_random_variables(16, np.random.default_rng(0))})


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory, terrain_set):
    run_directory = tmp_path_factory.mktemp("own")
    dem_jax.train(TERRAIN, terrain_set, run_directory, **OBJECTS)
    return run_directory


def test_custom_network_beats_cubic(custom_run, terrain_set):
    first, _, last = (record for record in read_metrics(custom_run) if "validation_rmse" in record)
    assert first["step"] == 0
    assert first["validation_rmse"] == pytest.approx(first["cubic_rmse"], rel=1e-3)
    assert last["validation_rmse"] < 0.97 * last["cubic_rmse"]
    model = dem_jax.load_model(custom_run)
    assert model.config.centre == "local"
    assert model.network() == networks.Stock()
    assert model.variables["model"]["batch_stats"]["BatchNorm_0"]["mean"].any()
    assert (
        min(row["cut"] for row in dem_jax.evaluate(custom_run, terrain_set / "val")["rows"] if row["method"] == "model")
        > 0
    )


@pytest.mark.cpu_backend
def test_custom_run_resumes_bit_identically(custom_run, terrain_set, tmp_path):
    dem_jax.train(TERRAIN, terrain_set, tmp_path, steps=20, **OBJECTS)
    with pytest.raises(TrainingError, match="another optimizer"):
        dem_jax.train(TERRAIN, terrain_set, tmp_path, **OBJECTS | {"optimizer": optax.sgd(0.1)})
    with pytest.raises(ConfigError, match="pass it again as loss="):
        dem_jax.train(tmp_path / "config.json", terrain_set, tmp_path)
    assert dem_jax.train(TERRAIN, terrain_set, tmp_path, **OBJECTS).digest == dem_jax.load_model(custom_run).digest


def test_model_file_requires_explicit_import(custom_run, dem, tmp_path, monkeypatch, run_command, run_failing_command):
    expected = dem_jax.upscale(generate_dem(), model=custom_run)
    monkeypatch.delitem(sys.modules, "networks")
    monkeypatch.chdir(ROOT / "tests")
    assert "--import networks" in run_failing_command("upscale", dem, tmp_path / "a.tif", "--model", custom_run)
    assert "networks" not in sys.modules
    assert run_command("upscale", dem, tmp_path / "a.tif", "--model", custom_run, "--import", "networks")[0] == 0
    np.testing.assert_array_equal(read_raster(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("name", ["pathlib:Path", "os:mkdir", "dem_jax:benchmark"])
def test_model_file_instantiates_only_modules(tmp_path, name):
    header = {"format": 1, "config": {"task": "terrain", "model": {"name": name, "path": str(tmp_path / "created")}}}
    safetensors.numpy.save_file({"model/params/x": np.zeros(1)}, tmp_path / "m", {"dem_jax": json.dumps(header)})
    with pytest.raises(ModelError, match=r"not a class of flax|not loaded"):
        dem_jax.load_model(tmp_path / "m")
    assert not (tmp_path / "created").exists()


def test_unserializable_network_loads_with_model_argument(tmp_path):
    module = networks.Stock(activation=nn.gelu)
    model = create_untrained_model(module)
    path = tmp_path / "m.safetensors"
    dem_jax.save_model(model, path)
    with pytest.raises(ModelError, match="model="):
        dem_jax.load_model(path)
    with pytest.raises(ModelError, match="do not fit"):
        dem_jax.load_model(path, model=networks.Stock(3))
    loaded = pickle.loads(pickle.dumps(dem_jax.load_model(path, model=module)))
    assert loaded.network() == module
    assert loaded.digest == model.digest


def test_main_module_class_is_named_after_script(tmp_path):
    script = "import dem_jax, flax.linen as nn\nclass Mine(nn.Dense): pass\n"
    (tmp_path / "idea.py").write_text(
        script + "print(dem_jax.load_config({'task': 'terrain'}, model=Mine(1)).model.name)"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "idea.py"], text=True) == "idea:Mine\n"


@pytest.mark.parametrize("module", [networks.Stock(), networks.Pooled([4, 4]), networks.Enlarging()], ids=type)
def test_halo_stitching_is_seamless(module):
    heights = np.where(generate_dem(seed=1) > 535, np.nan, generate_dem())
    model = create_untrained_model(module)
    a, b = (dem_jax.upscale(heights, 4, model=model, tile=tile) for tile in (22, 128))
    np.testing.assert_allclose(a, b, atol=5e-3)
    np.testing.assert_array_equal(np.isnan(a), np.isnan(heights).repeat(4, 0).repeat(4, 1))


@pytest.mark.parametrize("module", [networks.Global(), networks.Attending()], ids=type)
def test_unbounded_receptive_field_blends_tiles(module):
    model = create_untrained_model(module)
    blended, unblended = (
        dem_jax.upscale(generate_dem(grain=6), 4, model=model, stitch=stitch) for stitch in ("halo", "plain")
    )
    cubic = ndimage.zoom(generate_dem(grain=6), 4, grid_mode=True, mode="nearest")
    seam_curvature = [
        np.abs(np.diff(heights - cubic, 2, 1))[16:-16, 14:96:16].mean() for heights in (blended, unblended)
    ]
    assert seam_curvature[0] < 0.5 * seam_curvature[1]


def test_upsampling_network_receives_centered_input(terrain_set):
    batch = next(
        iter(dem_jax.dataset(TERRAIN | {"data": {"crop": 8, "ratio": [2, 2]}}, terrain_set, model=networks.Enlarging()))
    )
    assert batch["target"].shape == (4, 16, 16, 1)
    assert np.abs(batch["input"]).mean() < 50
    is_fully_valid = batch["valid"].all((1, 2, 3))
    np.testing.assert_allclose(
        batch["target"].reshape(4, 8, 2, 8, 2, 1).mean((2, 4))[is_fully_valid], batch["input"][is_fully_valid], atol=0.1
    )


def test_evaluate_rejects_nan_predictions(terrain_set):
    with pytest.raises(ModelError, match="not finite"):
        dem_jax.evaluate(create_untrained_model(networks.Stock(activation=jnp.log)), terrain_set / "val")


@pytest.mark.slow
def test_yaml_names_custom_network_loss_and_optimizer(tmp_path, run_command):
    (tmp_path / "a.yaml").write_text(
        "task: buildings\nmodel: {name: 'networks:Pooled', widths: [8, 8]}\nbands: [colour, height]\n"
        "loss: optax:sigmoid_binary_cross_entropy\ndata: {crop: 32, pixel_size: 1, aim: 0.5}\n"
        "train: {optimizer: 'optax:adamw', weight_decay: 0.01, learning_rate: 0.03, steps: 100, validation_batches: 2}"
    )
    tiles = write_building_dataset(tmp_path / "tiles")
    run_directory = tmp_path / "run"
    status, _, lines = run_command("train", tmp_path / "a.yaml", "--data", tiles, "--workdir", run_directory)
    assert status == 0
    assert "footprints: step 0/100, validation_loss" in lines
    assert "validation_iou" in lines
    assert dem_jax.evaluate(run_directory, tiles)["rows"][0]["iou"] > 65
    for tile in (32, 512):
        options = {"dsm": tiles / "dsm/a.tif", "mask": tmp_path / f"{tile}.tif", "model": run_directory, "tile": tile}
        dem_jax.footprints(tiles / "image/a.tif", tmp_path / f"{tile}.gpkg", **options)
    assert (read_raster(tmp_path / "32.tif") == read_raster(tmp_path / "512.tif")).mean() > 0.999


def test_batch_and_pixel_losses_are_equivalent(terrain_set, tmp_path):
    for name, loss in [("batch", networks.batch_loss), ("pixels", lambda p, t: jnp.abs(p - t))]:
        dem_jax.train(TERRAIN, terrain_set, tmp_path / name, model=nn.Conv(2, (3, 3)), loss=loss, steps=3)
    a, b = (
        [r["validation_loss"] for r in read_metrics(tmp_path / n) if "validation_loss" in r]
        for n in ("batch", "pixels")
    )
    assert a == pytest.approx(b, rel=1e-5)
    assert a[1] < a[0]


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({}, "names no network"),
        ({"model": networks.Stock}, "instance"),
        ({"model": nn.Conv(1, (3, 3), padding="VALID")}, "pad its convolutions"),
        ({"model": nn.Dense(1), "optimizer": optax.adam}, "optax transformation"),
        ({"model": nn.Dense(1), "loss": lambda p, t: jnp.mean(p - t)}, "each pixel"),
        ({"settings": ["model={name: 'networks:Stock', featurs: 1}"]}, "featurs"),
        ({"settings": ["model={name: 'absent:Net'}"]}, "model.name: cannot import absent"),
    ],
)
def test_invalid_custom_part_error_names_cause(terrain_set, tmp_path, objects, message):
    with pytest.raises(dem_jax.DemJaxError, match=message):
        dem_jax.train(TERRAIN, terrain_set, tmp_path, **objects)


@pytest.mark.slow
def test_dataset_yields_batches_for_custom_loop(terrain_set, tmp_path):
    terrain = list(dem_jax.dataset(TERRAIN, terrain_set, split="val"))
    assert [{key: batch[key].shape for key in ("input", "target", "valid")} for batch in terrain] == [
        dict.fromkeys(["input", "target", "valid"], (4, 16, 16, 1))
    ] * 2
    batch = next(
        iter(dem_jax.dataset("buildings_finetune", write_building_dataset(tmp_path), settings=["data.crop=16"]))
    )
    assert batch["input"].shape == (8, 16, 16, 4)
    assert np.isfinite(batch["input"]).all()
    assert set(np.unique(batch["target"])) == {0, 1}
