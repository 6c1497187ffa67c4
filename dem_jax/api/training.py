"""`train`, for either task."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.imports import import_object
from dem_jax._internal.text import escape_unprintable
from dem_jax.api.config_loading import ConfigSource, load_config
from dem_jax.api.experiments import expand_seeds, expand_sweep
from dem_jax.config import OBJECT, Config
from dem_jax.config.values import REFERENCE
from dem_jax.data.loader import Transform
from dem_jax.errors import InputError
from dem_jax.tasks import registry
from dem_jax.training.metrics_writer import Callback
from dem_jax.training.run_directory import open_run_directory
from dem_jax.training.sharding import DataParallel
from dem_jax.training.stages import Overrides, check_run, run_stages
from dem_jax.training.step import TrainStep

_OPTIMIZER_KEYS = {
    f"train.{key}" for key in ("optimizer", "learning_rate", "schedule", "halve_at", "warmup", "weight_decay", "clip")
}


def train(
    config: ConfigSource,
    data: StrPath | Mapping[str, Any],
    workdir: StrPath,
    *,
    model: Any = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    transform: Transform | None = None,
    train_step: TrainStep | None = None,
    extra_state: Any = None,
    callbacks: Sequence[Callback] = (),
    profile: tuple[int, int] | None = None,
    seeds: int | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    steps: int | None = None,
    settings: Sequence[str] = (),
) -> Any:
    """Train a model, or resume its training, and write `model.safetensors` in `workdir`.

    Args:
        config: The name of a shipped config, a YAML file, a dict, or a loaded config.
        data: A data set, a directory of the sets that the config names, a cache from `prepare`, or
            `{"train": dataset, "val": dataset}` with Grain datasets of samples.
        workdir: The directory for the checkpoints, the metrics and the model.
        model: A linen module, or an NNX module or class, in place of the config's `model`.
        loss: `loss(prediction, target)` for each pixel, as optax's are, or `loss(outputs, batch)` summed over valid
            pixels. Either may also return a dict of scalars to log.
        optimizer: An optax transformation, in place of the config's optimizer, rate, decay and clipping.
        transform: `transform(sample, key)`, a JAX function applied to each training sample after the augmentation.
        train_step: `train_step(state, batch, key) -> (state, metrics)` for the global batch, in place of
            `dem_jax.train_step`.
        extra_state: The initial value of `state.extra`, a pytree that is checkpointed.
        callbacks: Each is called as `callback(step, metrics)` for every record of `metrics.jsonl`.
        profile: The first and the last step to trace with JAX's profiler.
        seeds: Train this many runs, in `workdir/seed-N`, counting from `train.seed`.
        sweep: Values for config keys. Each combination is trained, in `workdir/KEY=VALUE`.
        steps: Train for this many steps, in every stage.
        settings: Changes to the config, such as `"train.batch=8"`.

    Returns:
        The `Model` with the weights that `train.monitor` chose. With `seeds` or `sweep`, a dict from each run's
        directory to its model.
    """
    objects = [
        f"{key}={OBJECT}" for key, value in [("loss", loss), ("train.optimizer", optimizer)] if value is not None
    ]
    if profile and not 1 <= profile[0] <= profile[1]:
        raise InputError(f"profile must be (first, last) with 1 <= first <= last; got {profile!r}")
    root = expand_path(workdir)
    configs: dict[Path, Config] = {}
    for directory, sweep_settings in expand_sweep(sweep or {}).items():
        swept = _load_run_config(config, [*settings, *objects], sweep_settings, model, steps)
        seed_runs = {Path(): []} if seeds is None else expand_seeds(swept, seeds)
        configs |= {root / directory / name: load_config(swept, changes) for name, changes in seed_runs.items()}
    configs = {
        directory: registry.get_task(loaded.task).resolve_config(loaded) for directory, loaded in configs.items()
    }
    overrides = Overrides(
        loss=loss,
        optimizer=optimizer,
        transform=transform,
        train_step=train_step,
        extra_state=extra_state,
        datasets=data if isinstance(data, Mapping) else None,
        callbacks=callbacks,
        profile_steps=range(profile[0], profile[1] + 1) if profile else range(0),
    )
    runs = {
        directory: replace(overrides, loss=import_object(loaded.loss))
        if REFERENCE.fullmatch(loaded.loss)
        else overrides
        for directory, loaded in configs.items()
    }
    for directory, loaded in configs.items():
        check_run(loaded, directory, runs[directory])

    data_directory = None if isinstance(data, Mapping) else expand_path(data)
    shared_directory = None if root in configs else root
    models = {}
    for directory, loaded in configs.items():
        if shared_directory:
            print(escape_unprintable(f"{directory}:"), file=sys.stderr)
        parallel = DataParallel.from_settings(loaded.train)
        dataset_spec = registry.get_task(loaded.task).get_dataset_spec(loaded)
        with open_run_directory(directory, loaded, data_directory, dataset_spec, shared_directory) as run:
            models[directory] = run_stages(registry.get_task(loaded.task), run, parallel, runs[directory])
    return models if shared_directory else models[root]


def _load_run_config(
    source: ConfigSource, settings: Sequence[str], sweep_settings: Sequence[str], model: Any, steps: int | None
) -> Config:
    """Return the config with `settings`, then `sweep_settings`, and `steps` in every stage."""
    swept_keys = [setting.partition("=")[0] for setting in sweep_settings]
    replaced_keys = {"model"} if model is not None else set()
    replaced_keys |= {"train.steps"} if steps is not None else set()
    replaced_keys |= {"loss"} if f"loss={OBJECT}" in settings else set()
    replaced_keys |= _OPTIMIZER_KEYS if f"train.optimizer={OBJECT}" in settings else set()
    for key in swept_keys:
        if key in replaced_keys or key.partition(".")[0] in replaced_keys:
            raise InputError(f"sweep cannot vary {key}, which another argument replaces")
    config = load_config(source, [*settings, *sweep_settings], model=model)
    if steps is None:
        return config
    stage_steps = [f"stages.{index}.steps={steps}" for index, stage in enumerate(config.get_stages()) if stage.steps]
    return load_config(config, [f"train.steps={steps}", *stage_steps])
