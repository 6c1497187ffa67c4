"""Checks dem-jax on this machine's accelerator, and then benchmarks it. It needs no data files and no GDAL.

Usage: python benchmarks/cuda_check.py [--tiny] [--out DIRECTORY]

It compares both shipped models with the CPU, trains and resumes both tasks, and exits with 1 if a check fails.
`--tiny` makes everything small, and lets it run on a CPU.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the benchmark's processes need the GPU too

import jax
import numpy as np
from generated_data import write_generated_cache

import dem_jax
from dem_jax.bench.tables import print_benchmark
from dem_jax.training import metrics_writer

TINY_BENCHMARK: dict[str, Any] = {
    "cases": ["compact-infer"],
    "runners": ["jax,torch-eager"],
    "size": (16, 16),
    "rounds": 3,
}
TRAIN = {"batch": 8, "learning_rate": 5e-3, "schedule": "constant", "validate_every": 20, "validation_batches": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    "terrain": {"model": {"name": "dsrfb", "features": 8, "units": 2, "steps": 2}, "centre": "local"},
    "buildings": {"model": {"name": "unet", "widths": [8, 8]}},
}


def report_check(passed: bool, text: str) -> bool:
    print("ok    " if passed else "FAILED", text, flush=True)
    return passed


def check_agreement_with_cpu(name: str, side: int) -> bool:
    model = dem_jax.load_model(name)
    network = model.config.get_network()
    image = np.random.default_rng(0).normal(size=(1, side, side, network.channels)).astype(np.float32)
    with jax.default_matmul_precision("float32"):
        on_device, cpu = (
            np.asarray(jax.jit(network.apply)(*jax.device_put((model.variables["model"], image), device)))
            for device in (jax.devices()[0], jax.devices("cpu")[0])
        )
    error = np.abs(on_device - cpu).max() / np.abs(cpu).max()
    return report_check(error < 1e-3, f"{name}: differs from the CPU by {error:.1e} of its largest value")


def check_training_and_resuming(task: str, directory: Path) -> bool:
    config = dem_jax.load_config({"task": task, "data": {"crop": 32}, "train": TRAIN, **CONFIGS[task]})
    data = directory / f"{task}-data"
    write_generated_cache(config, data)
    curves = []
    for name, stops in [("unbroken", [60]), ("resumed", [20, 60])]:
        for steps in stops:
            dem_jax.train(config, data, directory / f"{task}-{name}", steps=steps)
        records = metrics_writer.read_metrics(directory / f"{task}-{name}" / config.get_stages()[-1].name)
        curves.append([record["validation_loss"] for record in records if "validation_loss" in record])
    unbroken, resumed = curves
    has_learned = report_check(
        unbroken[-1] < 0.8 * unbroken[0], f"{task}: the loss goes from {unbroken[0]:.3g} to {unbroken[-1]:.3g}"
    )
    gap = abs(resumed[-1] - unbroken[-1]) / unbroken[0]  # a GPU's sums need not repeat bit for bit
    return (
        report_check(gap < 0.02, f"{task}: a resumed run ends {gap:.1e} of the first loss from an unbroken one")
        and has_learned
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(), help="the directory for cuda_check.json")
    arguments = parser.parse_args()
    if jax.default_backend() == "cpu" and not arguments.tiny:
        sys.exit("JAX finds no accelerator; install the extra `cuda`, or pass --tiny")
    arguments.out.mkdir(parents=True, exist_ok=True)
    dem_jax.compilation.use_compilation_cache()
    print("devices:", *(device.device_kind for device in jax.devices()))
    with tempfile.TemporaryDirectory() as scratch:
        passed = [check_agreement_with_cpu(task, 32 if arguments.tiny else 128) for task in CONFIGS]
        passed += [check_training_and_resuming(task, Path(scratch)) for task in CONFIGS]
    benchmark_options = TINY_BENCHMARK if arguments.tiny else {}
    print_benchmark(dem_jax.benchmark(json=arguments.out / "cuda_check.json", **benchmark_options))
    sys.exit(not all(passed))
