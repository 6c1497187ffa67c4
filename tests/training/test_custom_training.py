"""The parts that a user passes to `train`."""

import shutil

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dem_jax
from dem_jax.errors import ConfigError, TrainingError
from dem_jax.training.metrics_writer import read_metrics

TRAIN = {"steps": 4, "log_every": 2, "validation_batches": 1, "monitor": "last"}
CONFIG = {"task": "terrain", "data": {"crop": 16}, "train": TRAIN}


class TwoOutputs(nn.Module):
    @nn.compact
    def __call__(self, heights):
        residual = nn.Dense(1)(heights)
        return {"prediction": heights + residual, "residual": residual}


def compute_loss(outputs, batch):
    error = jnp.abs(outputs["prediction"] - batch["target"]) * batch["valid"]
    return error.sum(), {"cell_size": batch["cell_size"].mean(), "batch_step": batch["step"].mean()}


def shift_target(sample, key):
    return sample | {"target": sample["target"] + 100}


def count_steps(state, batch, key):
    state, metrics = dem_jax.train_step(state, batch, key)
    return state.replace(extra={"count": state.extra["count"] + 1}), metrics | {"count": state.extra["count"]}


PARTS = {
    "model": TwoOutputs(),
    "loss": compute_loss,
    "optimizer": optax.adam(1e-2),
    "transform": shift_target,
    "train_step": count_steps,
    "extra_state": {"count": 0},
}


def read_values(directory, name):
    return [record[name] for record in read_metrics(directory) if name in record]


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory, terrain_set):
    directory = tmp_path_factory.mktemp("custom")
    dem_jax.train(CONFIG, terrain_set, directory, **PARTS)
    return directory


def test_auxiliary_losses_are_logged(custom_run):
    assert read_values(custom_run, "cell_size") == pytest.approx([2, 2], abs=0.01)
    assert read_values(custom_run, "batch_step") == [1.5, 3.5]
    assert read_values(custom_run, "validation_batch_step") == [0, 4]


def test_transform_applies_only_to_training(custom_run):
    assert min(read_values(custom_run, "loss")) > 90
    assert max(read_values(custom_run, "validation_loss")) < 50


def test_checkpoint_directory_loads_as_a_model(custom_run):
    assert dem_jax.load_model(custom_run / "checkpoints/4").digest == dem_jax.load_model(custom_run).digest


@pytest.mark.cpu_backend
def test_failing_callback_saves_a_checkpoint_that_resumes(custom_run, terrain_set, tmp_path):
    def fail_at_step_2(step, metrics):
        if step == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        dem_jax.train(CONFIG, terrain_set, tmp_path, callbacks=[fail_at_step_2], **PARTS)
    steps = []
    model = dem_jax.train(CONFIG, terrain_set, tmp_path, callbacks=[lambda step, _: steps.append(step)], **PARTS)
    assert steps == [4, 4]
    assert read_values(tmp_path, "count") == [0.5, 2.5]
    assert model.digest == dem_jax.load_model(custom_run).digest


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", optax.l2_loss),
        ("optimizer", optax.adam(2e-2)),
        ("optimizer", optax.adam(1e-2, b1=0.5)),
        ("transform", None),
        ("train_step", lambda state, batch, key: count_steps(state, batch | {"input": 0 * batch["input"]}, key)),
    ],
)
def test_resuming_with_another_part_is_rejected(custom_run, terrain_set, tmp_path, name, value):
    directory = shutil.copytree(custom_run, tmp_path / "run")
    with pytest.raises(TrainingError, match=f"another {name}"):
        dem_jax.train(CONFIG, terrain_set, directory, **PARTS | {name: value})


def create_datasets():
    inputs = np.random.default_rng(0).normal(size=(10, 16, 16, 1))
    dataset = grain.MapDataset.source([{"input": x, "target": 3 * x} for x in inputs])
    return {"train": dataset, "val": dataset[:3]}


def test_longer_schedule_resumes_on_grain_datasets(tmp_path):
    for steps in (20, 60):
        optimizer = optax.sgd(optax.cosine_decay_schedule(0.3, steps))
        options = {"model": nn.Dense(1), "loss": optax.l2_loss, "optimizer": optimizer, "steps": steps}
        model = dem_jax.train(CONFIG, create_datasets(), tmp_path, **options)
    assert model.variables["model"]["params"]["kernel"] == pytest.approx(3, abs=0.3)


def test_monitor_names_the_logged_keys(tmp_path):
    with pytest.raises(ConfigError, match="validation_rmse"):
        dem_jax.train(CONFIG, create_datasets(), tmp_path, model=nn.Dense(1), settings=["train.monitor=rmse"])


def test_profile_writes_a_trace(tmp_path):
    dem_jax.train(CONFIG, create_datasets(), tmp_path, model=nn.Dense(1), profile=(2, 3))
    assert list(tmp_path.glob("tensorboard/**/*.xplane.pb"))


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        ({"loss": lambda outputs, batch: batch["taget"].sum()}, KeyError, "taget"),
        ({"loss": lambda prediction, target: jnp.sqare(prediction - target)}, AttributeError, "sqare"),
        ({"transform": lambda sample, key: sample["input"]}, ConfigError, "transform must return a dict"),
        ({"train_step": lambda state, batch, key: (state, {})}, ConfigError, "includes 'loss'"),
        ({"train_step": count_steps, "settings": ["train.parallel=pmap"]}, ConfigError, "not pmap"),
    ],
)
def test_mistake_raises_its_own_error(tmp_path, part, error, message):
    with pytest.raises(error, match=message):
        dem_jax.train(CONFIG, create_datasets(), tmp_path, model=nn.Dense(1), **part)


def test_jitted_batch_loss_is_recognized(tmp_path):
    loss = jax.jit(lambda outputs, batch: jnp.square(outputs - batch["target"]).sum())
    dem_jax.train(CONFIG, create_datasets(), tmp_path, model=nn.Dense(1), loss=loss)
    assert len(read_values(tmp_path, "loss")) == 2
