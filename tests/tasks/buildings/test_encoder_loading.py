import numpy as np
import pytest
import safetensors.numpy
from helpers import create_random_variables

import dem_jax
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.models.segmentation.resunet import ResUNet
from dem_jax.tasks.buildings.encoder import load_encoder


def test_load_encoder_zeroes_non_color_bands(tmp_path):
    rng = np.random.default_rng(0)
    weights = {f"bn1.{name}": rng.random(64) for name in ("weight", "bias", "running_mean", "running_var")}
    kernel = rng.random((64, 3, 7, 7))
    safetensors.numpy.save_file(weights | {"conv1.weight": (kernel)}, tmp_path / "r")
    loaded = load_encoder(create_random_variables(ResUNet(), 5), str(tmp_path / "r"))
    stem = loaded["params"]["conv1"]["conv"]["kernel"]
    assert stem[1, 2, 0, 9] == pytest.approx(kernel[9, 0, 1, 2])
    assert not stem[:, :, 3:].any()
    np.testing.assert_array_equal(loaded["batch_stats"]["conv1"]["norm"]["var"], weights["bn1.running_var"])


def test_load_encoder_maps_vgg_weights(tmp_path):
    network = NetworkAdapter(dem_jax.load_config("ma_fcn", ["model.width=2"]).get_network().module, 4)
    weights = {
        "features.0.weight": np.arange(54, dtype="f4").reshape(2, 3, 3, 3),
        "features.28.bias": np.ones(16, "f4"),
    }
    safetensors.numpy.save_file(weights, tmp_path / "vgg.safetensors")
    params = load_encoder(
        network.create_random_variables(16, np.random.default_rng(0)), str(tmp_path / "vgg.safetensors")
    )["params"]
    assert params["features.0"]["kernel"][0, 1, :, 1].tolist() == [28, 37, 46, 0]
    assert params["features.28"]["bias"].sum() == 16


def test_load_encoder_copies_matching_layers_from_model_file(tmp_path):
    def create_model(*settings):
        config = dem_jax.load_config({"task": "buildings", "model": {"name": "resunet"}}, settings)
        return dem_jax.Model(config, {"model": config.get_network().create_random_variables(16, rng)})

    rng = np.random.default_rng(0)
    source_model = create_model("bands=[colour, height]")
    target_model = create_model("model.widths=[32, 64, 128]")
    dem_jax.save_model(source_model, tmp_path / "old.safetensors")
    source_params = source_model.variables["model"]["params"]
    initial_params = target_model.variables["model"]["params"]
    params = load_encoder(target_model.variables["model"], str(tmp_path / "old.safetensors"))["params"]
    np.testing.assert_array_equal(params["conv1"]["conv"]["kernel"], source_params["conv1"]["conv"]["kernel"][:, :, :3])
    np.testing.assert_array_equal(params["up_1"]["bias"], source_params["up_1"]["bias"])
    np.testing.assert_array_equal(params["head"]["kernel"], initial_params["head"]["kernel"])
