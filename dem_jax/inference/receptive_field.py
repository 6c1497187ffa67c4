"""Measures the receptive field of a network, which determines how its tiles must overlap."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from dem_jax import ops
from dem_jax.models.adapter import NetworkAdapter, get_cpu_device, get_step_predictions

_PROBE_SIZES = (64, 128, 256, 512)
_STRIDES = (1, 2, 4, 8, 16, 32, 64)
_PERTURBATION_SIZE = 4  # the side of the patch that is changed
# Doubling the side quadruples the FLOPs of a convolutional network. With attention they grow faster.
_MAX_FLOP_GROWTH = 6


class ReceptiveField(NamedTuple):
    """Tiles give the result of the whole image if they have a halo of `radius`, and start on multiples of `stride`."""

    radius: int
    stride: int


class _Probe:
    """A network on a random image, with random weights because a last layer may be initialized to zero.

    It runs on the CPU, since XLA has no cost analysis of a program that is lowered for a GPU.
    """

    def __init__(self, network: NetworkAdapter, size: int, crop_size: int) -> None:
        self._rng = np.random.default_rng(0)
        self._variables = jax.device_put(network.create_random_variables(crop_size, self._rng), get_cpu_device())
        self._image = self._rng.standard_normal((size, size, network.channels), np.float32)

        def apply_network(variables: dict, image: jax.Array) -> jax.Array:
            # Winograd's rounding would carry a change further than the kernel does.
            with ops.use_kernels("stock"), jax.default_matmul_precision("float32"):
                outputs = get_step_predictions(network.apply(variables, image[None]))[-1, 0]
            return outputs.reshape(size, len(outputs) // size, size, -1).swapaxes(1, 2).reshape(size, size, -1)

        self._lowered = jax.jit(apply_network).lower(self._variables, self._image)
        self._compile = functools.cache(self._lowered.compile)

    def count_flops(self) -> float:
        return (self._lowered.cost_analysis() or {}).get("flops", np.inf)

    def _predict_image(self, image: np.ndarray) -> np.ndarray:
        return np.asarray(self._compile()(self._variables, image))

    def measure_radius(self) -> int:
        """Return how far a large change at the center spreads. Several are tried, since a ReLU may block one."""
        size = len(self._image)
        start = (size - _PERTURBATION_SIZE) // 2
        end = start + _PERTURBATION_SIZE
        reference = self._predict_image(self._image)
        is_changed = np.zeros((size, size), bool)
        for amplitude in (1e2, 1e4, -1e4):
            image = self._image.copy()
            patch = image[start:end, start:end]
            patch += amplitude * self._rng.uniform(0.5, 1, patch.shape)
            is_changed |= (self._predict_image(image) != reference).any(-1)
        pixels = np.argwhere(is_changed)
        return int(np.maximum(start - pixels, pixels - (end - 1)).max(initial=0))

    def measure_stride(self, radius: int) -> int | None:
        """Return the smallest shift of the image that only shifts the output, if the probe is large enough."""
        reference = self._predict_image(self._image)
        for stride in _STRIDES:
            interior = (slice(radius + 2 * stride, len(reference) - radius - stride),) * 2
            if reference[interior].size < 16 * reference.shape[-1]:
                break
            actual = self._predict_image(np.roll(self._image, stride, (0, 1)))
            expected = np.roll(reference, stride, (0, 1))
            if np.abs(actual - expected)[interior].max() <= 1e-5 * np.abs(reference[interior]).max():
                return stride
        return None


@functools.lru_cache(16)
def get_receptive_field(network: NetworkAdapter, crop_size: int) -> ReceptiveField | None:
    """Return the module's `radius` and `stride`, or else measure them. None means unbounded, as with attention."""
    radius = getattr(network.module, "radius", None)
    if isinstance(radius, int):
        return ReceptiveField(radius, getattr(network.module, "stride", 1))
    previous_flops = np.inf
    for size in _PROBE_SIZES:
        try:
            probe = _Probe(network, size, crop_size)
        except Exception:  # a network that accepts only its training size may raise anything
            return None
        flops = probe.count_flops()
        if flops >= _MAX_FLOP_GROWTH * previous_flops:  # a larger probe might not fit in memory
            return None
        previous_flops = flops
        radius = probe.measure_radius()
        stride = probe.measure_stride(radius) if radius < (size - _PERTURBATION_SIZE) // 2 else None
        if stride:
            return ReceptiveField(radius + stride - 1, stride)  # the radius may vary with the position in the stride
    return None
