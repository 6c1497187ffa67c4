"""Networks that predict building edges."""

import numpy as np
import pytest
from helpers import SHORT_INTERVAL_SETTINGS, write_building_dataset, write_raster

import dem_jax
from dem_jax.errors import ConfigError

CONFIG = {"task": "buildings", "model": {"name": "unet", "widths": [2], "outputs": 2}, "edge_output": True}


@pytest.mark.slow
def test_edge_output_model_trains_without_dsm(tmp_path):
    tiles = write_building_dataset(tmp_path / "tiles", with_dsm=False)
    settings = ["bands=[colour, height]", "data.crop=16", *SHORT_INTERVAL_SETTINGS]
    model = dem_jax.train(CONFIG, tiles, tmp_path / "work", steps=1, settings=settings)
    assert list(model.variables) == ["model"]
    assert not dem_jax.load_model(tmp_path / "work").config.saw_heights
    assert dem_jax.evaluate(model, tiles)["rows"][2]["method"] == "stage 1"


def test_edge_output_requires_two_outputs():
    with pytest.raises(ConfigError, match="outputs: 2"):
        dem_jax.load_config(CONFIG, ["model.outputs=1"])


@pytest.mark.slow
def test_hed_is_evaluated_on_edges_only(tmp_path, run_failing_command):
    mask = np.pad(np.ones((20, 20), "uint8"), 14)
    write_raster(tmp_path / "set/label/a.tif", mask, 1)
    image = write_raster(tmp_path / "set/image/a.tif", np.dstack([60 + 120 * mask] * 3), 1)
    assert 0 < next(iter(dem_jax.dataset("hed", tmp_path / "set", settings=["data.crop=32"])))["target"].mean() < 0.15
    config = dem_jax.load_config("hed", ["model.width=1"])
    file = tmp_path / "hed.safetensors"
    dem_jax.save_model(
        dem_jax.Model(config, {"model": config.get_network().create_random_variables(16, np.random.default_rng(0))}),
        file,
    )
    rows = dem_jax.evaluate({"hed": file}, tmp_path / "set")["rows"][:3]
    assert [(row["output"], row["model"]) for row in rows] == [("edges", "hed"), ("edges", "canny"), ("edges", "sobel")]
    assert "finds edges" in run_failing_command("footprints", image, tmp_path / "a.gpkg", "--model", file)
