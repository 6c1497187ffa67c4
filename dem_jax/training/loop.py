"""The training loop: steps, validation, the best weights, checkpoints and interruption."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dem_jax._internal import progress, signals
from dem_jax.config import TrainingConfig
from dem_jax.data.loader import BatchSource, Transform, replicate_tree
from dem_jax.errors import ConfigError, Interrupted, TrainingError
from dem_jax.models.adapter import Variables, get_cpu_device
from dem_jax.training import distributed, fingerprints
from dem_jax.training.checkpoints import BestWeights, CheckpointManager, open_checkpoints
from dem_jax.training.metrics_writer import Callback, MetricsWriter, open_metrics_writer
from dem_jax.training.optimizers import get_evaluation_params, get_injected_learning_rate
from dem_jax.training.sharding import DataParallel
from dem_jax.training.spec import TrainingSpec
from dem_jax.training.state import TrainState
from dem_jax.training.step import TrainStep, compile_steps, train_step
from dem_jax.training.validation import Validator

_log = logging.getLogger("dem_jax")


@dataclass(frozen=True)
class Job:
    """One stage of a run, with all its parts chosen.

    Attributes:
        schedule: The learning rate to log, or None for an optimizer that the user passed.
        user_parts: Which of "loss" and "optimizer" are the user's code, and so are compared on resuming.
        profile_steps: The steps to trace with JAX's profiler.
    """

    name: str
    directory: Path
    settings: TrainingConfig
    parallel: DataParallel
    spec: TrainingSpec
    batch_source: BatchSource
    step_function: TrainStep = train_step
    transform: Transform | None = None
    schedule: optax.Schedule | None = None
    user_parts: Collection[str] = ()
    callbacks: Sequence[Callback] = ()
    profile_steps: range = range(0)


class _PendingCall(NamedTuple):
    steps: range
    metrics: dict[str, Any]
    input_seconds: float


class _StepRunner:
    """Dispatches calls of the compiled steps, and logs each call's metrics while the next one runs."""

    def __init__(self, job: Job, run_steps: Any, state: TrainState, writer: MetricsWriter) -> None:
        self._job = job
        self._run_steps = run_steps
        self._writer = writer
        self._pending_call: _PendingCall | None = None
        self._start_time = time.perf_counter()
        self._injected_learning_rate: float | None = None
        self._has_injected_learning_rate = not job.schedule and get_injected_learning_rate(state.opt_state) is not None
        self.state = state

    def _get_learning_rate(self, step: int) -> float | None:
        if not self._job.schedule:
            return self._injected_learning_rate
        with jax.default_device(get_cpu_device()):  # an accelerator would first finish the queued steps
            return float(self._job.schedule(step - 1))

    def dispatch_steps(self, first_step: int, max_count: int) -> int:
        """Dispatch at most `max_count` steps from `first_step`, and return their number."""
        is_cpu = self._job.parallel.is_cpu
        previous_call = self._pending_call
        load_start_time = time.perf_counter()
        if not previous_call:
            self._start_time = load_start_time
        batches = self._job.batch_source.load_batches(first_step)
        if is_cpu:
            jax.block_until_ready(batches)
        # Loading is a wait only if the devices ran out of work.
        is_idle = not previous_call or previous_call.metrics["loss"].is_ready()
        input_seconds = time.perf_counter() - load_start_time if is_idle else 0
        count = min(max_count, len(batches["valid"]))
        self.state, metrics = self._run_steps(self.state, batches, np.int32(count))
        self.flush_metrics()
        self._pending_call = _PendingCall(range(first_step, first_step + count), metrics, input_seconds)
        if self._has_injected_learning_rate:
            self._injected_learning_rate = get_injected_learning_rate(self.state.opt_state)
        if is_cpu:  # a queue gains a CPU nothing, and delays Ctrl-C
            self.flush_metrics()
        return count

    def flush_metrics(self) -> None:
        """Wait for the pending call, and log it."""
        if not self._pending_call:
            return
        steps, metrics, input_seconds = self._pending_call
        self._pending_call = None
        host_metrics = jax.device_get(metrics)
        end_time = time.perf_counter()
        seconds = max(end_time - self._start_time, input_seconds)
        self._start_time = end_time
        self._writer.add_steps(steps, host_metrics, seconds, input_seconds, self._get_learning_rate)


def _get_evaluation_variables(state: TrainState) -> Variables:
    params = get_evaluation_params(state.opt_state, state.params) if state.ema_params is None else state.ema_params
    return {"params": params, **state.collections}


def _get_monitored_score(job: Job, metrics: dict[str, float], step: int) -> float:
    """Return a score that is lower for better weights, rounded as a checkpoint stores it."""
    monitor = job.settings.monitor
    if monitor == "last":
        return -math.inf if step else 0
    if monitor not in metrics:
        raise ConfigError(f"train.monitor must be last or one of {', '.join(metrics)}; got {monitor!r}")
    score = -metrics[monitor] if monitor in job.spec.maximized_metrics else metrics[monitor]
    return float(np.float32(score)) if math.isfinite(score) else math.inf


def _compute_fingerprints(job: Job, state: TrainState, run_steps: Any) -> fingerprints.Fingerprints:
    """Run each of the user's functions on a fixed input, which also raises their errors before a long compilation."""
    values: dict[str, Any] = {}
    if not (job.user_parts or job.transform or job.step_function is not train_step):
        return fingerprints.create_record(values, job.settings.steps)
    call_shapes = job.batch_source.get_batch_shapes()
    shapes = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in call_shapes.items()}
    if job.transform:
        sample_shapes = job.batch_source.get_batch_shapes("val")
        values["transform"] = fingerprints.fingerprint_transform(
            job.transform, {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in sample_shapes.items()}
        )
    if "loss" in job.user_parts:
        values["loss"] = fingerprints.fingerprint_loss(state, shapes)
    if "optimizer" in job.user_parts:
        values["optimizer"] = fingerprints.fingerprint_optimizer(state)
    if job.step_function is not train_step:
        values["train_step"] = fingerprints.fingerprint_step(run_steps, state, call_shapes, job.parallel.mesh)
    return fingerprints.create_record(values, job.settings.steps)


