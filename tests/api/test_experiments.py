from pathlib import Path

import pytest
from helpers import TINY_DSRFB, format_overrides, read_losses

import dem_jax
from dem_jax.api.experiments import expand_seeds, expand_sweep
from dem_jax.errors import InputError


@pytest.mark.slow
def test_seeds_share_one_cache_and_resume(terrain_set, dsrfb_run, tmp_path, run_command):
    arguments = ["train", "dsrfb_small", "--data", terrain_set, "--workdir", tmp_path, *format_overrides(TINY_DSRFB)]
    arguments += ["--sweep", "train.batch=4"]
    first, second = (tmp_path / f"train.batch=4/seed-{seed}" for seed in (0, 1))
    assert run_command(*arguments, "--seeds", 1)[0] == 0
    modification_time = (first / "metrics.jsonl").stat().st_mtime_ns
    assert run_command(*arguments, "--seeds", 2)[1].split() == [
        str(run / "model.safetensors") for run in (first, second)
    ]
    assert (first / "metrics.jsonl").stat().st_mtime_ns == modification_time
    assert read_losses(first) == pytest.approx(read_losses(dsrfb_run), rel=1e-3)
    assert read_losses(second) != read_losses(first)
    assert len(list(tmp_path.glob("**/cache.json"))) == 1


def test_sweep_values_stay_inside_their_directory():
    runs = expand_sweep({"train.init": ["../a"], "data.ratio": [[2, 4]]})
    assert runs == {Path("train.init=..%2Fa/data.ratio=[2,4]"): ['train.init="../a"', "data.ratio=[2, 4]"]}


def test_seeds_change_the_seed_of_every_stage():
    config = dem_jax.load_config("buildings")
    runs = [dem_jax.load_config(config, settings) for settings in expand_seeds(config, 2).values()]
    first, second = ([run.get_stage_settings(stage).seed for stage in run.get_stages()] for run in runs)
    assert first == [0, 1, 2]
    assert second == [1, 4, 5]


def test_sweep_of_a_replaced_key_is_rejected(terrain_set, tmp_path):
    with pytest.raises(InputError, match=r"cannot vary train\.steps"):
        dem_jax.train("dsrfb_small", terrain_set, tmp_path, steps=2, sweep={"train.steps": [1, 2]})
