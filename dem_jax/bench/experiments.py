"""Validates the selection of cases, runners, dtypes and shapes, and expands it into experiments."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from dem_jax._internal.imports import import_extra
from dem_jax.bench.cost import compute_workload_cost
from dem_jax.bench.pairs import BUILT_IN_PAIRS, NetworkPair
from dem_jax.bench.scheduling import Experiment
from dem_jax.bench.workload import RUNNERS, get_framework
from dem_jax.errors import InputError
from dem_jax.windows import Shape

DTYPES = ("float32", "bfloat16")
_MAX_INPUT_PIXELS = 2**28


class ExperimentSpec(NamedTuple):
    """An experiment before its weights and inputs are created."""

    case: str
    pair: NetworkPair
    train: bool
    runners: list[str]
    dtype: str
    batch_size: int
    size: Shape

    def create_experiment(self, allow_tf32: bool | None) -> Experiment:
        """Create the workloads, and check that a user's twin computes the same function."""
        with_twin = _needs_torch(self.runners)
        workloads, is_comparable = self.pair.create_workloads(
            self.train, self.dtype, self.batch_size, self.size, with_twin, allow_tf32
        )
        return Experiment(self.case, self.runners, workloads, is_comparable, compute_workload_cost(workloads["jax"]))


def _needs_torch(runners: Sequence[str]) -> bool:
    return any(get_framework(name) == "torch" for name in runners)


def _parse_names(values: Sequence[str], choices: Sequence[str], kind: str) -> list[str]:
    """Return the distinct names in `values`, whose items may be comma-separated."""
    names = list(dict.fromkeys(name for item in values for name in item.split(",")))
    for name in names:
        if name not in choices:
            raise InputError(f"there is no {kind} {name!r}; choose from {', '.join(choices)}")
    return names


def parse_dtypes(dtypes: Sequence[str] | None) -> list[str]:
    """Validate `dtypes`, and return them as a list, which is empty for None."""
    return _parse_names(dtypes or (), DTYPES, "dtype")


def parse_shapes(
    batch: int | Sequence[int] | None, size: Shape | Sequence[Shape] | None
) -> tuple[list[int], list[Shape]]:
    """Validate `batch` and `size`, and return each as a list, which is empty for None."""
    batch_sizes = np.ravel([] if batch is None else batch).tolist()
    lengths = np.ravel([] if size is None else size).tolist()
    if min(batch_sizes, default=1) < 1:
        raise InputError(f"batch must be positive; got {batch!r}")
    if min(lengths, default=1) < 1 or len(lengths) % 2:
        raise InputError(f"size must be a height and a width, both positive; got {size!r}")
    pixel_count = max(batch_sizes, default=1) * max(lengths, default=1) ** 2
    if pixel_count > _MAX_INPUT_PIXELS:
        raise InputError(f"batch times the square of size may be at most {_MAX_INPUT_PIXELS:,}; got {pixel_count:,}")
    return list(dict.fromkeys(batch_sizes)), list(dict.fromkeys(zip(lengths[::2], lengths[1::2], strict=True)))


def select_runners(requested: Sequence[str], has_twin: bool, train: bool, is_cpu: bool) -> list[str]:
    """Return the `requested` runners if they can run, or by default every runner that can be the fastest."""
    if _needs_torch(requested) and not has_twin:
        raise InputError(f"runners={list(requested)} needs a PyTorch twin of the network, but torch is missing")
    if "torch-graph" in requested and is_cpu:
        raise InputError("the runner 'torch-graph' needs a CUDA device, but JAX runs on the CPU")
    if requested:
        return list(requested)
    if not has_twin:
        return [name for name in RUNNERS if get_framework(name) == "jax"]
    # On a CPU, Inductor does not autotune convolutions, so "torch-autotune" gains only by freezing, in inference.
    cpu_exclusions = ("torch-graph", "torch-autotune") if train else ("torch-graph",)
    return [name for name in RUNNERS if not (is_cpu and name in cpu_exclusions)]


def list_experiment_specs(
    user_pair: NetworkPair | None,
    cases: Sequence[str] | None,
    runners: Sequence[str] | None,
    dtypes: Sequence[str],
    batch_sizes: Sequence[int],
    sizes: Sequence[Shape],
) -> list[ExperimentSpec]:
    """Return every combination of case, dtype, batch size and size. An empty argument selects its default."""
    pairs = BUILT_IN_PAIRS | ({"own": user_pair} if user_pair else {})
    all_cases = [f"{name}-{mode}" for name in pairs for mode in ("train", "infer")]
    default_cases = ["own-train", "own-infer"] if user_pair else all_cases
    requested_runners = _parse_names(runners or (), RUNNERS, "runner")
    is_cpu = jax.default_backend() == "cpu"
    specs = []
    for case in _parse_names(cases or default_cases, all_cases, "case"):
        pair_name, _, mode = case.partition("-")
        pair = pairs[pair_name]
        train = mode == "train"
        case_runners = select_runners(requested_runners, pair.twin is not None, train, is_cpu)
        if _needs_torch(case_runners):
            import_extra("torch", "bench")
        default = pair.training_shape if train else pair.inference_shape
        case_batch_sizes = batch_sizes or [default.cpu_batch_size if is_cpu else default.gpu_batch_size]
        case_sizes = sizes or [(default.side, default.side)]
        for dtype, batch_size, size in itertools.product(dtypes or DTYPES[:1], case_batch_sizes, case_sizes):
            specs.append(ExperimentSpec(case, pair, train, case_runners, dtype, batch_size, size))
    return specs
