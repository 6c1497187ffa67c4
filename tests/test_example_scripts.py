"""Each script in `examples/` trains for a few steps, and its model predicts."""

import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT, generate_dem, read_losses

import dem_jax

SETTINGS = ["train.steps=2", "train.batch=4", "data.crop=16", "train.validation_batches=1", "train.monitor=last"]


def run_script(name, data, workdir, monkeypatch, *settings):
    monkeypatch.setattr(sys, "argv", [name, str(data), str(workdir), *SETTINGS, *settings])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", ["windowed_transformer", "adversarial", "diffusion"])
@pytest.mark.slow
def test_example_script_trains_loadable_model(name, terrain_set, tmp_path, monkeypatch):
    run_script(name, terrain_set, tmp_path, monkeypatch)
    monkeypatch.syspath_prepend(ROOT / "examples")
    __import__(name)
    assert list(read_losses(tmp_path)) == [2]
    assert np.isfinite(dem_jax.upscale(generate_dem((5, 7)), 2, model=tmp_path)).all()


@pytest.mark.slow
def test_mlflow_example_logs_metrics(terrain_set, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    run_script("mlflow_logging", terrain_set, "run", monkeypatch, "model.features=2", "model.layers=1")
    assert mlflow.last_active_run().data.metrics["loss"] == read_losses(tmp_path / "run")[2]
