"""Runs one benchmark runner in a separate process."""

import importlib
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import loky
import numpy as np
import psutil

from dem_jax._internal import allocator
from dem_jax.bench.load import take_cpu_snapshot
from dem_jax.bench.rounds import Round, RoundTimer, create_round
from dem_jax.bench.workload import TORCH_COMPILE_RUNNERS, BenchmarkRunner, Workload, get_framework
from dem_jax.errors import DemJaxError

# A worker that uses more than this fraction of the machine's memory releases its freed pages between rounds.
_MAX_RETAINED_MEMORY_FRACTION = 0.1
_MATMUL_SECONDS = 0.5
_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ENVIRONMENT = {
    _PREALLOCATE_VARIABLE: "false",  # the runners share a GPU
    "MKL_DYNAMIC": "FALSE",  # otherwise MKL limits PyTorch's threads to the physical cores
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # otherwise loky treats a network's memory as a leak, and restarts the process
}
# XLA:CPU reads the first, and PyTorch the others.
_THREAD_COUNT_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_INDUCTOR_COMPILE_THREADS = 4  # by default, every runner would start a process for each core


class RunnerError(DemJaxError):
    """One runner failed, for example because it ran out of memory."""


class FirstStep(NamedTuple):
    """What a runner reports before it is timed.

    Attributes:
        result: The flattened output, or the loss and the gradient norm.
        device: "cpu", or the accelerator's name.
    """

    result: np.ndarray
    device: str


class RunnerReport(NamedTuple):
    """What a runner reports after it has been timed.

    Attributes:
        setup_seconds: The duration of compilation, graph capture and the first call. None if it was not measured.
        peak_bytes: The peak memory of the accelerator, or on a CPU of the process. None if it was not measured.
    """

    thread_count: int
    steps_per_call: int
    precision_flags: dict[str, Any]
    versions: dict[str, str]
    setup_seconds: float | None = None
    peak_bytes: float | None = None


def disable_gpu_preallocation() -> None:
    """Leave the GPU's memory to the workers. This has no effect once JAX has initialized its backend."""
    os.environ.setdefault(_PREALLOCATE_VARIABLE, "false")


def _get_peak_resident_bytes() -> float:
    """Return this process's peak resident set size. On Linux, `getrusage` would include the parent's."""
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Worker:
    """The state of a worker process. `WorkerProcess` calls its public methods remotely, in the order of definition."""

    _runner: BenchmarkRunner
    _timer: RoundTimer
    _setup_seconds = 0.0
    _is_warm = False

    def _release_memory(self) -> bool:
        """Release freed pages for the other runners if this process is large, and return whether it did."""
        is_large = psutil.Process().memory_percent() >= 100 * _MAX_RETAINED_MEMORY_FRACTION
        if is_large:
            allocator.release_freed_memory()
        return is_large

    def compile_runner(self, name: str, workload: Workload) -> None:
        """Create the runner `name`, and compile its step."""
        module = importlib.import_module(f"dem_jax.bench.{get_framework(name)}_runner")
        self._runner = module.create_runner(workload, name)
        start_time = time.perf_counter()
        self._runner.compile_step()
        self._setup_seconds = time.perf_counter() - start_time
        allocator.release_freed_memory()

    def run_first_step(self) -> FirstStep:
        """Run the first step, and capture a CUDA graph if the runner uses one."""
        runner = self._runner
        start_time = time.perf_counter()
        result = runner.run_first_step()
        self._setup_seconds += time.perf_counter() - start_time
        is_cpu = runner.device == "cpu"
        self._timer = RoundTimer(runner.run_calls, runner.steps_per_call, runner.get_thread_count(), is_cpu)
        self._release_memory()
        return FirstStep(result, runner.device)

    def time_round(self) -> Round:
        """Time one round, after a warm-up if it is the first or if pages were released."""
        if not self._is_warm:
            self._timer.warm_up()
        timed_round = self._timer.time_round()
        self._is_warm = not self._release_memory()
        return timed_round

    def get_report(self) -> RunnerReport:
        """Return the runner's settings and its peak memory so far."""
        runner = self._runner
        return RunnerReport(
            thread_count=runner.get_thread_count(),
            steps_per_call=runner.steps_per_call,
            precision_flags=runner.get_precision_flags(),
            versions=runner.get_versions(),
            setup_seconds=self._setup_seconds,
            peak_bytes=runner.get_peak_device_bytes() or _get_peak_resident_bytes(),
        )

    def write_trace(self, output_directory: Path) -> None:
        """Run one warm-up call, and write the profile of the next into `output_directory`, which this creates."""
        output_directory.mkdir(parents=True)
        self._runner.run_calls(1)
        self._runner.write_trace(output_directory)
        self._release_memory()

    def measure_matmul_rate(self) -> float:
        """Return the FLOP/s of large square matrix products, or 0 if their round was contended."""
        is_cpu = self._runner.device == "cpu"
        size = 2048 if is_cpu else 8192
        run_matmul = self._runner.create_matmul(size)
        run_matmul()
        start = take_cpu_snapshot()
        call_count = 0
        while time.perf_counter() - start.wall < _MATMUL_SECONDS or not call_count:
            run_matmul()
            call_count += 1
        timed_round = create_round(start, take_cpu_snapshot(), call_count, self._runner.get_thread_count(), is_cpu)
        return 0 if timed_round.is_contended else 2 * size**3 / timed_round.seconds


_worker = Worker()


def _call_method(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_worker, *arguments)


def _initialize_process(runner_name: str, working_directory: str) -> None:
    # The bound can only cost time, so it is not applied to PyTorch.
    allocator.keep_freed_memory(bounded=get_framework(runner_name) == "jax")
    sys.path.append(working_directory)  # to import the user's network
    # Discard the libraries' logs on stdout and stderr. Exceptions still reach the parent.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class WorkerProcess:
    """The process of the runner `name`, with `thread_count` intra-op threads. It starts at the first call."""

    def __init__(self, name: str, thread_count: int) -> None:
        self.name = name
        self._last_call: Future[Any] | None = None
        environment = _ENVIRONMENT | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(thread_count, _MAX_INDUCTOR_COMPILE_THREADS))
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_initialize_process, initargs=(name, str(Path.cwd())), env=environment
        )

    def submit_call(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Start a call of `method`, which is a method of `Worker`."""
        future = self._executor.submit(_call_method, method, *arguments)
        self._last_call = future
        return future

    def get_result(self, future: Future[Any]) -> Any:
        """Wait for a call of `submit_call`, and return its result or raise `RunnerError`."""
        try:
            return future.result()
        except loky.process_executor.TerminatedWorkerError as error:
            raise RunnerError(f"{self.name} was killed, most likely for lack of memory") from error
        except Exception as error:  # a user's network may raise any exception
            raise RunnerError(f"{self.name} failed: {type(error).__name__}: {str(error)[:300]}") from error

    def call_method(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method`, and return its result or raise `RunnerError`."""
        return self.get_result(self.submit_call(method, *arguments))

    def close(self) -> None:
        """End the process, which frees its memory, and wait for it to exit."""
        # Killing is faster, but would leak the semaphores that `torch.compile` creates.
        is_idle = self._last_call is None or self._last_call.done()
        self._executor.shutdown(kill_workers=not (is_idle and self.name in TORCH_COMPILE_RUNNERS))
