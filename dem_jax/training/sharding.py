"""Data parallelism over devices, by `jit` or by `pmap`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dem_jax import ops
from dem_jax.config import TrainingConfig
from dem_jax.data.loader import Batch
from dem_jax.errors import TrainingError

BATCH_AXIS = "devices"

_log = logging.getLogger("dem_jax")


@dataclass(frozen=True)
class DataParallel:
    """Shards a batch over the devices of `mesh`, and replicates everything else."""

    mesh: Mesh
    uses_pmap: bool = False

    @classmethod
    def from_settings(cls, settings: TrainingConfig, devices: Sequence[Any] | None = None) -> Self:
        """Select as many of `devices` as divide the batch, and equally many from each process."""
        devices = devices or jax.devices()
        microbatch_count = settings.microbatches or 1
        process_count = jax.process_count()
        divisor = microbatch_count * process_count
        counts = [n for n in range(1, len(devices) // process_count + 1) if settings.batch % (n * divisor) == 0]
        if not counts:
            raise TrainingError(
                f"train.batch ({settings.batch}) must be a multiple of train.microbatches ({microbatch_count}) "
                f"times the number of processes ({process_count})"
            )
        if settings.parallel == "pmap" and process_count > 1:
            raise TrainingError(f"train.parallel=pmap runs in one process; use jit for {process_count} processes")
        selected = []
        for process_index in range(process_count):
            selected += [device for device in devices if device.process_index == process_index][: counts[-1]]
        if len(selected) < len(devices):
            _log.warning(
                f"using {len(selected)} of the {len(devices)} devices, to divide train.batch ({settings.batch})"
            )
        return cls(Mesh(np.array(selected), (BATCH_AXIS,)), settings.parallel == "pmap")

    @property
    def is_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    @property
    def axis_name(self) -> str | None:
        """The axis for collectives. Under `jit`, a function sees the global batch and needs none."""
        return BATCH_AXIS if self.uses_pmap else None

    def compile_function(
        self, function: Callable[[Any, Batch, Any], Any], sample_axis: int = 0, donate: bool = False
    ) -> Any:
        """Compile `function(replicated, batch, scalar)`, whose results are replicated.

        Args:
            sample_axis: The axis of the batch's arrays that is sharded.
            donate: Donate the first argument's buffers.
        """
        donate_argnums = (0,) if donate else ()
        device = self.mesh.devices.flat[0]

        def run_with_kernels(*arguments: Any) -> Any:
            with ops.use_kernels(ops.get_device_kernels(device)):
                return function(*arguments)

        if not self.uses_pmap:
            replicated = NamedSharding(self.mesh, P())
            in_shardings = (replicated, NamedSharding(self.mesh, P(*[None] * sample_axis, BATCH_AXIS)), replicated)
            return jax.jit(
                run_with_kernels, in_shardings=in_shardings, out_shardings=replicated, donate_argnums=donate_argnums
            )
        mapped = jax.pmap(
            run_with_kernels,
            BATCH_AXIS,
            in_axes=(None, sample_axis, None),
            out_axes=None,
            devices=list(self.mesh.devices),
            donate_argnums=donate_argnums,
        )

        def split_samples(x: Any) -> Any:
            return x.reshape(*x.shape[:sample_axis], self.mesh.size, -1, *x.shape[sample_axis + 1 :])

        return lambda replicated, batch, scalar: mapped(replicated, jax.tree.map(split_samples, batch), scalar)
