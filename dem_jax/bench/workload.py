"""The data that passes between the harness and a runner. This module imports neither JAX nor PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

LEARNING_RATE = 1e-4
RUNNERS = ("jax", "jax-plain", "torch-eager", "torch-tuned", "torch-graph", "torch-compile", "torch-autotune")
# These can compile only by running a step, so they need a step's memory while they compile.
TORCH_COMPILE_RUNNERS = ("torch-compile", "torch-autotune")


def get_framework(runner_name: str) -> str:
    """Return "jax" or "torch", which is the prefix of `runner_name`."""
    return runner_name.partition("-")[0]


@dataclass(frozen=True)
class Workload:
    """A benchmark case, expressed in one framework.

    Attributes:
        network: A Flax module with its variables, or a PyTorch module that holds its weights.
        loss: `loss(outputs, batch)` to time a training step, or None to time inference.
        dtype: The compute dtype, "float32" or "bfloat16".
        allow_tf32: Whether a GPU may use TF32.
        batch: NHWC arrays.
    """

    network: Any
    loss: Callable[..., Any] | None
    dtype: str
    allow_tf32: bool
    batch: dict[str, np.ndarray]


class BenchmarkRunner(Protocol):
    """A workload that is set up in one framework. `compile_step` and `run_first_step` come first, in that order.

    Attributes:
        device: "cpu", or the accelerator's name.
        steps_per_call: The number of steps that one call of `run_calls` dispatches for each unit of `call_count`.
    """

    device: str
    steps_per_call: int

    def compile_step(self) -> None:
        """Compile, and hold little device memory afterwards. Other runners may use the device meanwhile."""

    def run_first_step(self) -> np.ndarray:
        """Return the first step's flattened output, or its loss and gradient norm."""

    def run_calls(self, call_count: int) -> None:
        """Dispatch `call_count` calls, and then block once, until the device has finished them all."""

    def write_trace(self, output_directory: Path) -> None:
        """Profile one call, and write the trace into `output_directory`."""

    def create_matmul(self, size: int) -> Callable[[], object]:
        """Return a blocking function that multiplies two matrices of shape [size, size]."""

    def get_peak_device_bytes(self) -> float | None:
        """Return the accelerator's peak memory, or None on a CPU."""

    def get_thread_count(self) -> int:
        """Return the size of the framework's intra-op thread pool."""

    def get_precision_flags(self) -> dict[str, Any]:
        """Return the framework's precision settings, under its own names."""

    def get_versions(self) -> dict[str, str]:
        """Return the version of each library."""
