import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dem_jax import load_config, ops
from dem_jax.config import TrainingConfig
from dem_jax.data.loader import replicate_tree
from dem_jax.errors import TrainingError
from dem_jax.models import DSRFB, UNet
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.tasks.buildings.losses import compute_entropy_dice_loss
from dem_jax.tasks.terrain.losses import compute_summed_l1_loss
from dem_jax.training.objective import Objective, adapt_loss
from dem_jax.training.optimizers import adapt_optimizer, create_schedule, get_evaluation_params
from dem_jax.training.sharding import BATCH_AXIS, DataParallel
from dem_jax.training.state import init_train_state
from dem_jax.training.step import (
    choose_microbatch_count,
    choose_steps_per_call,
    compile_steps,
    compute_gradients,
    train_step,
)

TINY_DSRFB = DSRFB(features=2, units=2, steps=2)


def generate_batch():
    """The samples have 0%, 10%, 60% and 100% valid pixels, and the other targets are NaN."""
    rng = np.random.default_rng(0)
    valid = rng.random((4, 8, 8, 1)) < np.reshape([0, 0.1, 0.6, 1], (4, 1, 1, 1))
    target = np.where(valid, rng.random(valid.shape) > 0.5, np.nan).astype("float32")
    return {"input": rng.standard_normal(valid.shape, np.float32), "target": target, "valid": valid}


def create_parallel(device_count=2, **settings):
    return DataParallel.from_settings(TrainingConfig(**settings), jax.devices("cpu")[:device_count])


def create_state(module, loss=optax.l2_loss, optimizer=None, **options):
    network = NetworkAdapter(module, 1)
    variables = network.create_random_variables(8, np.random.default_rng(0))
    optimizer = adapt_optimizer(optimizer or optax.adam(1e-2), variables["params"])
    return init_train_state(Objective(network, adapt_loss(loss, network, 8)), variables, optimizer, **options)


def run_steps(state, parallel, batches, count=None, step_function=train_step, **settings):
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches)
    compiled = compile_steps(step_function, TrainingConfig(**settings), parallel)
    return jax.device_get(compiled(replicate_tree(state, parallel.mesh), stacked, np.int32(count or len(batches))))


def compute_sharded_gradients(module, loss, device_count, mode, microbatch_count):
    parallel = create_parallel(device_count, parallel=mode, microbatches=microbatch_count)
    state = create_state(module, loss, microbatch_count=microbatch_count, axis_name=parallel.axis_name)
    compiled = parallel.compile_function(
        lambda state, batch, seed: compute_gradients(state, batch, jax.random.key(seed))
    )
    return compiled(replicate_tree(state, parallel.mesh), generate_batch(), np.int32(0))


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=False), actual, expected)


@pytest.mark.parametrize("layout", [(2, "jit", 1), (2, "jit", 2), (2, "pmap", 2)])
def test_gradients_are_independent_of_sharding(layout):
    batch = generate_batch()

    def compute_loss(params):
        outputs = TINY_DSRFB.clone(fast=False).apply({"params": params}, jnp.asarray(batch["input"]))
        errors = outputs - np.nan_to_num(batch["target"])[None]
        return (jnp.abs(errors) * batch["valid"][None]).sum() / batch["valid"].sum()

    expected = jax.jit(jax.value_and_grad(compute_loss))(create_state(TINY_DSRFB).params)
    assert_trees_close(compute_sharded_gradients(TINY_DSRFB, compute_summed_l1_loss, *layout)[:2], expected)


@pytest.mark.parametrize(("mode", "axis_name"), [("jit", None), ("pmap", BATCH_AXIS)])
def test_batch_statistics_are_shared_across_devices(mode, axis_name):
    expected = compute_sharded_gradients(UNet((2,)), compute_entropy_dice_loss, 1, "jit", 1)
    assert_trees_close(
        compute_sharded_gradients(UNet((2,), axis_name=axis_name), compute_entropy_dice_loss, 2, mode, 1), expected
    )


def descend_gradient(state, batch, key):
    grads = jax.grad(lambda params: state.apply_fn({"params": params}, batch["input"]).sum())(state.params)
    return state.apply_gradients(grads=grads), {"loss": jnp.float32(1)}


@pytest.mark.parametrize(
    ("kernels", "mode", "step_function"),
    [
        ("cpu", "jit", train_step),
        ("cpu", "pmap", train_step),
        ("accelerator", "jit", train_step),
        ("accelerator", "jit", descend_gradient),
    ],
)
def test_nonfinite_step_changes_only_the_step_count(kernels, mode, step_function):
    parallel = create_parallel(parallel=mode)
    initial = create_state(nn.Dense(1), axis_name=parallel.axis_name)
    batch = generate_batch()
    batch["input"][3, 0, 0] = np.inf
    with ops.use_kernels(kernels):
        state, metrics = run_steps(initial, parallel, [batch], step_function=step_function)
    assert not metrics["is_finite"]
    assert state.step == 1
    assert_trees_close((state.params, state.opt_state), (initial.params, initial.opt_state))


