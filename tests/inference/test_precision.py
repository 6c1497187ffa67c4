"""Prediction in bfloat16 is close to float32, and is recorded in the output."""

import json

import flax.linen as nn
import numpy as np
import pytest
import rasterio
from helpers import create_red_roof_model, generate_dem, generate_red_roof_town, read_raster, write_raster

import dem_jax
from dem_jax.errors import InputError


class WithoutDtype(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x)


def read_settings_tag(path):
    with rasterio.open(path) as dataset:
        return json.loads(dataset.tags()["DEM_JAX_SETTINGS"])


def test_upscale_bfloat16_is_close_to_float32_and_tagged(run_command, dem, tmp_path):
    output_path = tmp_path / "out.tif"
    status, _, error = run_command("upscale", dem, output_path, "--precision", "bfloat16")
    assert status == 0, error
    max_difference = np.abs(read_raster(output_path) - dem_jax.upscale(generate_dem())).max()
    assert max_difference > 0
    assert max_difference < 0.01 * generate_dem().std()
    assert read_settings_tag(output_path)["precision"] == "bfloat16"


def test_mosaic_rejects_resume_with_other_precision(run_failing_command, dem, tmp_path):
    mosaic_path = dem_jax.upscale_file(dem, tmp_path / "out.vrt")
    assert "options" in run_failing_command("upscale", dem, mosaic_path, "--precision", "bfloat16")


def test_footprints_bfloat16_is_close_to_float32_and_tagged(run_command, tmp_path):
    image_path = write_raster(tmp_path / "image.tif", generate_red_roof_town().colour, 0.5)
    model_path = tmp_path / "model.safetensors"
    dem_jax.save_model(create_red_roof_model(), model_path)
    for precision in ("float32", "bfloat16"):
        options = ["--model", model_path, "--probability", tmp_path / f"{precision}.tif", "--precision", precision]
        status, _, error = run_command("footprints", image_path, tmp_path / f"{precision}.gpkg", *options)
        assert status == 0, error
    max_difference = np.abs(read_raster(tmp_path / "bfloat16.tif") - read_raster(tmp_path / "float32.tif")).max()
    assert max_difference > 0
    assert max_difference < 0.05
    assert read_settings_tag(tmp_path / "bfloat16.tif")["precision"] == "bfloat16"
    assert "precision" not in read_settings_tag(tmp_path / "float32.tif")


@pytest.mark.slow
def test_eval_bfloat16_is_close_to_float32(run_command, terrain_set, tmp_path):
    rmse = {}
    for precision in ("float32", "bfloat16"):
        json_path = tmp_path / f"{precision}.json"
        options = ["--scale", 4, "--sampling", "area", "--json", json_path, "--precision", precision]
        status, _, error = run_command("eval", "terrain", terrain_set / "val", *options)
        assert status == 0, error
        rows = json.loads(json_path.read_text())["rows"]
        rmse[precision] = next(row["rmse"] for row in rows if row["method"] == "model")
    assert rmse["bfloat16"] != rmse["float32"]
    assert rmse["bfloat16"] == pytest.approx(rmse["float32"], rel=0.05)


@pytest.mark.parametrize(
    ("command", "task"), [("upscale", "terrain"), ("eval", "terrain"), ("footprints", "buildings")]
)
def test_bfloat16_requires_dtype_field(run_failing_command, dem, terrain_set, tmp_path, command, task):
    config = dem_jax.load_config({"task": task}, model=WithoutDtype())
    variables = config.get_network().create_random_variables(16, np.random.default_rng(0))
    model_path = tmp_path / "model.safetensors"
    dem_jax.save_model(dem_jax.Model(config, {"model": variables}), model_path)
    image_path = write_raster(tmp_path / "image.tif", np.full((16, 16, 3), 99, "uint8"), 0.5)
    arguments = {
        "upscale": [dem, tmp_path / "out.tif", "--model", model_path],
        "eval": [model_path, terrain_set / "val"],
        "footprints": [image_path, tmp_path / "out.gpkg", "--model", model_path],
    }[command]
    assert "`dtype`" in run_failing_command(command, *arguments, "--precision", "bfloat16")
    assert not list(tmp_path.glob("out.*"))


def test_upscale_rejects_unknown_precision():
    with pytest.raises(InputError, match="float16"):
        dem_jax.upscale(generate_dem(), precision="float16")
