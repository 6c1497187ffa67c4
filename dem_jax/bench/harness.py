"""`benchmark`, which times networks in JAX and PyTorch, or a config's training loop, and writes the result."""

import itertools
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import loky

from dem_jax._internal import allocator, files, progress
from dem_jax._internal.atomic_write import OutputTransaction, open_output_transaction
from dem_jax._internal.files import StrPath
from dem_jax._internal.text import format_json
from dem_jax.api.config_loading import ConfigSource, load_config
from dem_jax.bench import load, scheduling
from dem_jax.bench.experiments import ExperimentSpec, list_experiment_specs, parse_dtypes, parse_shapes
from dem_jax.bench.pairs import create_user_pair
from dem_jax.bench.results import Results
from dem_jax.bench.timing import TimingOptions, time_experiments
from dem_jax.bench.training_loop import time_training_loop
from dem_jax.bench.worker import disable_gpu_preallocation
from dem_jax.config import Config
from dem_jax.errors import InputError
from dem_jax.windows import Shape

# The variables that change either framework's kernels or precision, which the result records if they are set.
_RECORDED_VARIABLES = ("XLA_FLAGS", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_VISIBLE_DEVICES")


def _describe_device() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"cpu, {os.cpu_count()} cores, {name}"


def _list_given_names(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the `arguments` that are neither None nor an empty list or tuple."""
    is_empty = {name: isinstance(value, list | tuple) and not value for name, value in arguments.items()}
    return [name for name, value in arguments.items() if value is not None and not is_empty[name]]


def _check_arguments(
    network_arguments: Mapping[str, Any], loop_arguments: Mapping[str, Any], counts: Mapping[str, int | None]
) -> None:
    """Raise `InputError` if a count is not positive, or if the arguments of the two modes are mixed or incomplete."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"{name} must be positive; got {count!r}")
    loop_names = _list_given_names(loop_arguments)
    if not loop_names:
        return
    for name in ("config", "data"):
        if name not in loop_names:
            raise InputError(f"timing the training loop needs both config and data; got {loop_names[0]} but no {name}")
    network_names = _list_given_names(network_arguments)
    if network_names:
        raise InputError(f"config times the training loop, so it cannot be combined with {', '.join(network_names)}")


def _create_timing_options(rounds: int | None, threads: int | None, jobs: int | None) -> TimingOptions:
    cpu_count = loky.cpu_count()
    if threads and threads > cpu_count:
        raise InputError(f"threads may be at most {cpu_count}, the CPUs that this process may use; got {threads}")
    thread_count = threads or load.get_default_thread_count()
    return TimingOptions(rounds, thread_count, jobs or cpu_count, scheduling.get_memory_budget())


def _reserve_trace_directories(
    transaction: OutputTransaction, profile: StrPath | None, specs: Sequence[ExperimentSpec]
) -> list[Path | None]:
    if not profile:
        return [None] * len(specs)
    profile_directory = files.expand_path(profile)
    profile_directory.mkdir(parents=True, exist_ok=True)
    names = [f"{spec.case}-{spec.dtype}-{spec.batch_size}x{spec.size[0]}x{spec.size[1]}" for spec in specs]
    return [transaction.reserve_directory(profile_directory / name, overwrite=True) for name in names]


def _time_networks(
    specs: Sequence[ExperimentSpec], tf32: bool | None, options: TimingOptions, trace_directories: Sequence[Path | None]
) -> Iterator[Results]:
    experiments = (spec.create_experiment(tf32) for spec in specs)
    remaining_directories = iter(trace_directories)
    with progress.show_progress("Timing", len(specs)) as advance_progress:
        for group in scheduling.group_experiments(experiments, options.budget):
            yield from time_experiments(group, options, list(itertools.islice(remaining_directories, len(group))))
            advance_progress(f"{group[-1].case} is done", len(group))


def _load_configs(
    source: ConfigSource, settings: Sequence[str], dtypes: Sequence[str], batch_sizes: Sequence[int]
) -> list[Config]:
    """Return the config at each combination of dtype and batch size. An empty list keeps the config's own value."""
    config = load_config(source, settings)
    combinations = itertools.product(dtypes or [config.train.dtype], batch_sizes or [config.train.batch])
    return [load_config(config, [f"train.dtype={dtype}", f"train.batch={size}"]) for dtype, size in combinations]


def _combine_results(results: Sequence[Results], job_count: int, initial_load: float) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for result in results:
        versions |= result.versions
    return {
        "device": _describe_device(),
        "versions": versions,
        "allocator": "keeps freed memory" if allocator.AVAILABLE else "default",
        "machine": {
            "allowed_cpu_count": len(load.list_allowed_cpus()),
            "initial_load_average": initial_load,
            "compile_job_count": job_count,
            "environment": {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        },
        "rows": [row for result in results for row in result.rows],
        "omitted": [entry for result in results for entry in result.omitted],
    }


def benchmark(
    *,
    flax: Any = None,
    torch: Any = None,
    channels: int | None = None,
    cases: Sequence[str] | None = None,
    runners: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    tf32: bool | None = None,
    batch: int | Sequence[int] | None = None,
    size: Shape | Sequence[Shape] | None = None,
    rounds: int | None = None,
    threads: int | None = None,
    jobs: int | None = None,
    config: ConfigSource | None = None,
    data: StrPath | None = None,
    settings: Sequence[str] = (),
    steps: int | None = None,
    json: StrPath | None = None,
    chart: StrPath | None = None,
    profile: StrPath | None = None,
) -> dict[str, Any]:
    """Time JAX against PyTorch, or with `config` and `data` the whole training loop against its bare step.

    The default is every built-in case, in float32. docs/benchmarks.md gives the method and the keys of a row.

    Args:
        flax: A linen or NNX module of your own, NHWC. The cases are then `own-train` and `own-infer`.
        torch: Its twin, a `torch.nn.Module`, NCHW. It is copied, and the copy gets the same weights. Without it,
            only JAX is timed.
        channels: The channel count of their input.
        cases: Such as `unet-train`.
        runners: Such as `jax` and `torch-eager`.
        dtypes: `float32`, `bfloat16` or both.
        tf32: Whether both frameworks may use TF32 on a GPU. By default they do, except in float32 terrain inference.
        batch: One or several batch sizes, instead of each case's default.
        size: One (height, width) or several, instead of each case's default.
        rounds: The number of uncontended rounds for each runner.
        threads: The intra-op threads of every runner. The default is the number of physical cores.
        jobs: The number of runners that compile at the same time. The default is the number of CPUs.
        config: A training config, as for `train`.
        data: Its data set or cache.
        settings: Changes to the config, such as `"data.crop=64"`.
        steps: The steps in each round of the training loop, which also writes one checkpoint.
        json: Also write the result to this file.
        chart: Also plot the result in this PNG file.
        profile: A directory for a trace of one call of each runner.

    Returns:
        `{"device", "versions", "allocator", "machine", "rows", "omitted"}`. A row's "versus_jax" is None if the machine
        was busy or the thread counts differ, and its "no_ratio_reason" then says which.
    """
    pair_arguments = {"flax": flax, "torch": torch, "channels": channels}
    runner_arguments = {"cases": cases, "runners": runners, "size": size, "threads": threads, "jobs": jobs}
    _check_arguments(
        network_arguments=pair_arguments | runner_arguments | {"profile": profile},
        loop_arguments={"config": config, "data": data, "settings": settings, "steps": steps},
        counts={"rounds": rounds, "threads": threads, "jobs": jobs, "steps": steps},
    )
    dtypes = parse_dtypes(dtypes)
    batch_sizes, sizes = parse_shapes(batch, size)
    initial_load = os.getloadavg()[0]
    with open_output_transaction() as transaction:
        json_path = transaction.reserve_summary(json, ".json")
        chart_path = transaction.reserve_summary(chart, ".png")
        if config is not None and data is not None:
            case = Path(config).stem if isinstance(config, str | os.PathLike) else "config"
            results = [
                time_training_loop(case, loaded, files.expand_path(data), steps, rounds, allow_tf32=tf32 is not False)
                for loaded in _load_configs(config, settings, dtypes, batch_sizes)
            ]
            job_count = 1
        else:
            disable_gpu_preallocation()
            user_pair = create_user_pair(flax, torch, channels) if _list_given_names(pair_arguments) else None
            specs = list_experiment_specs(user_pair, cases, runners, dtypes, batch_sizes, sizes)
            options = _create_timing_options(rounds, threads, jobs)
            results = list(
                _time_networks(specs, tf32, options, _reserve_trace_directories(transaction, profile, specs))
            )
            job_count = options.job_count
        result = _combine_results(results, job_count, initial_load)
        if json_path:
            json_path.write_text(format_json(result), "utf-8")
        if chart_path:
            from dem_jax.bench.chart import draw_chart

            draw_chart(result).savefig(chart_path, dpi=90)
    return result
