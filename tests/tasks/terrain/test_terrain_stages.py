"""Terrain configs with `stages`."""

import pytest
from helpers import TINY_DSRFB, list_file_names

import dem_jax
from dem_jax.errors import ConfigError, TrainingError
from dem_jax.tasks.terrain import task

STAGES = "stages=[{name: first}, {name: second, steps: 4, learning_rate: 0.003, seed: 1, data: {ratio: [4, 4]}}]"


def test_config_without_stages_omits_the_key():
    assert "stages" not in dem_jax.load_config("terrain").model_dump()


def test_stage_data_reaches_only_its_own_sampler():
    config = dem_jax.load_config("dsrfb_small", ["data.noisy=0.5", STAGES])
    samplers = [task.create_samplers(config, stage, {"train": None, "val": None}, {}) for stage in config.stages]
    first, second = (sampler["train"].draw_sample.data for sampler in samplers)
    assert first == config.data
    assert second == config.data.model_copy(update={"ratio": (4, 4)})


def test_stage_that_passes_sampling_enables_the_option():
    settings = ["data.told=0", "stages=[{name: a}, {name: b, data: {told: 0.2}}]"]
    assert dem_jax.load_config("terrain", settings).accepts_sampling


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[{name: a, data: {crop: 8}}]", "stages.0.data: a stage may set only .*; got 'crop'"),
        ("[{name: a, data: {pairs: srtm}}]", "got 'pairs'"),
        ("[{name: a, data: {noisy: 2}}]", "stages.0.data.noisy"),
        ("[{name: a}, {name: a}]", "same name"),
        ("[{name: cache}]", "stages.0.name"),
        ("[{name: a, trains: edge_model}]", "stages.0.trains"),
    ],
)
def test_config_refuses_invalid_stages(stages, message):
    with pytest.raises(ConfigError, match=message):
        dem_jax.load_config("dsrfb_small", [f"stages={stages}"])


@pytest.mark.cpu_backend
@pytest.mark.slow
def test_two_stages_equal_two_chained_runs(terrain_set, dsrfb_run, tmp_path):
    second_settings = [f"train.init={dsrfb_run}", "train.learning_rate=0.003", "train.seed=1", "data.ratio=[4, 4]"]
    chained = dem_jax.train("dsrfb_small", terrain_set, tmp_path / "a", steps=4, settings=TINY_DSRFB + second_settings)
    staged = dem_jax.train("dsrfb_small", terrain_set, tmp_path / "b", settings=[*TINY_DSRFB, STAGES])
    assert dem_jax.Model(staged.config, chained.variables).digest == staged.digest
    assert {"first", "second"} <= set(list_file_names(tmp_path / "b"))
    assert dem_jax.load_model(tmp_path / "b").config == staged.config
    assert dem_jax.train(tmp_path / "b/config.json", terrain_set, tmp_path / "b").digest == staged.digest
    with pytest.raises(TrainingError, match=r"stages\.1\.data\.ratio was"):
        dem_jax.train(staged.config, terrain_set, tmp_path / "b", settings=["stages.1.data.ratio=[5, 5]"])