@pytest.mark.parametrize("kernels", ["cpu", "accelerator"])
def test_steps_beyond_the_count_are_discarded(kernels):
    initial = create_state(nn.Dense(1))
    expected, _ = run_steps(initial, create_parallel(), [generate_batch()] * 2)
    with ops.use_kernels(kernels):
        state, _ = run_steps(initial, create_parallel(), [generate_batch()] * 5, count=2)
    assert state.step == 2
    assert state.params["kernel"] != initial.params["kernel"]
    assert_trees_close(state.params, expected.params)


def test_state_is_donated():
    parallel = create_parallel()
    state = replicate_tree(create_state(nn.Dense(1)), parallel.mesh)
    batches = {name: x[None] for name, x in generate_batch().items()}
    compile_steps(train_step, TrainingConfig(), parallel)(state, batches, np.int32(1))
    assert state.params["kernel"].is_deleted()


def test_ema_is_the_debiased_average_of_the_parameters():
    initial = create_state(nn.Dense(1), has_ema=True)
    first, second = (run_steps(initial, create_parallel(), [generate_batch()] * 2, n, ema_decay=0.5)[0] for n in (1, 2))
    assert_trees_close(second.ema_params, jax.tree.map(lambda a, b: (a + 2 * b) / 3, first.params, second.params))


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dropout(0.5, deterministic=not train, rng_collection="drop_path")(nn.Dense(1)(x))


def test_dropout_differs_by_step_but_not_by_device_count():
    state = create_state(Dropping(), optimizer=optax.sgd(0.0))
    one, two = (run_steps(state, create_parallel(count), [generate_batch()] * 2)[1]["loss"] for count in (1, 2))
    assert one[0] != one[1]
    assert_trees_close(two, one)


@pytest.mark.parametrize(
    ("module", "microbatches", "size", "expected"),
    [
        (TINY_DSRFB, None, 200, 6),
        (TINY_DSRFB, None, 60, 3),
        (TINY_DSRFB, None, 8, 1),
        (TINY_DSRFB, 2, 8, 2),
        (TINY_DSRFB.clone(fast=False), None, 200, 1),
        (Dropping(), None, 200, 1),
    ],
)
def test_microbatch_count(module, microbatches, size, expected, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    settings = TrainingConfig(batch=12, microbatches=microbatches)
    assert choose_microbatch_count(settings, NetworkAdapter(module, 1), (size, size), create_parallel()) == expected


@pytest.mark.parametrize(("steps", "expected"), [(1000, 10), (1001, 10), (11, 6)])
def test_steps_per_call_is_independent_of_divisibility(steps, expected):
    assert (
        choose_steps_per_call(TrainingConfig(steps=steps, steps_per_call=10, log_every=1), create_parallel())
        == expected
    )


def test_indivisible_batch_uses_fewer_devices(caplog):
    assert create_parallel(batch=3).mesh.size == 1
    assert "using 1 of the 2 devices" in caplog.text


def test_indivisible_microbatches_are_rejected():
    with pytest.raises(TrainingError, match=r"train\.batch"):
        create_parallel(batch=3, microbatches=2)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.MultiSteps(optax.sgd(0.2), 2),
        optax.lookahead(optax.sgd(0.2), 2, 0.5),
        optax.contrib.schedule_free_sgd(0.2),
    ],
)
def test_optimizer_reduces_the_loss(optimizer):
    _, metrics = run_steps(create_state(nn.Dense(1), optimizer=optimizer), create_parallel(), [generate_batch()] * 8)
    assert metrics["loss"].min() < 0.8 * metrics["loss"][0]


def test_lookahead_evaluates_the_slow_weights():
    initial = create_state(nn.Dense(1), optimizer=optax.lookahead(optax.sgd(0.2), 2, 0.5))
    state, _ = run_steps(initial, create_parallel(), [generate_batch()])
    assert state.params["bias"] != initial.params["bias"]
    assert_trees_close(get_evaluation_params(state.opt_state, state.params), initial.params)


def test_schedule_free_evaluates_the_average():
    initial = create_state(nn.Dense(1), optimizer=optax.contrib.schedule_free_sgd(0.2))
    state, _ = run_steps(initial, create_parallel(), [generate_batch()] * 3)
    expected = optax.contrib.schedule_free_eval_params(state.opt_state, state.params)
    assert expected["bias"] != state.params["bias"]
    assert_trees_close(get_evaluation_params(state.opt_state, state.params), expected)


def test_paper_schedule_halves_at_epoch_70():
    schedule = create_schedule(load_config("dsrfb_paper").train)
    assert [float(schedule(5500 * epoch)) for epoch in (0, 69, 71, 99)] == pytest.approx([1e-4, 1e-4, 5e-5, 5e-5])