def _count_steps_until_stop(job: Job, step: int) -> int:
    """Return the number of steps from `step` to the next at which the host must act."""
    settings = job.settings
    intervals = (settings.validate_every, settings.checkpoint_every, job.batch_source.refresh_interval)
    stops = [settings.steps, job.profile_steps.start - 1, job.profile_steps.stop - 1]
    return min([interval - step % interval for interval in intervals] + [stop - step for stop in stops if stop > step])


def run_training_loop(job: Job, state: TrainState, save_model: Callable[[Variables, Path | None], object]) -> Variables:
    """Train from `state`, or resume from the checkpoint in `job.directory`, and return the best weights.

    The initial weights are a candidate too.

    Args:
        state: The state at step 0, on the host.
        save_model: Called after each checkpoint: with its weights and its directory, and with the best and None.
    """
    settings = job.settings
    mesh = job.parallel.mesh
    run_steps = compile_steps(job.step_function, settings, job.parallel)
    current_fingerprints = _compute_fingerprints(job, state, run_steps)
    best = BestWeights(math.inf, {"params": state.params, **state.collections}, 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(job.batch_source))
        checkpoints = stack.enter_context(open_checkpoints(job.directory))
        step = checkpoints.start_step
        if step:
            fingerprints.check_fingerprints(checkpoints.read_fingerprints(), current_fingerprints, job.directory)
            state, best = checkpoints.restore_latest(state, best)
        if step >= settings.steps:
            return best.variables
        validator = Validator(state.objective, job.spec, job.parallel, job.batch_source.load_validation_batches())
        writer = stack.enter_context(open_metrics_writer(job.directory, job.name, step, settings, job.callbacks))
        runner = _StepRunner(job, run_steps, replicate_tree(state, mesh), writer)
        del state  # the host's copy
        advance = stack.enter_context(progress.show_progress(job.name, settings.steps, step))
        received_signals = stack.enter_context(signals.capture_signals())
        profiler = stack.enter_context(contextlib.ExitStack())

        def update_best_weights(best: BestWeights, step: int) -> BestWeights:
            variables = _get_evaluation_variables(runner.state)
            metrics, example = validator.compute_metrics(variables | runner.state.frozen, step)
            score = _get_monitored_score(job, metrics, step)
            writer.add_validation(step, metrics, example)
            is_better = score < best.score or score == -math.inf
            return BestWeights(score, jax.device_get(variables), step) if is_better else best

        if not step:
            best = update_best_weights(best, 0)
        elif math.isnan(best.score):
            metrics, _ = validator.compute_metrics(replicate_tree(best.variables, mesh) | runner.state.frozen, step)
            best = best._replace(score=_get_monitored_score(job, metrics, step))

        while step < settings.steps:
            if step + 1 == job.profile_steps.start and job.profile_steps:
                runner.flush_metrics()
                profiler.enter_context(jax.profiler.trace(job.directory / "tensorboard"))
            count = runner.dispatch_steps(step + 1, _count_steps_until_stop(job, step))
            step += count
            is_last = step == settings.steps
            validates = is_last or step % settings.validate_every == 0
            saves = is_last or step % settings.checkpoint_every == 0
            if validates or saves or step + 1 == job.profile_steps.stop:
                runner.flush_metrics()
            if step + 1 >= job.profile_steps.stop:
                profiler.close()
            checkpoints.check_last_save()
            if validates:
                best = update_best_weights(best, step)
            is_synchronized = validates or saves or step % settings.log_every < count
            stop_requests = [*received_signals, *[distributed.CALLBACK_FAILURE] * bool(writer.callback_error)]
            stop_signal = distributed.get_stop_signal(stop_requests, is_synchronized)
            if saves or stop_signal:
                runner.flush_metrics()
                _save_checkpoint(checkpoints, step, runner.state, best, current_fingerprints, save_model)
            if stop_signal:
                checkpoints.wait_until_saved()
                raise writer.callback_error or Interrupted(
                    f"stopped at step {step}; run the same command to resume", stop_signal
                )
            advance(writer.progress_note, count)
        checkpoints.wait_until_saved()
        stop_signal = distributed.get_stop_signal(received_signals, True)
        if stop_signal:  # later stages must not start
            raise Interrupted("stopped; run the same command to resume", stop_signal)
    if best.score == math.inf:
        raise TrainingError(f"{settings.monitor} was never finite. Check the network and the loss")
    if best.step == 0:
        _log.warning(
            f"{job.name}: no step improved on the starting weights, so the model keeps those. "
            "Try a lower train.learning_rate, or more steps"
        )
    return best.variables


def _save_checkpoint(
    checkpoints: CheckpointManager,
    step: int,
    state: TrainState,
    best: BestWeights,
    current_fingerprints: fingerprints.Fingerprints,
    save_model: Callable[[Variables, Path | None], object],
) -> None:
    variables = jax.tree.map(np.array, _get_evaluation_variables(state))

    def save_models(checkpoint_directory: Path) -> None:
        save_model(variables, checkpoint_directory)
        if best.score != math.inf:
            save_model(best.variables, None)

    checkpoints.save_async(step, state, best, current_fingerprints, save_models)
