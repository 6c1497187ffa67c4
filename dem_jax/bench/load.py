"""Measures how much CPU time other processes and the hypervisor take while this process is being timed."""

import os
import time
from typing import NamedTuple

import loky
import psutil

# One preempted thread stalls all the others at OpenMP's next barrier, so the limit stops growing at half a core.
_MAX_LOST_CORE_FRACTION = 0.08
_MAX_LOST_CORES = 0.5
_MAX_STEAL_FRACTION = 0.1
# The cores that dispatch work to an accelerator: the main thread, and the runtime's or autograd's.
ACCELERATOR_HOST_CORE_COUNT = 2
_BUSY_FIELDS = ("user", "nice", "system", "irq", "softirq")


class CpuSnapshot(NamedTuple):
    """Cumulative times in seconds. `busy` and `steal` are summed over the CPUs that this process may use."""

    wall: float
    process: float
    busy: float
    steal: float


class CpuLoad(NamedTuple):
    """The mean number of cores that this process, other processes and the hypervisor used during an interval."""

    own_cores: float
    other_cores: float
    steal_cores: float


def list_allowed_cpus() -> list[int]:
    """Return the indices of the logical CPUs in this process's affinity mask."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def get_default_thread_count() -> int:
    """Return the number of physical cores, as PyTorch's default is, limited by the affinity mask and the cgroup."""
    return loky.cpu_count(only_physical_cores=True)


def count_spare_cores(required_core_count: int) -> float:
    """Return the number of allowed physical cores that remain for other processes."""
    logical_count = psutil.cpu_count() or 1
    physical_count = psutil.cpu_count(logical=False) or logical_count
    return max(0.0, len(list_allowed_cpus()) * physical_count / logical_count - required_core_count)


def take_cpu_snapshot() -> CpuSnapshot:
    """Return the current CPU times."""
    all_times = psutil.cpu_times(percpu=True)
    allowed_cpus = list_allowed_cpus()
    # A container's /proc/stat may list only its own CPUs, renumbered from 0.
    allowed_times = all_times if allowed_cpus[-1] >= len(all_times) else [all_times[index] for index in allowed_cpus]
    busy = sum(getattr(times, field, 0) for times in allowed_times for field in _BUSY_FIELDS)
    steal = sum(getattr(times, "steal", 0) for times in allowed_times)
    return CpuSnapshot(time.perf_counter(), time.process_time(), busy, steal)


def compute_cpu_load(start: CpuSnapshot, end: CpuSnapshot) -> CpuLoad:
    """Return the load between two snapshots."""
    seconds = end.wall - start.wall
    own_cores = (end.process - start.process) / seconds
    busy_cores = (end.busy - start.busy) / seconds
    return CpuLoad(own_cores, max(0.0, busy_cores - own_cores), (end.steal - start.steal) / seconds)


def is_contended(load: CpuLoad, required_core_count: int, spare_core_count: float) -> bool:
    """Return whether other processes or the hypervisor took enough of the required cores to distort a timing."""
    lost_cores = load.other_cores - spare_core_count
    steal_fraction = load.steal_cores / max(sum(load), required_core_count)
    max_lost_cores = min(_MAX_LOST_CORE_FRACTION * required_core_count, _MAX_LOST_CORES)
    return lost_cores > max_lost_cores or steal_fraction > _MAX_STEAL_FRACTION
