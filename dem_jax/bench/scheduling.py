"""Decides which runners may be alive, compiling or warmed up at the same time, so that they fit in memory."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import psutil

from dem_jax.bench.cost import StepCost
from dem_jax.bench.workload import TORCH_COMPILE_RUNNERS, Workload

_HOST_MEMORY_FRACTION = 0.75
_PROCESS_HOST_BYTES = 2e9  # the libraries and the compiler
_PROCESS_DEVICE_BYTES = 0.6e9  # a CUDA context, the weights and the batch


@dataclass(frozen=True)
class Experiment:
    """One case at one dtype and input shape.

    Attributes:
        workloads: By framework.
        is_comparable: Whether the runners must give the same result, which they do not with dropout.
    """

    case: str
    runners: Sequence[str]
    workloads: Mapping[str, Workload]
    is_comparable: bool
    cost: StepCost

    @property
    def labels(self) -> dict[str, str]:
        """The "case", "dtype" and "input" of this experiment's rows."""
        workload = self.workloads["jax"]
        shape = "×".join(map(str, workload.batch["input"].shape[:3]))
        return {"case": self.case, "dtype": workload.dtype, "input": shape}


class MemoryBudget(NamedTuple):
    """The bytes that all the runners together may use. `device_bytes` is None on a CPU."""

    host_bytes: float
    device_bytes: float | None

    def get_step_bytes(self, process_count: int) -> float:
        """Return the memory that remains for running steps while `process_count` runners are alive."""
        if self.device_bytes is None:
            return self.host_bytes - process_count * _PROCESS_HOST_BYTES
        return self.device_bytes - process_count * _PROCESS_DEVICE_BYTES


class CompileTask(NamedTuple):
    """`submit()` starts the compilation of the runner `name`, whose step needs `step_bytes` of memory."""

    name: str
    step_bytes: float
    submit: Callable[[], concurrent.futures.Future[Any]]

    @property
    def memory_bytes(self) -> float:
        return self.step_bytes if self.name in TORCH_COMPILE_RUNNERS else 0


def get_memory_budget() -> MemoryBudget:
    """Return the budget from the host's available memory and the first device's limit."""
    device = jax.devices()[0]
    device_bytes = None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 0)
    return MemoryBudget(_HOST_MEMORY_FRACTION * psutil.virtual_memory().available, device_bytes)


def count_processes(experiments: Sequence[Experiment]) -> int:
    """Return the number of worker processes that `experiments` need."""
    return sum(len(experiment.runners) for experiment in experiments)


def group_experiments(experiments: Iterable[Experiment], budget: MemoryBudget) -> Iterator[list[Experiment]]:
    """Yield runs of consecutive experiments whose runners are all compiled before any is timed.

    On a CPU each is alone, because idle runners keep their memory where the steps need it.
    """
    group: list[Experiment] = []
    for experiment in experiments:
        process_count = count_processes([*group, experiment])
        step_bytes = max(member.cost.memory_bytes for member in [*group, experiment])
        fits_host = process_count * _PROCESS_HOST_BYTES <= budget.host_bytes
        fits_device = step_bytes <= budget.get_step_bytes(process_count)
        if group and (budget.device_bytes is None or not fits_host or not fits_device):
            yield group
            group = []
        group.append(experiment)
    if group:
        yield group


def group_runners(experiment: Experiment, budget: MemoryBudget, process_count: int) -> list[list[str]]:
    """Return the groups of runners whose rounds are interleaved, while `process_count` runners are alive.

    XLA's allocator and a CUDA graph keep their device memory until the process exits. If an accelerator cannot hold
    every runner's step, each runner is a group. On a CPU, a large runner releases its pages after each round.
    """
    total_bytes = len(experiment.runners) * experiment.cost.memory_bytes
    if budget.device_bytes is None or total_bytes <= budget.get_step_bytes(process_count):
        return [list(experiment.runners)]
    return [[name] for name in experiment.runners]


def run_compile_tasks(tasks: Sequence[CompileTask], job_count: int, available_bytes: float) -> None:
    """Run all `tasks`, at most `job_count` at a time and within `available_bytes`. One that exceeds it runs alone."""
    # The slowest tasks start first.
    pending = sorted(tasks, key=lambda task: (task.name == "torch-autotune", task.memory_bytes), reverse=True)
    running_bytes: dict[concurrent.futures.Future[Any], float] = {}
    while pending or running_bytes:
        for task in list(pending):
            fits_memory = sum(running_bytes.values()) + task.memory_bytes <= available_bytes
            if not running_bytes or (fits_memory and len(running_bytes) < job_count):
                running_bytes[task.submit()] = task.memory_bytes
                pending.remove(task)
        finished, _ = concurrent.futures.wait(running_bytes, return_when=concurrent.futures.FIRST_COMPLETED)
        for future in finished:
            del running_bytes[future]
