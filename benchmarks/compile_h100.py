"""Compiles the training steps and the predictors for an H100, on a machine with no GPU, and checks their memory.

Usage: python benchmarks/compile_h100.py [NAME ...]

It needs the extras `cuda` and `pretrained`. It prints the peak memory that XLA plans for each program, and exits with
1 if one exceeds its limit in `MEMORY_LIMITS_GB`. With no names it compiles every program.
"""

import functools
import importlib.resources
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # otherwise the CUDA plugin fails for lack of a driver

import jax
import numpy as np
from generated_data import write_generated_cache
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dem_jax
from dem_jax import ops
from dem_jax.api.config_loading import list_shipped_configs
from dem_jax.data import cache
from dem_jax.data.loader import compile_sampler
from dem_jax.data.pool import PoolReader
from dem_jax.inference.executor import ACCELERATOR_PIXELS_PER_CALL
from dem_jax.inference.precision import select_precision
from dem_jax.tasks import registry
from dem_jax.tasks.buildings.inference import create_building_forward
from dem_jax.tasks.terrain.inference import create_terrain_forward
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.training.run_directory import RunDirectory
from dem_jax.training.sharding import BATCH_AXIS, DataParallel
from dem_jax.training.stages import Overrides, create_job
from dem_jax.training.step import choose_steps_per_call, compile_steps

# A name is a shipped config, or a command and its model. `:bfloat16` sets `train.dtype` or `precision`.
MEMORY_LIMITS_GB = dict.fromkeys(list_shipped_configs(), 1.0) | {
    "dsrfb_paper": 16,
    "dsrfb_paper:bfloat16": 8.5,
    "edge_unet_paper": 4,
    "upscale=terrain": 3,
    "footprints=buildings": 1,
    "footprints=buildings_large:bfloat16": 1,
}
_TILE_SIZE = 512


@functools.cache
def create_h100_mesh() -> Mesh:
    """Return a mesh of one compile-only device, from the description of an H100 that JAX's CUDA plugin contains."""
    plugin = (importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so").read_bytes()
    name_offset = plugin.index(b'device_description_str: "NVIDIA H100 80GB HBM3"')
    description = plugin[plugin.rindex(b"gpu_device_info {", 0, name_offset) : plugin.index(b"\0", name_offset)]
    jax.devices()  # registers the plugin
    topology = topologies.get_topology_desc("h100", "cuda", target_config=description.decode(), topology="1x1x1")
    return Mesh(topology.devices, (BATCH_AXIS,))


def _describe_arrays(tree: Any) -> Any:
    sharding = NamedSharding(create_h100_mesh(), P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _lower_training(config_name: str, dtype: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the sampler and the steps of the last stage of each network."""
    config = dem_jax.load_config(config_name, [f"train.dtype={dtype}"] if dtype else [])
    task = registry.get_task(config.task)
    parallel = DataParallel(create_h100_mesh())
    rng = np.random.default_rng(0)
    variables = {
        role: config.get_network(role).create_random_variables(config.data.crop, rng)
        for role in config.get_channel_counts()
    }
    with tempfile.TemporaryDirectory() as directory:
        write_generated_cache(config, Path(directory, "cache"))
        run = RunDirectory(Path(directory), config, cache.open_cache(Path(directory, "cache"), {}))
        for stage in {stage.trains: stage for stage in config.get_stages()}.values():
            job, state = create_job(task, run, stage, DataParallel.from_settings(config.train), variables, Overrides())
            sampler = task.create_samplers(config, stage, run.scenes, variables)["train"]
            reader = PoolReader(sampler.sets, sampler.window_size, sampler.alignment, config.data.pool_size_bytes)
            indices = np.zeros((choose_steps_per_call(job.settings, parallel), config.train.batch, 2), np.int32)
            arguments = _describe_arrays((reader.capacity.get_shapes(None), sampler.constants, np.uint32(0), indices))
            lowered = compile_sampler(sampler, None, parallel.mesh).lower(*arguments)
            yield f"{stage.trains} sampler", lowered
            run_steps = compile_steps(job.step_function, job.settings, parallel)
            arguments = jax.eval_shape(
                lambda *tree: tree, state.replace(microbatch_count=1), lowered.out_info, np.int32(1)
            )
            yield f"{stage.trains} steps", run_steps.lower(*arguments)


def _lower_prediction(command: str, model_name: str, precision: Any) -> Any:
    model = select_precision(dem_jax.load_model(model_name), precision)
    shape = (ACCELERATOR_PIXELS_PER_CALL // _TILE_SIZE**2, _TILE_SIZE, _TILE_SIZE)
    forward: Any
    if command == "upscale":
        forward = create_terrain_forward(model, UpscaleOptions(), model.network().radius)
        arguments = (model.variables["model"], {"heights": np.zeros((*shape, 1), np.float32)})
    else:
        forward = create_building_forward(model)
        variables = {role: model.load_all_variables(role) for role in model.config.get_channel_counts()}
        arguments = (variables, np.zeros((*shape, 4), np.float32))  # type: ignore[assignment]
    with ops.use_kernels("accelerator"):
        return jax.jit(forward).lower(*_describe_arrays(arguments))


def compile_programs(name: str) -> Iterator[tuple[str, Any]]:
    """Yield a label and the `jax.stages.Compiled` for each program of `name`."""
    target, _, dtype = name.partition(":")
    command, _, model_name = target.partition("=")
    if model_name:
        programs = iter([("forward", _lower_prediction(command, model_name, dtype or "float32"))])
    else:
        programs = _lower_training(target, dtype)  # type: ignore[assignment]
    for label, lowered in programs:
        yield label, lowered.compile({"xla_gpu_autotune_level": 0})  # autotuning needs a GPU


def check_memory(name: str) -> bool:
    """Print the peak memory of each program of `name`, and return whether all are within its limit."""
    limit = MEMORY_LIMITS_GB[name]
    results = []
    for label, compiled in compile_programs(name):
        memory = compiled.memory_analysis()
        buffer_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak_gb = (memory.temp_size_in_bytes + buffer_bytes) / 1e9
        results.append(peak_gb <= limit)
        print("ok    " if results[-1] else "FAILED", f"{name}, {label}: {peak_gb:.2f} of {limit} GB", flush=True)
    return all(results)


if __name__ == "__main__":
    results = [check_memory(name) for name in sys.argv[1:] or MEMORY_LIMITS_GB]
    sys.exit(not all(results))
