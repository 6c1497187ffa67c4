import jax
import numpy as np
import pytest
from helpers import write_raster

import dem_jax
from dem_jax.errors import ConfigError, InputError
from dem_jax.tasks.buildings.encoder import load_encoder

NETWORK = {"name": "unet", "widths": [4]}
TRAINING = {"steps": 40, "batch": 4, "learning_rate": 0.05, "validation_batches": 1}
CONFIG = {"task": "buildings", "model": NETWORK, "data": {"crop": 16, "extra_bands": [4]}, "train": TRAINING}
LABELS = np.tile(np.pad(np.ones((12, 12), "uint8"), 6), (4, 4))
# The buildings are visible only in band 4, whose values are above the range of the other bands.
RGB = np.random.default_rng(0).integers(100, 500, (*LABELS.shape, 3), "uint16")
IMAGE = np.dstack([RGB, RGB[..., 0] + np.where(LABELS, 1000, 4000).astype("uint16")])


def create_model(settings=()):
    config = dem_jax.load_config(CONFIG, settings)
    return dem_jax.Model(config, {"model": config.get_network().create_random_variables(16, np.random.default_rng(0))})


@pytest.mark.slow
def test_model_finds_buildings_visible_only_in_extra_band(tmp_path):
    image_path = write_raster(tmp_path / "set/image/a.tif", IMAGE, 0.5)
    write_raster(tmp_path / "set/label/a.tif", LABELS, 0.5)
    model = dem_jax.train(CONFIG, tmp_path / "set", tmp_path / "run")
    assert dem_jax.footprints(image_path, tmp_path / "a.gpkg", model=model) == 16


def test_missing_extra_band_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"has no band 4, which data.extra_bands=\[4\] requires"):
        dem_jax.footprints(write_raster(tmp_path / "a.tif", RGB, 0.5), tmp_path / "a.gpkg", model=create_model())


@pytest.mark.parametrize("setting", ["data.extra_bands=[4, 4]", "data.extra_bands=[0]", "bands=[height]"])
def test_invalid_extra_bands_are_rejected(setting):
    with pytest.raises(ConfigError, match="extra_bands"):
        dem_jax.load_config(CONFIG, [setting])


def test_encoder_inserts_zero_weights_before_height(tmp_path):
    settings = ["model={name: resunet}", "bands=[colour, height]"]
    source = create_model([*settings, "data.extra_bands=[]"])
    dem_jax.save_model(source, tmp_path / "source.safetensors")
    variables = load_encoder(create_model(settings).variables["model"], str(tmp_path / "source.safetensors"), [4])
    source_kernel = jax.device_get(source.variables["model"]["params"]["conv1"]["conv"]["kernel"])
    expected = np.insert(source_kernel, 3, 0, axis=2)
    np.testing.assert_array_equal(variables["params"]["conv1"]["conv"]["kernel"], expected)
