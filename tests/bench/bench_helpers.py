"""Runs a benchmark runner in the test's own process."""

import importlib

from dem_jax.bench.workload import get_framework


def compile_runner(workload, name):
    runner = importlib.import_module(f"dem_jax.bench.{get_framework(name)}_runner").create_runner(workload, name)
    runner.compile_step()
    return runner


def run_first_step(workload, name):
    return compile_runner(workload, name).run_first_step()
