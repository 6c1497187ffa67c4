"""The runners `jax`, which uses the commands' code, and `jax-plain`, which uses XLA's stock kernels."""

import abc
import contextlib
import importlib.metadata
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dem_jax import ops
from dem_jax.bench.load import list_allowed_cpus
from dem_jax.bench.workload import LEARNING_RATE, BenchmarkRunner, Workload
from dem_jax.compilation import use_compilation_cache
from dem_jax.config import TrainingConfig
from dem_jax.data.loader import replicate_tree
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.training.objective import Objective
from dem_jax.training.sharding import DataParallel
from dem_jax.training.state import init_train_state
from dem_jax.training.step import choose_microbatch_count, choose_steps_per_call, compile_steps, train_step


def get_matmul_precision(allow_tf32: bool) -> str:
    """Return the value for `jax.default_matmul_precision`. On a GPU, "default" is TF32."""
    return "default" if allow_tf32 else "float32"


def get_precision_flags(allow_tf32: bool) -> dict[str, Any]:
    """Return the settings that determine the precision of JAX's products."""
    return {"jax_default_matmul_precision": get_matmul_precision(allow_tf32)}


def get_thread_count() -> int:
    """Return the size of XLA:CPU's thread pool. JAX has no API for it, so this reads what XLA reads."""
    if re.search(r"xla_cpu_multi_thread_eigen=(false|0)", os.environ.get("XLA_FLAGS", ""), re.IGNORECASE):
        return 1
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or len(list_allowed_cpus()))


def get_versions() -> dict[str, str]:
    """Return the versions of JAX, Flax and the accelerator's platform."""
    versions = {package: importlib.metadata.version(package) for package in ("jax", "jaxlib", "flax")}
    device = jax.devices()[0]
    if device.platform != "cpu":
        versions["jax platform"] = " ".join(device.client.platform_version.split())
    return versions


class _JaxRunner(abc.ABC):
    """The part of a `BenchmarkRunner` that training and inference share. Subclasses define the step."""

    steps_per_call = 1
    get_thread_count = staticmethod(get_thread_count)
    get_versions = staticmethod(get_versions)

    def __init__(self, workload: Workload, is_plain: bool) -> None:
        module, self._variables = workload.network
        if is_plain and vars(module).get("unroll") is False:
            # XLA:CPU's stock gradients are very slow inside a loop, which would make the baseline unfair.
            module = module.clone(unroll=True)
        self._network = NetworkAdapter(module, workload.batch["input"].shape[-1])
        self._workload = workload
        self._is_plain = is_plain
        self._precision = get_matmul_precision(workload.allow_tf32)
        self.device = jax.devices()[0].device_kind

    @abc.abstractmethod
    def _lower_step(self) -> Any:
        """Put the arguments on the device, and return the `jax.stages.Lowered` step."""

    @abc.abstractmethod
    def run_calls(self, call_count: int) -> None:
        """Dispatch the compiled step `call_count` times."""

    def compile_step(self) -> None:
        kernels = ops.use_kernels("stock") if self._is_plain else contextlib.nullcontext()
        with jax.default_matmul_precision(self._precision), kernels:
            self._compiled_step = self._lower_step().compile()

    def write_trace(self, output_directory: Path) -> None:
        with jax.profiler.trace(output_directory, create_perfetto_trace=True):
            self.run_calls(1)

    def create_matmul(self, size: int) -> Callable[[], object]:
        matrix = jnp.ones((size, size), self._workload.dtype)
        return lambda: jnp.dot(matrix, matrix, precision=self._precision).block_until_ready()

    def get_peak_device_bytes(self) -> float | None:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def get_precision_flags(self) -> dict[str, Any]:
        return get_precision_flags(self._workload.allow_tf32)


class _TrainingRunner(_JaxRunner):
    """Runs the trainer's compiled function, which on an accelerator scans over several steps."""

    def _lower_step(self) -> Any:
        workload = self._workload
        assert workload.loss
        batch_size, height, width, _ = workload.batch["input"].shape
        settings = TrainingConfig(batch=batch_size, microbatches=1 if self._is_plain else None)
        parallel = DataParallel.from_settings(settings, jax.devices()[:1])  # PyTorch also runs on one device
        self.steps_per_call = choose_steps_per_call(settings, parallel)
        microbatch_count = choose_microbatch_count(settings, self._network, (height, width), parallel)
        objective = Objective(self._network, workload.loss)
        optimizer = optax.adam(LEARNING_RATE)
        state = init_train_state(objective, self._variables, optimizer, microbatch_count=microbatch_count)
        batches = {name: np.stack([x] * self.steps_per_call) for name, x in workload.batch.items()}
        self._state = replicate_tree(state, parallel.mesh)
        self._arguments = replicate_tree((batches, np.int32(self.steps_per_call)), parallel.mesh)
        return compile_steps(train_step, settings, parallel).lower(self._state, *self._arguments)

    def run_calls(self, call_count: int) -> None:
        for _ in range(call_count):
            self._state, self._metrics = self._compiled_step(self._state, *self._arguments)
        jax.block_until_ready((self._state, self._metrics))

    def run_first_step(self) -> np.ndarray:
        self.run_calls(1)
        metrics = jax.device_get(self._metrics)
        return np.array([metrics["loss"][0], metrics["gradient_norm"][0]])


class _InferenceRunner(_JaxRunner):
    """Each call takes the previous output, so that calls run in order and the last one's result implies them all."""

    def _lower_step(self) -> Any:
        def predict_last_step(variables: Any, image: jax.Array, previous_output: jax.Array) -> jax.Array:
            outputs = self._network.apply(variables, image)
            return (outputs[-1] if outputs.ndim == 5 else outputs).astype(np.float32)

        image = self._workload.batch["input"]
        sample_shape = self._network.infer_shapes(image.shape[1:3])[0].shape[-3:]
        self._arguments = jax.device_put((self._variables, image))
        self._output = jnp.zeros((len(image), *sample_shape), np.float32)
        return jax.jit(predict_last_step, donate_argnums=2, keep_unused=True).lower(*self._arguments, self._output)

    def run_calls(self, call_count: int) -> None:
        for _ in range(call_count):
            self._output = self._compiled_step(*self._arguments, self._output)
        self._output.block_until_ready()

    def run_first_step(self) -> np.ndarray:
        self.run_calls(1)
        return np.array(self._output).ravel()


def create_runner(workload: Workload, name: str) -> BenchmarkRunner:
    """Return the runner `name`, which is "jax" or "jax-plain", on the first device."""
    use_compilation_cache()
    is_plain = name == "jax-plain"
    return _TrainingRunner(workload, is_plain) if workload.loss else _InferenceRunner(workload, is_plain)
