"""Runs a compiled function over tiles, in batches, on every local device."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import jax
import numpy as np

from dem_jax import ops
from dem_jax.errors import ModelError
from dem_jax.windows import Shape, compute_balanced_chunk_size

CPU_PIXELS_PER_CALL = 2**15  # the activations of more pixels would not stay in a CPU's cache
ACCELERATOR_PIXELS_PER_CALL = 2**21


class TileExecutor:
    """Applies `function(variables, batch)` to tiles of one shape. Threads may share it.

    Args:
        function: A jitted function.
        variables: Its first argument, which is copied once to each device.
        tile_shape: The height and width of a tile.
        tile_count: The usual number of tiles in a call.

    Attributes:
        thread_count: The number of callers that keep every device busy while each also reads and writes.
    """

    def __init__(
        self, function: Callable[[Any, Any], jax.Array], variables: Any, tile_shape: Shape, tile_count: int
    ) -> None:
        self._function = function
        self._variables = variables
        self._devices = jax.local_devices()
        self._device_variables: dict[int, Any] = {}
        self._queue_lengths = [0] * len(self._devices)
        self._lock = threading.Lock()
        pixel_count = CPU_PIXELS_PER_CALL if self._devices[0].platform == "cpu" else ACCELERATOR_PIXELS_PER_CALL
        self._batch_size = compute_balanced_chunk_size(tile_count, max(pixel_count // math.prod(tile_shape), 1), 1)
        self.thread_count = len(self._devices) + 1

    def _dispatch_batch(self, batch: Any) -> tuple[int, jax.Array]:
        """Queue `batch` on the device with the shortest queue, and return that device's index and the result."""
        with self._lock:
            index = int(np.argmin(self._queue_lengths))
            self._queue_lengths[index] += 1
            if index not in self._device_variables:
                self._device_variables[index] = jax.device_put(self._variables, self._devices[index])
        try:
            with ops.use_kernels(ops.get_device_kernels(self._devices[index])):
                return index, self._function(self._device_variables[index], batch)
        except flax.errors.FlaxError as error:
            raise ModelError(f"the model's weights do not fit its network: {error}") from error

    def __call__(self, tiles: Sequence[Any]) -> list[np.ndarray]:
        """Return the result for each tile, which is an array [H, W, C] or a dict of such arrays."""
        size = self._batch_size
        padded = [*tiles, *list(tiles[-1:]) * (-len(tiles) % size)]
        batches = (jax.tree.map(lambda *x: np.stack(x), *padded[i : i + size]) for i in range(0, len(padded), size))
        results = []
        for index, result in list(map(self._dispatch_batch, batches)):
            results += list(np.asarray(result))
            with self._lock:
                self._queue_lengths[index] -= 1
        return results[: len(tiles)]
