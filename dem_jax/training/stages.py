"""Runs the stages of a config in order, choosing each one's parts and initial weights."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dem_jax._internal.files import StrPath
from dem_jax.config import OBJECT, Config, Stage
from dem_jax.config.values import MAX_PARAMETER_COUNT
from dem_jax.data.loader import BatchSource, PoolLoader, Transform
from dem_jax.errors import ConfigError, ModelError, TrainingError
from dem_jax.models.adapter import NetworkAdapter, Variables
from dem_jax.serialization.model_file import FILE_NAME, Model, have_equal_shapes, read_model
from dem_jax.training import optimizers
from dem_jax.training.checkpoints import get_saved_step
from dem_jax.training.loop import Job, run_training_loop
from dem_jax.training.metrics_writer import Callback
from dem_jax.training.objective import Objective, PredictionLoss, adapt_loss
from dem_jax.training.run_directory import RunDirectory
from dem_jax.training.sharding import BATCH_AXIS, DataParallel
from dem_jax.training.spec import Task, TrainingSpec
from dem_jax.training.state import TrainState, init_train_state
from dem_jax.training.step import TrainStep, choose_microbatch_count, choose_steps_per_call, train_step


@dataclass(frozen=True)
class Overrides:
    """What the caller of `train` passed in place of the built-in parts. `train` documents each."""

    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    transform: Transform | None = None
    train_step: TrainStep | None = None
    extra_state: Any = None
    datasets: Mapping[str, Any] | None = None
    callbacks: Sequence[Callback] = ()
    profile_steps: range = range(0)


def build_network(config: Config, role: str) -> NetworkAdapter:
    """Return the network as it trains: in `train.dtype`, and under `pmap` with its `axis_name` set."""
    axis = {"axis_name": BATCH_AXIS} if config.train.parallel == "pmap" else {}
    network = config.get_network(role, **axis, **config.train.dtype_override)
    if config.train.dtype_override and getattr(network.module, "dtype", None) != config.train.dtype:
        raise ConfigError(
            f"train.dtype: {network.name} has no field `dtype`, so it cannot train in {config.train.dtype}"
        )
    return network


def check_run(config: Config, run_directory: Path, overrides: Overrides) -> None:
    """Raise, before any work, the errors that the arguments of `train` would cause later."""
    for keyword, name in ("loss", config.loss), ("optimizer", config.train.optimizer):
        if name == OBJECT and getattr(overrides, keyword) is None:
            raise ConfigError(f"this config was trained with a {keyword} from Python; pass it again as {keyword}=")
    functions = [(keyword, getattr(overrides, keyword)) for keyword in ("loss", "transform", "train_step")]
    for keyword, function in [*functions, *(("a callback", callback) for callback in overrides.callbacks)]:
        if function is not None and not callable(function):
            raise ConfigError(f"{keyword} must be a function; got {function!r}")
    if overrides.train_step not in (None, train_step) and config.train.parallel == "pmap":
        raise ConfigError(
            "a custom train_step is written for the global batch, so it needs train.parallel=jit, not pmap"
        )
    teacher = getattr(config, "teacher", None)
    if teacher and overrides.datasets is not None:
        raise ConfigError(f"teacher={teacher!r} labels the built-in crops, so data must be a directory, not datasets")
    optimizers.check_optimizer(overrides.optimizer or optimizers.create_optimizer(config.train))
    for role in config.get_channel_counts():
        _, variables = build_network(config, role).infer_shapes(config.data.crop)
        count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(variables.get("params")))
        if not 0 < count <= MAX_PARAMETER_COUNT:
            raise ConfigError(f"{role} has {count:,} parameters, and must have from 1 to {MAX_PARAMETER_COUNT:,}")
    for stage in config.get_stages():
        saved_step = get_saved_step(run_directory / stage.name)
        step_count = config.get_stage_settings(stage).steps
        if saved_step > step_count:
            raise TrainingError(
                f"{run_directory / stage.name} is already at step {saved_step}, past train.steps ({step_count})"
            )


def _read_weights(source: StrPath, config: Config, role: str) -> Variables:
    variables = read_model(source, config.task).variables.get(role)
    if variables is None or not have_equal_shapes(
        variables, build_network(config, role).infer_shapes(config.data.crop)[1]
    ):
        raise ModelError(
            f"train.init: {source} has other layers than this config's {role}; if it has changed since the run began, "
            "name the earlier model's file in the config key train.init"
        )
    return variables


def _get_initial_variables(run: RunDirectory, stage: Stage, spec: TrainingSpec) -> Variables:
    """Return the weights of `train.init` or fresh ones, or only their shapes if a checkpoint will replace them."""
    config = run.config
    network = build_network(config, stage.trains)
    if get_saved_step(run.path / stage.name):
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), network.infer_shapes(config.data.crop)[1])
    if config.train.init:
        return _read_weights(config.train.init, config, stage.trains)
    return spec.load_pretrained_weights(network.init(config.train.seed, config.data.crop))


def _read_untrained_networks(run: RunDirectory) -> dict[str, Variables]:
    """Return the networks that no stage trains. A resumed run keeps its own, even if `train.init` has changed."""
    config = run.config
    source = run.path / FILE_NAME if (run.path / FILE_NAME).exists() else str(config.train.init)
    roles = config.get_channel_counts().keys() - {stage.trains for stage in config.get_stages()}
    return {role: _read_weights(source, config, role) for role in roles}


def create_job(
    task: Task,
    run: RunDirectory,
    stage: Stage,
    parallel: DataParallel,
    variables: Mapping[str, Variables],
    overrides: Overrides,
) -> tuple[Job, TrainState]:
    """Return the job of `stage` and its initial state. `variables` holds the networks that are already trained."""
    config = run.config
    settings = config.get_stage_settings(stage)
    network = build_network(config, stage.trains)
    spec = task.get_training_spec(config, stage, run.scenes)
    steps_per_call = choose_steps_per_call(settings, parallel)
    batch_source: BatchSource
    if overrides.datasets is not None:
        from dem_jax.data.dataset_loader import DatasetLoader  # imports Grain, which is slow

        batch_source = DatasetLoader(overrides.datasets, settings, parallel.mesh, steps_per_call, overrides.transform)
    else:
        samplers = task.create_samplers(config, stage, run.scenes, variables)
        pool_size_bytes = config.data.pool_size_bytes
        batch_source = PoolLoader(
            samplers, settings, pool_size_bytes, parallel.mesh, steps_per_call, overrides.transform
        )

    crop = config.data.crop
    loss = adapt_loss(overrides.loss, network, crop) if overrides.loss else PredictionLoss(spec.losses[config.loss])
    initial_variables = variables.get(stage.trains) or _get_initial_variables(run, stage, spec)
    optimizer = overrides.optimizer or optimizers.create_optimizer(settings)
    is_user_optimizer = settings.optimizer not in ("adam", "muon")
    state = init_train_state(
        Objective(network, loss),
        initial_variables,
        optimizers.adapt_optimizer(optimizer, initial_variables["params"]) if is_user_optimizer else optimizer,
        extra=overrides.extra_state,
        has_ema=bool(settings.ema_decay),
        microbatch_count=choose_microbatch_count(settings, network, (crop, crop), parallel),
        axis_name=parallel.axis_name,
    )
    job = Job(
        name=stage.name or "Training",
        directory=run.path / stage.name,
        settings=settings,
        parallel=parallel,
        spec=spec,
        batch_source=batch_source,
        step_function=overrides.train_step or train_step,
        transform=overrides.transform,
        schedule=None if overrides.optimizer else jax.jit(optimizers.create_schedule(settings)),
        user_parts=["loss"] * bool(overrides.loss) + ["optimizer"] * is_user_optimizer,
        callbacks=overrides.callbacks,
        profile_steps=overrides.profile_steps,
    )
    return job, state


def run_stages(task: Task, run: RunDirectory, parallel: DataParallel, overrides: Overrides) -> Model:
    """Train or resume every stage, and save and return the model. A finished stage only restores its weights."""
    variables = _read_untrained_networks(run)
    stages = run.config.get_stages()

    def save_model(stage: Stage, stage_variables: Variables, directory: Path | None) -> None:
        if stage.trains == "model":
            run.save_model(variables | {"model": stage_variables}, directory)

    for index, stage in enumerate(stages):
        job, state = create_job(task, run, stage, parallel, variables, overrides)
        run = replace(run, config=run.config.model_copy(update=job.spec.config_updates))
        if get_saved_step(job.directory) < job.settings.steps:
            run.archive_stages(stages[index + 1 :])
        variables[stage.trains] = run_training_loop(job, state, functools.partial(save_model, stage))
    return run.save_model(variables)
