import shutil

import pytest
from helpers import SHORT_INTERVAL_SETTINGS, write_building_dataset

import dem_jax
from dem_jax.api.config_loading import load_config


def test_finetune_config_matches_shipped_model():
    shipped = dem_jax.load_model("buildings").config
    tuned = load_config("buildings_finetune")
    for key in ("model", "bands", "edge_model", "edge_bands"):
        assert getattr(tuned, key) == getattr(shipped, key)
    assert (tuned.data.pixel_size, tuned.data.height_range) == (shipped.data.pixel_size, shipped.data.height_range)


@pytest.mark.parametrize("edges", ["predicted", "labelled"])
@pytest.mark.slow
def test_train_runs_and_resumes_all_stages(tmp_path, edges):
    write_building_dataset(tmp_path / "sets/whu", with_dsm=False)
    target = write_building_dataset(tmp_path / "sets/dfc2019")
    run_directory = tmp_path / "work"
    settings = [
        "model.widths=[4]",
        "edge_model.widths=[4]",
        "data={crop: 32}",
        "train={batch: 2}",
        *SHORT_INTERVAL_SETTINGS,
    ]
    arguments = {"steps": 4, "settings": [*settings, f"train_edges={edges}"]}
    model = dem_jax.train("edge_unet_paper", tmp_path / "sets", run_directory, **arguments)
    assert model.variables["model"]["params"]["down_0_a"]["conv"]["kernel"].shape == (3, 3, 5, 4)
    if edges == "predicted":
        modification_time = (run_directory / "pretrain/checkpoints/4").stat().st_mtime_ns
        shutil.rmtree(run_directory / "finetune")
        shutil.rmtree(run_directory / "footprints")
        assert dem_jax.train("edge_unet_paper", tmp_path / "sets", run_directory, **arguments).digest == model.digest
        assert (run_directory / "pretrain/checkpoints/4").stat().st_mtime_ns == modification_time
        rows = dem_jax.evaluate(run_directory, target, report=tmp_path / "a.html")["rows"]
        assert [row["method"] for row in rows[:5]] == ["mask", "polygons", "stage 1", "canny", "sobel"]
        assert "Outlines over the image" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_longer_first_stage_retrains_second_stage(tmp_path):
    tiles = write_building_dataset(tmp_path / "tiles")
    networks = {role: {"name": "unet", "widths": [2]} for role in ("model", "edge_model")}
    train = {"steps": 4, "batch": 2, "learning_rate": 0.03, "schedule": "constant", "validation_batches": 1}
    config = {"task": "buildings", **networks, "data": {"crop": 16}, "train": train}
    short = dem_jax.train(config, tiles, tmp_path / "a")
    longer, uninterrupted = (dem_jax.train(config, tiles, tmp_path / name, steps=8) for name in "ab")
    assert longer.digest == uninterrupted.digest
    assert dem_jax.load_model(tmp_path / "a/footprints.old").digest == short.digest
