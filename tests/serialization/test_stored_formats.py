"""Files that a release saved must open in every later one. Never rewrite the fixtures; add a directory."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, generate_dem, read_losses
from orbax.checkpoint import v1 as ocp

import dem_jax
from dem_jax.api.config_loading import load_config
from dem_jax.data import cache
from dem_jax.errors import ModelError
from dem_jax.serialization.model_file import find_model_file
from dem_jax.tasks.buildings.preprocessing import SegmentationModel
from dem_jax.tasks.terrain.dataset_spec import get_dataset_spec
from dem_jax.training.checkpoints import BestWeights, open_checkpoints
from dem_jax.training.objective import Objective
from dem_jax.training.optimizers import create_optimizer
from dem_jax.training.state import init_train_state

FIXTURES = ROOT / "tests/fixtures"
FORMAT_1 = FIXTURES / "format-1"


def predict_sample(model):
    if model.config.task == "terrain":
        return dem_jax.upscale(generate_dem((6, 5)), scale=4, model=model)
    layers = {
        "colour": np.random.default_rng(0).random((1, 8, 8, 3), "float32"),
        "height": generate_dem((1, 8, 8, 1)) / 50,
    }
    return jax.jit(lambda layers: predict_both_stages(model, layers))(layers)


def predict_both_stages(model, layers):
    layers["edges"] = SegmentationModel.from_config(model.config, "edge_model").predict_probabilities(
        model.variables["edge_model"], layers
    )
    return SegmentationModel.from_config(model.config, "model").predict_probabilities(model.variables["model"], layers)


@pytest.mark.parametrize("name", ["format-1/dsrfb", "format-1/compact", "format-1/buildings", "format-2/dsrfb"])
def test_saved_model_reproduces_output(name):
    model = dem_jax.load_model(FIXTURES / f"{name}.safetensors")
    np.testing.assert_allclose(predict_sample(model), np.load(FIXTURES / f"{name}.npy"), atol=1e-3)


def resume_run(run_directory, data):
    return dem_jax.train(run_directory / "config.json", data, run_directory, steps=6)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saved_checkpoint_restores_weights_and_optimizer(tmp_path, terrain_set, version):
    """Each fixture was saved at step 4 of one run, whose weights and Adam moments are compared."""
    directory = shutil.copytree(FIXTURES / f"format-{version}/run", tmp_path / "run")
    saved = ocp.training.Checkpointer(directory / "checkpoints").load(4)
    config = load_config(directory / "config.json")
    variables = config.get_network().create_random_variables(16, np.random.default_rng(0))
    state = init_train_state(Objective(config.get_network(), None), variables, create_optimizer(config.train))
    with open_checkpoints(directory) as checkpoints:
        state, best = checkpoints.restore_latest(state, BestWeights(0, variables, 0))
    restored = jax.tree.leaves((state.params, state.opt_state, best.variables))
    assert len(restored) == len(saved) - 1  # all but the best score
    assert {x.tobytes() for x in restored} <= {np.asarray(x).tobytes() for x in saved.values()}
    assert state.opt_state[0].count == 4
    assert min(x.min() for x in jax.tree.leaves(state.opt_state[0].nu)) >= 0


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saved_run_resumes(tmp_path, terrain_set, version):
    directory = shutil.copytree(FIXTURES / f"format-{version}/run", tmp_path / "run")
    resume_run(directory, terrain_set)
    assert list(read_losses(directory)) == [6]


def test_saved_cache_opens(tmp_path):
    dataset_spec = get_dataset_spec(load_config("dsrfb_small"))
    cache.CacheBuilder(FIXTURES / "cache-1", dataset_spec).write(tmp_path / "plain")
    for seed, scenes in enumerate(cache.open_cache(tmp_path / "plain", dataset_spec.cache_parameters).values()):
        np.testing.assert_array_equal(scenes.open_layer(0, "fine"), generate_dem((32, 32), seed).round())


def test_checkpoint_checksum_detects_wrong_restore(tmp_path, terrain_set, monkeypatch):
    run_directory = shutil.copytree(FIXTURES / "format-2/run", tmp_path / "run")
    load = ocp.training.Checkpointer.load

    def load_with_negated_leaf(*args):
        saved = load(*args)
        return saved | {"00001": -saved["00001"]}

    monkeypatch.setattr(ocp.training.Checkpointer, "load", load_with_negated_leaf)
    with pytest.raises(ModelError, match=r"4 is damaged.*checksum"):
        resume_run(run_directory, terrain_set)


@pytest.mark.parametrize("relative_offset", [0.3, 0.6, 0.9])
def test_corrupt_checkpoint_is_rejected(tmp_path, terrain_set, relative_offset):
    run_directory = shutil.copytree(FIXTURES / "format-2/run", tmp_path / "run")
    for path in run_directory.glob("checkpoints/4/**/d/*"):
        content = bytearray(path.read_bytes())
        content[int(relative_offset * len(content))] ^= 4
        path.write_bytes(content)
    with pytest.raises(ModelError, match="4 is damaged"):
        resume_run(run_directory, terrain_set)


@pytest.mark.parametrize("old", [rb"\"context\": 14", None], ids=["config", "weights"])
def test_corrupt_model_file_is_rejected(tmp_path, old):
    content = bytearray(find_model_file("terrain").read_bytes())
    content[content.index(old) + len(old) - 1 if old else -4000] ^= 1
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(ModelError, match="checksum"):
        dem_jax.load_model(tmp_path / "m")


def test_newer_checkpoint_format_is_rejected(tmp_path, terrain_set):
    run_directory = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    header = run_directory / "checkpoints/4/_CHECKPOINT_METADATA"
    header.write_text(header.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(ModelError, match="newer"):
        resume_run(run_directory, terrain_set)


def test_newer_model_format_is_rejected(tmp_path):
    safetensors.numpy.save_file({"x": np.zeros(1)}, tmp_path / "m", {"dem_jax": json.dumps({"format": 99})})
    with pytest.raises(ModelError, match="newer"):
        dem_jax.load_model(tmp_path / "m")


@pytest.mark.parametrize(("name", "max_bytes"), [("terrain", 3e6), ("buildings", 15e6)])
def test_shipped_model_has_config_card_and_bounded_size(name, max_bytes):
    model = dem_jax.load_model(name)
    assert find_model_file(name).stat().st_size < max_bytes
    assert model.config == load_config(name)
    assert all(dict(model.card).values())
