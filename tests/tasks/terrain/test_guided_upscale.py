"""Super-resolution networks that take an orthophoto as a guide."""

import flax.linen as nn
import numpy as np
import pytest
from dataset_builders import write_tile
from helpers import generate_dem, read_raster, write_raster

import dem_jax


class Echo(nn.Module):
    """Adds the red band of the guide to the heights."""

    radius = 0

    @nn.compact
    def __call__(self, heights, guide):
        return heights + self.param("gain", nn.initializers.constant(100.0), ()) * guide[..., :1]


@pytest.fixture(scope="module")
def guided_dataset(tmp_path_factory):
    """A data set whose guide images encode the heights, at twice their resolution."""
    directory = tmp_path_factory.mktemp("guided")
    for seed, split in enumerate(["train", "val"]):
        heights = generate_dem((96, 96), seed)
        write_tile(directory / split / "fine/a.tif", 1000 * seed, values=heights, cell_size=2)
        grey = np.interp(heights, (400, 600), (1, 254)).astype("uint8").repeat(2, 0).repeat(2, 1)
        write_tile(directory / split / "image/a.tif", 1000 * seed, values=np.dstack([grey] * 3))
    return directory


@pytest.mark.slow
def test_dataset_aligns_guide_for_guided_models_only(guided_dataset):
    settings = ["data.crop=24", "centre=none"]
    batch = next(iter(dem_jax.dataset("fcn", guided_dataset, settings=settings)))
    assert np.corrcoef(batch["guide"][..., 0][batch["valid"][..., 0]], batch["target"][batch["valid"]])[0, 1] > 0.99
    assert "guide" not in next(iter(dem_jax.dataset("fcnd", guided_dataset, settings=settings)))


@pytest.mark.parametrize("options", [{}, {"tile": 16, "ensemble": "flips"}])
def test_upscale_aligns_guide_with_output(tmp_path, options):
    model = dem_jax.Model(dem_jax.load_config("fcn", model=Echo()), {"model": {"params": {"gain": np.float32(100)}}})
    colour = np.full((60, 64, 3), 40, "uint8")
    colour[8:24, 16:40] = 220
    colour[8, 16] = 230
    dem = write_raster(tmp_path / "a.tif", np.full((8, 8), 500, "float32"), 8)
    image = write_raster(tmp_path / "b.tif", colour, 1)
    fine = read_raster(dem_jax.upscale_file(dem, tmp_path / "c.tif", model=model, guide=image, **options))
    np.testing.assert_array_equal(fine[:60] > 590, colour[..., 0] >= 220)
    np.testing.assert_allclose(fine[60:], 550, atol=1e-3)  # beyond the image


@pytest.mark.slow
def test_fcn_trains_with_guide_and_requires_it(guided_dataset, tmp_path, run_failing_command, terrain_set, capsys):
    settings = ["model={name: fcn, features: 4, layers: 1, guide_layers: 1}", "data.crop=16", "train.optimizer=adam"]
    run_directory = tmp_path / "run"
    dem_jax.train("fcn", guided_dataset, run_directory, steps=240, settings=[*settings, "train.learning_rate=0.02"])
    assert dem_jax.evaluate(run_directory, guided_dataset / "val")["rows"][2]["cut"] > 20
    capsys.readouterr()
    dem, image = (guided_dataset / "val" / kind / "a.tif" for kind in ("fine", "image"))
    assert "give --guide" in run_failing_command("upscale", dem, tmp_path / "a.tif", "--model", run_directory)
    assert "no --guide" in run_failing_command("upscale", dem, tmp_path / "a.tif", "--guide", image)
    assert "needs an orthophoto" in run_failing_command("eval", run_directory, terrain_set / "val")
