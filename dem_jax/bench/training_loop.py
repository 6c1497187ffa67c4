"""Times the whole training loop, with its sampling, logging and checkpoints, beside its bare step."""

import dataclasses
import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dem_jax._internal.imports import import_object
from dem_jax.bench import jax_runner, load
from dem_jax.bench.cost import compute_step_cost
from dem_jax.bench.results import REFERENCE_RUNNER, Measurement, Results, create_rows
from dem_jax.bench.rounds import RoundLog, RoundTimer, create_round
from dem_jax.bench.worker import RunnerReport
from dem_jax.config import Config
from dem_jax.config.values import REFERENCE
from dem_jax.data.loader import Batch, replicate_tree
from dem_jax.tasks import registry
from dem_jax.training import stages
from dem_jax.training.loop import Job, run_training_loop
from dem_jax.training.run_directory import open_run_directory
from dem_jax.training.sharding import DataParallel
from dem_jax.training.state import TrainState
from dem_jax.training.step import compile_steps

LOOP_RUNNER = "jax-loop"
_MAX_STEP_COUNT = 10**7  # never reached, because the callback ends the loop
_MAX_DEFAULT_ROUND_SECONDS = 5
# The first interval compiles, and the second includes the one-time cost of the first checkpoint.
_WARM_UP_INTERVAL_COUNT = 2


class _TimingFinished(Exception):
    """Raised by the callback to end the training loop."""


def _time_bare_step(job: Job, state: TrainState, batches: Batch, log: RoundLog) -> None:
    """Fill `log` with rounds of the compiled step on `batches`, which are already on the devices."""
    run_steps = compile_steps(job.step_function, job.settings, job.parallel)
    steps_per_call = len(batches["valid"])
    device_state = replicate_tree(jax.tree.map(lambda leaf: leaf.copy(), state), job.parallel.mesh)

    def run_calls(call_count: int) -> None:
        nonlocal device_state
        for _ in range(call_count):
            device_state, _ = run_steps(device_state, batches, np.int32(steps_per_call))
        jax.block_until_ready(device_state)

    run_calls(1)  # compiles
    timer = RoundTimer(run_calls, steps_per_call, jax_runner.get_thread_count(), job.parallel.is_cpu)
    timer.warm_up()
    while not log.is_finished:
        log.rounds.append(timer.time_round())


def _choose_round_step_count(job: Job, step_seconds: float, steps_per_call: int) -> int:
    """Return the config's checkpoint interval, or a shorter one if that would take long."""
    call_count = math.ceil(_MAX_DEFAULT_ROUND_SECONDS / (step_seconds * steps_per_call))
    step_count = call_count * steps_per_call
    if step_count > job.settings.log_every:
        step_count -= step_count % job.settings.log_every
    return min(step_count, job.settings.checkpoint_every)


def _time_loop(job: Job, state: TrainState, save_model: Callable[..., object], step_count: int, log: RoundLog) -> None:
    """Fill `log` with the wall-clock time of each interval of `step_count` steps and one checkpoint."""
    snapshots: list[load.CpuSnapshot] = []

    def record_round(step: int, metrics: dict[str, float]) -> None:
        if "samples_per_second" not in metrics or step % step_count:
            return
        snapshots.append(load.take_cpu_snapshot())
        if len(snapshots) > _WARM_UP_INTERVAL_COUNT:
            start, end = snapshots[-2:]
            log.rounds.append(create_round(start, end, step_count, jax_runner.get_thread_count(), job.parallel.is_cpu))
        if log.is_finished:
            raise _TimingFinished

    log_every = step_count if step_count % job.settings.log_every else job.settings.log_every
    intervals = {"checkpoint_every": step_count, "log_every": log_every, "validate_every": _MAX_STEP_COUNT}
    timed_job = dataclasses.replace(job, settings=job.settings.model_copy(update=intervals), callbacks=[record_round])
    try:
        run_training_loop(timed_job, state, save_model)
    except _TimingFinished:
        return


def time_training_loop(
    case: str, config: Config, data_directory: Path, step_count: int | None, round_count: int | None, allow_tf32: bool
) -> Results:
    """Time the last stage of `config` in this process, from random weights, in a temporary run directory.

    Args:
        case: The label of the rows.
        step_count: The steps in each round of the loop, which also writes one checkpoint. None chooses a number.

    Returns:
        The rows "jax", for the bare step, and "jax-loop".
    """
    task = registry.get_task(config.task)
    stage = config.get_stages()[-1].model_copy(update={"steps": None})
    train_settings = config.train.model_copy(update={"steps": _MAX_STEP_COUNT, "validation_batches": 1})
    config = config.model_copy(update={"train": train_settings})
    overrides = stages.Overrides(loss=import_object(config.loss) if REFERENCE.fullmatch(config.loss) else None)
    step_log = RoundLog(round_count)
    loop_log = RoundLog(round_count)
    with (
        tempfile.TemporaryDirectory(prefix="dem-jax-bench-") as run_directory,
        jax.default_matmul_precision(jax_runner.get_matmul_precision(allow_tf32)),
    ):
        stages.check_run(config, Path(run_directory), overrides)
        parallel = DataParallel.from_settings(config.train)
        variables = {role: config.get_network(role).init(0, config.data.crop) for role in config.get_channel_counts()}
        with open_run_directory(Path(run_directory), config, data_directory, task.get_dataset_spec(config)) as run:

            def save_model(weights: Any, checkpoint_directory: Path | None) -> None:
                run.save_model(variables | {stage.trains: weights}, checkpoint_directory)

            job, state = stages.create_job(task, run, stage, parallel, variables, overrides)
            batches = job.batch_source.load_batches(1)
            steps_per_call = len(batches["valid"])
            _time_bare_step(job, state, batches, step_log)
            step_seconds = statistics.median(step_log.step_seconds)
            step_count = step_count or _choose_round_step_count(job, step_seconds, steps_per_call)
            _time_loop(job, state, save_model, step_count, loop_log)

    batch = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in batches.items()}
    network = config.get_network(stage.trains, **config.train.dtype_override)  # with no `axis_name`
    cost = compute_step_cost(network, variables[stage.trains], batch, state.objective.loss, state.frozen)
    versions = jax_runner.get_versions()
    precision_flags = jax_runner.get_precision_flags(allow_tf32)
    report = RunnerReport(jax_runner.get_thread_count(), steps_per_call, precision_flags, versions)
    measurements = {REFERENCE_RUNNER: Measurement(step_log, report), LOOP_RUNNER: Measurement(loop_log, report)}
    labels = {"case": case, "dtype": config.train.dtype, "input": "×".join(map(str, batch["input"].shape[:3]))}
    return Results(create_rows(labels, measurements, cost, config.train.batch, parallel.is_cpu), versions, [])
